"""Ports for the commands that must be told one before they start."""

import contextlib
import itertools
import os
import socket

# Below the range from which Linux picks for others, and apart from those of the other process that runs tests.
_CANDIDATES = itertools.cycle(
    range(10_000 + os.getpid() % 100 * 200, 10_200 + os.getpid() % 100 * 200)
)


def free_port():
    for port in _CANDIDATES:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
