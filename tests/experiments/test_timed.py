"""The timed experiments run, and count what they say. Their speeds are not judged here."""

import json

import jax
import pytest

from experiments import benchmark, prefix_cache

pytestmark = pytest.mark.slow


def test_the_benchmark_times_the_server_and_names_the_peer_that_it_skips(tmp_path):
    benchmark.run(tmp_path, True, None, compilation_cache_dir=jax.config.jax_compilation_cache_dir)
    results = json.loads((tmp_path / "benchmark.json").read_text())
    assert all(speed > 0 for speed in results["tokens_per_second"]["glm-jax bfloat16"].values())
    assert results["skipped"][0].startswith("transformers") and (tmp_path / "benchmark.png").exists()


def test_the_prefix_cache_experiment_hits_the_tiers_that_it_names(tmp_path):
    results = prefix_cache.run(tmp_path, quick=True)
    counts = {name: (tier["cached_tokens"], tier["loaded_tokens"]) for name, tier in results["tiers"].items()}
    assert counts == {"cold": (0, 0), "device": (512, 0), "host": (512, 512)}
    assert results["pages_sent_for_a_repeat"] == 1
    assert all(pair["loading"] > pair["computing"] for pair in results["overlaps"])
