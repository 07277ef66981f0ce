"""Real engines in the test's process. Runners are slow to compile, so they are reused."""

import contextlib
import copy
import functools
import gc
import http.client
import json
import math
import threading
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from experiments.client import concurrently, wait_until
from experiments.deployment import Deployment
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import BOTH_ROLES
from serving.scheduler.handoff import Timing
from sharding.mesh import make_mesh
from tests.models import GLM52, TOLERANCE, assert_matches, cases

PAGE = 16
# No deadline passes unless a test sets it, however slow the machine.
PATIENT = Timing(silence=1e6, lease=1e6, offer=1e6, tombstone=1e6, hung_pull=1e6, command=1e6)
# A compiled runner takes about 2,000 memory mappings, and Linux allows a process 65,530.
MAPPINGS = Path("/proc/self/maps")
MOST_MAPPINGS = 35_000


@functools.lru_cache(8)
def _runner(roles, model, shape, dtype, options):
    gc.collect()
    # Programs are cached by device, so those of one device all use the first. Larger meshes of
    # separate roles must not overlap, or their collectives could wait for each other.
    apart = roles == ("decode",) and shape != (1, 1)
    devices = jax.devices()[8:] if apart else jax.devices()
    config = EngineConfig(
        model, dtype, options, prefill_timeout=1e6, step_timeout=1e6, timing=PATIENT
    )
    return ModelRunner(config, make_mesh(*shape, devices), roles)


def make_room_for_programs():
    """JAX's own caches keep a program's mappings even after its runner has gone."""
    if not MAPPINGS.exists() or MAPPINGS.read_bytes().count(b"\n") < MOST_MAPPINGS:
        return
    _runner.cache_clear()
    jax.clear_caches()
    gc.collect()


def runner(roles, model=GLM52, mesh=(1, 1), dtype="float32", page_size=PAGE, **options):
    """A copy that a test may change. It shares its pools and programs with the others."""
    defaults = {"max_total_tokens": 2048}
    if "prefill" in roles:
        defaults["chunked_prefill_size"] = 128
    if "decode" in roles:
        defaults["max_running_requests"] = 8
    options = SizeOptions(page_size, **defaults | options)
    return copy.copy(_runner(roles, model, mesh, dtype, options))


prefill_runner = functools.partial(runner, ("prefill",))
decode_runner = functools.partial(runner, ("decode",))
colocated_runner = functools.partial(runner, BOTH_ROLES)


def limited(runner, **limits):
    """A runner whose schedulers get other limits, such as fewer pages than their pools have."""
    runner.limits = {role: replace(old, **limits) for role, old in runner.limits.items()}
    return runner


@contextlib.contextmanager
def deploy(prefill=None, decode=None, has_damage=False, **options):
    """A server on the two runners, or on a single colocated one.

    Every page starts as NaN, so a read of a row that nobody wrote shows. At the end nothing may
    be held, and no checksum may have failed unless the test `has_damage`.
    """
    prefill = prefill or prefill_runner()
    decode = decode or (prefill if prefill.roles == BOTH_ROLES else decode_runner())
    executor = prefill.prefill_executor
    spoil(executor.pool.arrays, decode.pools["decode"].arrays, *executor.scratch)
    for array in executor.host_pool._arrays.values():
        array.fill(not_a_number(array))
    with Deployment(prefill, decode, **options) as server:
        yield server
        wait_until(lambda: is_idle(server))
        assert not len(decode.decode_executor.matchers)
        assert has_damage or not server.checksum_failures()


is_idle = Deployment.is_idle


def together(function, items):
    return concurrently(function, items, len(items))


def check_reference(server, model, batched, longest=math.inf):
    def check(case):
        response = server.complete(case["prompt"], 32, seed=len(case["prompt"]))
        assert_matches(response, case)
        assert response.json()["usage"]["completion_tokens"] == 32
        return cached_tokens(response)

    all_cases = list(cases(model, longest).values())
    return together(check, all_cases) if batched else [check(case) for case in all_cases]


def assert_drafts_match(steps, case):
    """Each step's first draft, against what transformers' layers give with no cache."""
    drafts = {
        position - len(case["prompt"]): step.drafts[0] for position, step in steps if step.drafts
    }
    assert 0 in drafts and len(drafts) > 5
    assert [draft.id for draft in drafts.values()] == [case["drafts"][i] for i in drafts]
    expected = [case["draft_logprobs"][i] for i in drafts]
    np.testing.assert_allclose(
        [draft.logprob for draft in drafts.values()], expected, rtol=0, atol=TOLERANCE
    )


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def as_case(response):
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    return {"tokens": choice["token_ids"], "logprobs": choice["logprobs"]["token_logprobs"]}


def evict_device_tiers(server):
    """Leaves only the host tier, with NaN where the evicted pages were."""
    wait_until(lambda: is_idle(server))
    for tree in (server.prefill.scheduler.tree, *server.decode.scheduler.trees):
        server.on_loop(tree.flush)
    spoil(server.prefill_executor.pool.arrays, server.decode_executor.pool.arrays)


def not_a_number(array):
    # A word of ones is NaN in every type that it can hold.
    return -1 if array.dtype == np.int32 else np.nan


def spoil(*pools):
    for arrays in pools:
        arrays.update(
            {
                name: jax.device_put(np.full(a.shape, not_a_number(a), a.dtype), a.sharding)
                for name, a in arrays.items()
            }
        )


def hang_up_when(server, prompt, condition, stream=False):
    body = json.dumps({"prompt": prompt, "max_tokens": 300, "ignore_eos": True, "stream": stream})
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", body)
    wait_until(condition)
    connection.close()


class Stall:
    """Holds back a runner's copies of one kind, from now until `pass_new` or `resume`.

    It holds back their end or, with `before_it_reads`, all of them. Those then run on the thread
    that resumes them, so the worker must have nothing else to do.
    """

    def __init__(self, runner, kind, before_it_reads=False):
        self.commands = []
        self._held = []
        self._holding = True
        self._lock = threading.Lock()
        run = runner.run

        def stalled(command):
            with self._lock:
                if self._holding and isinstance(command, kind):
                    started = None if before_it_reads else run(command)
                    self._held.append((lambda: started or run(command), late := Future()))
                    self.commands.append(command)
                    return late
            return run(command)

        runner.run = stalled

    def pass_new(self):
        with self._lock:
            self._holding = False

    def resume(self):
        self.pass_new()
        results = [(start(), late) for start, late in self._held]
        for result, late in [
            (r.result() if isinstance(r, Future) else r, late) for r, late in results
        ]:
            late.set_result(result)
