import contextlib
import itertools

import jax
import pytest

from experiments.client import Client, wait_until
from experiments.processes import Process
from tests.models import GLM52, ROOT
from tests.ports import free_port

# Every test uses these sizes, so that a worker finds its programs compiled.
# The pools hold the prompts up to `LONGEST`.
LONGEST = 300
# Seconds for what should come at once: half of the prefill timeout, which would end any wait.
PATIENCE = 150
WORKER = {
    "dtype": "float32",
    "page_size": 16,
    "max_total_tokens": 640,
    "chunked_prefill_size": 16,
    "max_running_requests": 2,
}


class Launcher:
    """Starts commands that end with the test."""

    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self._numbers = itertools.count()

    def __call__(self, module, **flags):
        if module != "serving.gateway":
            flags["compilation_cache_dir"] = jax.config.jax_compilation_cache_dir
        log = self._folder / f"{next(self._numbers)}-{module}.log"
        return self._stack.enter_context(Process(module, log, **{"port": 0, "cwd": ROOT} | flags))

    def worker(self, module, **flags):
        """On a port that it gets again when it is restarted."""
        return self(module, **{"model_path": GLM52, "port": free_port()} | WORKER | flags)

    def gateway(self, prefill, decode, **flags):
        client = Client(
            self(
                "serving.gateway", model_path=GLM52, prefill=prefill, decode=decode, **flags
            ).ready()
        )
        wait_until(client.is_healthy)
        return client


@pytest.fixture
def launch(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Launcher(tmp_path, stack)
    for log in sorted(tmp_path.glob("*.log")):
        print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")
