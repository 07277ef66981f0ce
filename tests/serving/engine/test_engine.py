"""An engine's start and end, with a runner that has no model."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from absl import flags

from glm_jax.errors import SetupError
from serving import __main__ as main
from serving.engine import background, clocks
from serving.engine.background import BackgroundEngine
from serving.engine.config import EngineConfig
from serving.engine.engine import Engine
from serving.errors import WorkerError
from serving.metrics import Metrics
from serving.protocol.messages import BOTH_ROLES
from serving.scheduler.commands import Withdraw


def engine_that_runs(run, roles=("prefill",)):
    runner = SimpleNamespace(
        config=EngineConfig("no model"),
        model=SimpleNamespace(config=SimpleNamespace(num_hidden_layers=1)),
        roles=roles,
        prefill_executor=None,
        decode_executor=None,
        run=run,
    )
    return Engine(runner, Metrics(), link=object())


def test_a_caller_hears_of_a_failure_though_the_executor_is_stuck(monkeypatch):
    monkeypatch.setattr(background, "STUCK_SECONDS", 0)
    unstuck = threading.Event()
    engine = engine_that_runs(lambda command: unstuck.wait())
    running = BackgroundEngine(engine)

    async def hang():
        engine._broadcaster.submit(Withdraw(1), print)
        engine.failure.set(WorkerError("a step has not ended"))
        await asyncio.Event().wait()

    try:
        with pytest.raises(WorkerError, match="the engine has failed: a step has not ended"):
            running.call(hang())
        assert running.close() is False
    finally:
        unstuck.set()


def test_the_leader_runs_no_command_after_it_has_stopped_its_followers():
    ran = []
    engine = engine_that_runs(ran.append)
    stopped = []

    def stop_followers():
        stopped.append(True)
        engine._broadcaster.submit(Withdraw(2), print)

    async def serve():
        engine._broadcaster.submit(Withdraw(1), lambda _: None)

    engine._followers.stop = stop_followers
    asyncio.run(engine.run(serve))
    engine.join()
    assert stopped and ran == [Withdraw(1)]


@pytest.mark.parametrize(("roles", "seconds"), [(BOTH_ROLES, 2.5), (("prefill",), 1000.5)])
def test_a_pause_of_the_process_is_no_silence_between_colocated_roles(roles, seconds, monkeypatch):
    time = SimpleNamespace(monotonic=lambda: 50)
    monkeypatch.setattr(clocks, "time", time)
    clock = engine_that_runs(None, roles)._broadcaster._clock
    start = clock.now()
    time.monotonic = lambda: 50.5
    assert clock.now() - start == 0.5
    time.monotonic = lambda: 1050.5
    assert clock.now() - start == seconds


def test_separate_meshes_in_one_command_are_refused_on_a_slice_of_several_hosts(monkeypatch):
    flags.FLAGS.mark_as_parsed()
    monkeypatch.setattr(main, "jax", SimpleNamespace(process_count=lambda: 2))
    with pytest.raises(SetupError, match="on several hosts this command needs --colocate"):
        main._divide_devices(EngineConfig("no model"))
