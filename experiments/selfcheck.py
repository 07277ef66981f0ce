"""Checks this machine's accelerator, or with --url a running deployment.

    python -m experiments.selfcheck
    python -m experiments.selfcheck --url http://127.0.0.1:30000

The first form needs one device and no weights: it uses GLM-5-FP8's widths, or those of
--model_path. The exit status is 1 if a check fails.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from absl import flags

from experiments import report
from experiments.checks import deployment, device
from experiments.checks.result import CheckResult
from experiments.client import Client
from experiments.random_checkpoint import SPECS
from glm_jax.checkpoint.load import read_config
from glm_jax.kernels.choice import choose
from serving import flags as common
from serving import launch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GLM5_FP8 = str(SPECS / "glm-5-fp8")
COLOURS = {"passed": "C2", "failed": "C3", "not judged": "C7"}


def check_device(quick: bool) -> tuple[str, Iterator[CheckResult]]:
    """What is being checked, and the checks, each of which runs when its result is asked for."""
    worker = launch.engine_config()
    local_device = jax.local_devices()[0]
    model_path = worker.model_path if common.MODEL_PATH.present else GLM5_FP8
    config = read_config(model_path, worker.dtype)
    if quick:
        scale = device.QUICK
    elif local_device.platform == "cpu":
        scale = device.CPU
    else:
        scale = device.ACCELERATOR
    page_size = worker.options.page_size
    is_fp8_cache = worker.options.kv_cache_dtype == "fp8"
    kernels = choose(worker.kernels, config, page_size, local_device.platform)
    layout = config.page_layout(page_size, is_fp8_cache, kernels.needs_packed_rows)
    subject = f"{local_device.device_kind}, jax {jax.__version__}, {kernels.name} kernels"
    return subject, device.check(kernels, config, layout, scale)


def check_deployment(url: str, quick: bool) -> tuple[str, Iterator[CheckResult]]:
    """Like `check_device`, for the gateway at `url`."""
    api_key = next(iter(common.api_keys()), None)
    model_path = common.MODEL_PATH.value if common.MODEL_PATH.present else None
    prompt_tokens = 256 if quick else 32768
    return url, deployment.check(Client(url, api_key), model_path, prompt_tokens)


def plot(subject: str, checks: list[CheckResult]) -> "Figure":
    figure = report.figure(1)
    figure.set_size_inches(12, 1.5 + 0.25 * len(checks))
    (axes,) = figure.axes
    labels = [f"{check.name}: {check.verdict}" for check in checks]
    seconds = [check.seconds or 0 for check in checks]
    axes.barh(labels, seconds, color=[COLOURS[check.verdict] for check in checks])

    roofline_seconds = []
    roofline_labels = []
    for check, label in zip(checks, labels, strict=True):
        if check.roofline_seconds:
            roofline_seconds.append(check.roofline_seconds)
            roofline_labels.append(label)
    if roofline_seconds:
        axes.plot(roofline_seconds, roofline_labels, "k|", label="roofline")
        axes.set_xscale("log")
        axes.legend()
    axes.set(title=subject, xlabel="seconds")
    axes.invert_yaxis()
    return figure


def main(output: Path) -> None:
    if flags.FLAGS.url:
        subject, pending = check_deployment(flags.FLAGS.url, report.QUICK.value)
    else:
        subject, pending = check_device(report.QUICK.value)
    print(f"Checking {subject}", flush=True)
    checks = []
    for check in pending:
        print(check, flush=True)
        checks.append(check)
    verdicts = Counter[str](check.verdict for check in checks)
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in COLOURS))
    results = {"subject": subject, "checks": [asdict(check) for check in checks]}
    report.save(output, "selfcheck", results, plot(subject, checks))
    sys.exit(1 if verdicts["failed"] else 0)


if __name__ == "__main__":
    flags.DEFINE_string("url", None, "A gateway to check, instead of this machine.")
    report.start(main)
