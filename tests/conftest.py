import os

# These must be set before JAX is imported. Tests spend most of their time compiling, and
# unoptimised machine code halves that time.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import hypothesis
import jax
import pytest

from tests.mock_hub import hub  # noqa: F401 - a fixture

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """The tests, and the servers and experiments that they start, share one compilation cache."""
    user_cache = config.cache.mkdir("user")
    programs = str(user_cache / "glm-jax")
    jax.config.update("jax_compilation_cache_dir", programs)
    os.environ["XDG_CACHE_HOME"] = str(user_cache)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = programs
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Between modules, when no server is running that would have to compile again."""
    from tests.serving.workers.harness import make_room_for_programs  # JAX is set up by now.

    make_room_for_programs()
