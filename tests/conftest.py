import os

# Set before JAX is imported. Tests spend their time compiling, and unoptimised machine code halves that.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import jax

from tests.mock_hub import hub  # noqa: F401 - a fixture

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_configure(config):
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
