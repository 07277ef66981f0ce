"""Checks this machine's accelerator, or with --url a running deployment.

    python -m experiments.selfcheck
    python -m experiments.selfcheck --url http://127.0.0.1:30000

The first form needs one device and no weights: it uses GLM-5-FP8's widths, or those of
--model_path. It also measures the rates that the cost estimates assume, and the interconnect's if
the host has several devices. The exit status is 1 if a check fails.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
from absl import flags

from experiments import report
from experiments.checks import deployment, device, rates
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


class Subject(NamedTuple):
    name: str
    checks: Iterator[CheckResult]  # Each runs when its result is asked for.
    rates: dict[str, object] | None = None  # As they go into the JSON.


def check_device(quick: bool) -> Subject:
    """It measures and prints the device's rates at once, since the checks' rooflines need them."""
    worker = launch.engine_config()
    local_device = jax.local_devices()[0]
    model_path = worker.model_path if common.MODEL_PATH.present else GLM5_FP8
    config = read_config(model_path, worker.dtype)
    if quick:
        scale = device.QUICK
        workload = rates.QUICK
    elif local_device.platform == "cpu":
        scale = device.CPU
        workload = rates.CPU
    else:
        scale = device.ACCELERATOR
        workload = rates.ACCELERATOR
    page_size = worker.options.page_size
    is_fp8_cache = worker.options.kv_cache_dtype == "fp8"
    platform = local_device.platform
    kernels = choose(worker.kernels, config, page_size, platform, worker.fp8_activations)
    layout = config.page_layout(page_size, is_fp8_cache, kernels.needs_packed_rows)

    measured = rates.measure_rates(kernels, workload)
    chip, assumed = rates.assumed_rates()
    print(rates.describe(measured, assumed, chip), flush=True)
    return Subject(
        name=f"{local_device.device_kind}, jax {jax.__version__}, {kernels.name} kernels",
        checks=device.check(kernels, config, layout, scale, measured),
        rates={
            "measured": rates.as_json(measured),
            "assumed": asdict(assumed),
            "assumed_for": chip,
        },
    )


def check_deployment(url: str, quick: bool) -> Subject:
    api_key = next(iter(common.api_keys()), None)
    model_path = common.MODEL_PATH.value if common.MODEL_PATH.present else None
    prompt_tokens = 256 if quick else 32768
    return Subject(url, deployment.check(Client(url, api_key), model_path, prompt_tokens))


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
        subject = check_deployment(flags.FLAGS.url, report.QUICK.value)
    else:
        subject = check_device(report.QUICK.value)
    print(f"Checking {subject.name}", flush=True)
    checks = []
    for check in subject.checks:
        print(check, flush=True)
        checks.append(check)
    verdicts = Counter[str](check.verdict for check in checks)
    print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in COLOURS))
    results = {
        "subject": subject.name,
        "rates": subject.rates,
        "checks": [asdict(check) for check in checks],
    }
    report.save(output, "selfcheck", results, plot(subject.name, checks))
    sys.exit(1 if verdicts["failed"] else 0)


if __name__ == "__main__":
    flags.DEFINE_string("url", None, "A gateway to check, instead of this machine.")
    report.start(main)
