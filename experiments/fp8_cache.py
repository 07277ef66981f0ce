"""Measures what --kv_cache_dtype=fp8 and FP8 activations change, beside what bfloat16 itself does.

    python -m experiments.fp8_cache --model_path tests/reference/glm52-mini-fp8

It scores one random sequence in float32, in bfloat16, and in bfloat16 with an FP8 cache. If the
checkpoint asks for FP8 activations, it scores the sequence with their references too, and measures
what the monitor's audit would find.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from absl import flags

from experiments import report
from experiments.audit_error import PAGE_SIZE, OtherRounding, measure_audits
from glm_jax.checkpoint.load import load
from glm_jax.forward import logits
from glm_jax.kernels.choice import asks_for_fp8_activations
from glm_jax.kernels.reference import ReferenceKernels
from glm_jax.model import Glm
from serving.flags import MODEL_PATH

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAIRS = [
    ("bfloat16", "float32"),
    ("fp8 cache", "float32"),
    ("fp8 cache", "bfloat16"),
    ("fp8 activations", "float32"),
    ("fp8 activations", "bfloat16"),
    ("fp8 activations rounded otherwise", "fp8 activations"),
]


def compare(logprobs: np.ndarray, baseline: np.ndarray) -> dict[str, float]:
    """Both are [tokens, vocabulary]. Errors are measured at the baseline's likeliest token."""
    likeliest = baseline.argmax(1)
    errors = np.abs(logprobs - baseline)[np.arange(len(baseline)), likeliest]
    kl_divergences = (np.exp(baseline) * (baseline - logprobs)).sum(1)
    return {
        "median_error": float(np.median(errors)),
        "p99_error": float(np.percentile(errors, 99)),
        "mean_kl_divergence": float(kl_divergences.mean()),
        "same_likeliest_token": float(np.mean(logprobs.argmax(1) == likeliest)),
    }


def measure(exact: Glm, rounded: Glm, tokens: np.ndarray) -> dict[str, dict[str, float]]:
    """`exact` is in float32, and `rounded` in bfloat16."""
    runs = {"float32": (exact, False), "bfloat16": (rounded, False), "fp8 cache": (rounded, True)}
    if asks_for_fp8_activations(rounded.config):
        runs["fp8 activations"] = (rounded.using(ReferenceKernels(fp8_activations=True)), False)
        runs["fp8 activations rounded otherwise"] = (
            rounded.using(OtherRounding(fp8_activations=True)),
            False,
        )
    logprobs = {}
    for name, (model, fp8_cache) in runs.items():
        logprobs[name] = np.asarray(jax.nn.log_softmax(logits(model, tokens.tolist(), fp8_cache)))
    return {
        f"{name} against {baseline}": compare(logprobs[name], logprobs[baseline])
        for name, baseline in PAIRS
        if name in runs
    }


def plot(results: dict[str, dict[str, float]]) -> "Figure":
    figure = report.figure(2)
    for axes, name in zip(figure.axes, ("median_error", "p99_error"), strict=True):
        axes.barh(list(results), [comparison[name] for comparison in results.values()])
        axes.set(xlabel=f"{name.replace('_', ' ')} (nats)")
    return figure


def main(output: Path) -> None:
    exact = load(MODEL_PATH.value, dtype="float32")
    rounded = load(MODEL_PATH.value, dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(exact.config.vocab_size, size=flags.FLAGS.tokens)
    comparisons = measure(exact, rounded, tokens)
    has_audits = asks_for_fp8_activations(rounded.config) and len(tokens) >= 2 * PAGE_SIZE
    results = comparisons | (measure_audits(rounded, tokens) if has_audits else {})
    for title, figures in results.items():
        summary = ", ".join(f"{name} {value:.3g}" for name, value in figures.items())
        print(f"{title}: {summary}")
    report.save(output, "fp8_cache", results, plot(comparisons))


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 1024, "The sequence's length.", lower_bound=1)
    report.start(main)
