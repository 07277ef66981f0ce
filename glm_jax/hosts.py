"""Makes the hosts of a mesh fail together."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from glm_jax.errors import SetupError

MESSAGE_BYTES = 1024


@contextmanager
def failing_together(mesh: Mesh) -> Iterator[None]:
    """If the block raises `SetupError` on one host, it does on all. Every host must enter it.

    Hosts read different parts of a checkpoint. Without this, those that found nothing wrong would
    wait in their next collective for the one that has left.
    """
    try:
        yield
    except SetupError as error:
        _gather_messages(str(error), mesh)
        raise
    for host, message in enumerate(_gather_messages("", mesh)):
        if message:
            raise SetupError(f"on host {host}: {message}")


def same_on_all_hosts(text: str, mesh: Mesh) -> bool:
    """Whether every host has the same `text`. Every host must call it."""
    digests = _gather_messages(hashlib.sha256(text.encode()).hexdigest(), mesh)
    return len(set(digests)) == 1


def _gather_messages(message: str, mesh: Mesh) -> list[str]:
    if not mesh.is_multi_process:
        return [message]
    encoded = message.encode(errors="replace")[:MESSAGE_BYTES].ljust(MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(encoded, np.uint8))
    return [row.tobytes().decode(errors="ignore").strip() for row in rows]
