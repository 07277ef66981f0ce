"""What the commands that run an engine share: its flags, and how their process starts and ends."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from absl import flags

from serving import flags as common
from serving import http
from serving.engine import flags as engine_flags
from serving.engine.config import EngineConfig
from serving.engine.engine import FollowerEngine
from serving.engine.runner import ModelRunner

engine_flags.define_flags(flags.FLAGS)


def engine_config() -> EngineConfig:
    return engine_flags.engine_config(common.MODEL_PATH.value, flags.FLAGS)


def start(main: Callable[[], None]) -> NoReturn:
    """Runs a command, and then ends the process at once.

    A normal exit would wait for JAX's threads, which may be compiling or in a pull that never ends.
    """
    # A shell starts a background job with SIGINT ignored. This holds until the server takes over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for module in (common, engine_flags):  # So that --help lists their flags.
        for flag in flags.FLAGS.get_flags_for_module(module):
            flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)
    status = _run(main)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def follow(runner: ModelRunner, name: str) -> None:
    """The whole life of a host that is not the leader."""
    engine = FollowerEngine(runner)
    print(f"{name} host {runner.config.node_rank} is ready", flush=True)
    http.run(engine.run(), drain=engine.request_drain)


def _run(main: Callable[[], None]) -> int:
    """Gives the exit status."""
    try:
        common.start(main)
    except SystemExit as exit_:
        if isinstance(exit_.code, str):
            print(exit_.code, file=sys.stderr)
            return 1
        return exit_.code or 0
    except BaseException:
        traceback.print_exc()
    return 1
