"""Checks this machine's accelerator, or with --url a running deployment. The exit status is 1 if a check fails.

    python -m experiments.selfcheck
    python -m experiments.selfcheck --url http://127.0.0.1:30000

The first needs no weights: it takes GLM-5-FP8's widths, or those of --model_path, and one device.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
from absl import flags

from experiments import report
from experiments.checks import deployment, device
from experiments.checks.finding import Finding
from experiments.client import Client
from experiments.random_checkpoint import SPECS
from glm_jax.checkpoint.load import read_config
from glm_jax.kernels.choice import choose
from serving import flags as common
from serving.worker import launch

GLM5_FP8 = str(SPECS / "glm-5-fp8")
COLOURS = {"passed": "C2", "failed": "C3", "not judged": "C7"}


def on_this_device(quick: bool) -> tuple[str, Iterator[Finding]]:
    worker = launch.worker_config((), "")
    own = jax.local_devices()[0]
    config = read_config(worker.model_path if common.MODEL_PATH.present else GLM5_FP8, worker.dtype)
    scale = device.QUICK if quick else device.CPU if own.platform == "cpu" else device.ACCELERATOR
    kernels = choose(worker.kernels, config, worker.options.page_size, own.platform)
    layout = config.page_layout(
        worker.options.page_size, worker.options.kv_cache_dtype == "fp8", kernels.needs_packed_rows
    )
    subject = f"{own.device_kind}, jax {jax.__version__}, {kernels.name} kernels"
    return subject, device.check(kernels, config, layout, scale)


def of_deployment(url: str, quick: bool) -> tuple[str, Iterator[Finding]]:
    client = Client(url, next(iter(common.api_keys()), None))
    folder = common.MODEL_PATH.value if common.MODEL_PATH.present else None
    return url, deployment.check(client, folder, 256 if quick else 32768)


def plot(subject: str, findings: list[Finding]) -> Any:
    figure = report.figure(1)
    figure.set_size_inches(12, 1.5 + 0.25 * len(findings))
    axes = figure.axes[0]
    names = [f"{finding.name}: {finding.verdict}" for finding in findings]
    axes.barh(
        names, [f.seconds or 0 for f in findings], color=[COLOURS[f.verdict] for f in findings]
    )
    if bounds := [
        (f.roofline_seconds, name)
        for f, name in zip(findings, names, strict=True)
        if f.roofline_seconds
    ]:
        axes.plot(*zip(*bounds, strict=True), "k|", label="roofline")
        axes.set_xscale("log")
        axes.legend()
    axes.set(title=subject, xlabel="seconds")
    axes.invert_yaxis()
    return figure


def main(folder: Path) -> None:
    given = flags.FLAGS
    subject, pending = (
        of_deployment(given.url, given.quick) if given.url else on_this_device(given.quick)
    )
    print(f"Checking {subject}", flush=True)
    findings = []
    for finding in pending:
        print(finding, flush=True)
        findings.append(finding)
    verdicts = Counter[str](finding.verdict for finding in findings)
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in COLOURS))
    found = {"subject": subject, "checks": [asdict(finding) for finding in findings]}
    report.save(folder, "selfcheck", found, plot(subject, findings))
    sys.exit(1 if verdicts["failed"] else 0)


if __name__ == "__main__":
    flags.DEFINE_string("url", None, "A gateway to check, instead of this machine.")
    report.start(main)
