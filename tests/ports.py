"""Ports for the commands that must be told one before they start."""

import contextlib
import itertools
import os
import socket

# These are below the range that Linux assigns ports from. Each test process has its own 200.
_FIRST_PORT = 10_000 + os.getpid() % 100 * 200
_CANDIDATES = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 200))


def free_port():
    for port in _CANDIDATES:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
