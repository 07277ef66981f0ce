"""Measures what --kv_cache_dtype=fp8 changes, beside what bfloat16 itself does.

    python -m experiments.fp8_cache --model_path tests/reference/glm52-mini-fp8

It scores one random sequence in float32, in bfloat16, and in bfloat16 with an FP8 cache.
"""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from experiments import report
from glm_jax.checkpoint.load import load
from glm_jax.forward import logits
from serving.flags import MODEL_PATH

PAIRS = [("bfloat16", "float32"), ("fp8 cache", "float32"), ("fp8 cache", "bfloat16")]


def measure(model_path: str, length: int) -> dict[str, dict[str, float]]:
    exact, rounded = (load(model_path, dtype=dtype) for dtype in ("float32", "bfloat16"))
    tokens = np.random.default_rng(0).integers(exact.config.vocab_size, size=length).tolist()
    runs = {"float32": (exact, False), "bfloat16": (rounded, False), "fp8 cache": (rounded, True)}
    scores = {
        name: np.asarray(jax.nn.log_softmax(logits(model, tokens, fp8)))
        for name, (model, fp8) in runs.items()
    }

    def compare(given: np.ndarray, base: np.ndarray) -> dict[str, float]:
        errors = np.abs(given - base)[
            np.arange(length), base.argmax(1)
        ]  # In the likeliest token's log-probability.
        return {
            "median_error": float(np.median(errors)),
            "p99_error": float(np.percentile(errors, 99)),
            "mean_kl_divergence": float((np.exp(base) * (base - given)).sum(1).mean()),
            "same_likeliest_token": float((given.argmax(1) == base.argmax(1)).mean()),
        }

    return {f"{name} against {base}": compare(scores[name], scores[base]) for name, base in PAIRS}


def plot(found: dict[str, dict[str, float]]) -> Any:
    figure = report.figure(2)
    for axes, name in zip(figure.axes, ("median_error", "p99_error"), strict=True):
        axes.barh(list(found), [each[name] for each in found.values()])
        axes.set(xlabel=f"{name.replace('_', ' ')} (nats)")
    return figure


def main(folder: Path) -> None:
    found = measure(MODEL_PATH.value, flags.FLAGS.tokens)
    for pair, figures in found.items():
        print(f"{pair}: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    report.save(folder, "fp8_cache", found, plot(found))


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 1024, "The sequence's length.", 1)
    report.start(main)
