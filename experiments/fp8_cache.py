"""Measures what --kv_cache_dtype=fp8 changes, beside what bfloat16 itself does.

    python -m experiments.fp8_cache --model_path tests/reference/glm52-mini-fp8

It scores one random sequence in float32, in bfloat16, and in bfloat16 with an FP8 cache.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from absl import flags

from experiments import report
from glm_jax.checkpoint.load import load
from glm_jax.forward import logits
from serving.flags import MODEL_PATH

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAIRS = [("bfloat16", "float32"), ("fp8 cache", "float32"), ("fp8 cache", "bfloat16")]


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


def measure(model_path: str, length: int) -> dict[str, dict[str, float]]:
    exact = load(model_path, dtype="float32")
    rounded = load(model_path, dtype="bfloat16")
    tokens = np.random.default_rng(0).integers(exact.config.vocab_size, size=length).tolist()
    runs = {"float32": (exact, False), "bfloat16": (rounded, False), "fp8 cache": (rounded, True)}
    logprobs = {}
    for name, (model, fp8_cache) in runs.items():
        logprobs[name] = np.asarray(jax.nn.log_softmax(logits(model, tokens, fp8_cache)))
    return {
        f"{name} against {baseline}": compare(logprobs[name], logprobs[baseline])
        for name, baseline in PAIRS
    }


def plot(results: dict[str, dict[str, float]]) -> "Figure":
    figure = report.figure(2)
    for axes, name in zip(figure.axes, ("median_error", "p99_error"), strict=True):
        axes.barh(list(results), [comparison[name] for comparison in results.values()])
        axes.set(xlabel=f"{name.replace('_', ' ')} (nats)")
    return figure


def main(output: Path) -> None:
    results = measure(MODEL_PATH.value, flags.FLAGS.tokens)
    for pair, comparison in results.items():
        summary = ", ".join(f"{name} {value:.3g}" for name, value in comparison.items())
        print(f"{pair}: {summary}")
    report.save(output, "fp8_cache", results, plot(results))


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 1024, "The sequence's length.", lower_bound=1)
    report.start(main)
