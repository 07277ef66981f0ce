"""The flags that every command has, and how a command starts."""

import contextlib
import logging
import os
import resource
import sys
from collections.abc import Callable

from absl import app, flags

from glm_jax.checkpoint.files import BUNDLED
from glm_jax.errors import SetupError, one_line
from serving.errors import WorkerError
from serving.flag_limits import LONGEST_TIMEOUT, check_numbers

MODEL_PATH = flags.DEFINE_string(
    "model_path", BUNDLED, "A checkpoint's folder, gs:// URL or Hub id."
)
HOST = flags.DEFINE_string(
    "host", "127.0.0.1", "Where to listen. Any address but loopback needs a key."
)
PORT = flags.DEFINE_integer("port", 30000, "The port to listen on; 0 picks a free one.", 0, 65535)
API_KEY = flags.DEFINE_multi_string(
    "api_key", [], "A key that callers must present; repeats. Also GLM_JAX_API_KEY."
)
WORKER_API_KEY = flags.DEFINE_string(
    "worker_api_key",
    None,
    "The key that the gateway and the workers share. Also GLM_JAX_WORKER_API_KEY.",
)
DRAIN_TIMEOUT = flags.DEFINE_float(
    "drain_timeout", 300, "Seconds that requests have to end after SIGTERM.", 0, LONGEST_TIMEOUT
)
LOG_LEVEL = flags.DEFINE_enum(
    "log_level", "info", ["info", "warning", "error"], "At info, every request is logged."
)


def api_keys() -> list[str]:
    return [key for key in (*API_KEY.value, os.environ.get("GLM_JAX_API_KEY")) if key]


def worker_key() -> str | None:
    return WORKER_API_KEY.value or os.environ.get("GLM_JAX_WORKER_API_KEY") or None


def start(main: Callable[[], None]) -> None:
    """Parses the flags and runs `main`.

    An error that a user can act on is one line on stderr, and exit status 1.
    """

    def run(arguments: list[str]) -> None:
        logging.getLogger().setLevel(logging.WARNING)  # At INFO, libraries log every HTTP call.
        logging.getLogger("serving").setLevel(LOG_LEVEL.value.upper())
        _allow_more_open_files()
        try:
            main()
        except (SetupError, WorkerError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    app.run(run, flags_parser=_parse)


def _allow_more_open_files() -> None:
    """A request takes three sockets, and the usual limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _parse(argv: list[str]) -> list[str]:
    """absl's own parsing, with errors in one line."""
    try:
        positional = flags.FLAGS(argv)
        check_numbers(flags.FLAGS)
    except (flags.Error, SetupError) as error:
        sys.exit(f"error: {one_line(error)}")
    if positional[1:]:
        sys.exit(f"error: unexpected argument {positional[1]}")
    return positional
