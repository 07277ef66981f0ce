"""Spoils pages on a prefill worker just as they are computed, so that every tier gets the bad copies."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal
from unittest import mock

import jax
import numpy as np

from experiments.tiny.exams import Exams
from kvstore.host_tier import PageCopy
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk, Command, PrefillStep
from serving.worker.prefill import PrefillWorker

type Kind = Literal["foreign", "zeroed", "stale"]
DONOR_TOKENS = 512


@contextlib.contextmanager
def damaging(
    prefill: PrefillWorker, kind: Kind, victims: Mapping[int, range], layers: slice = slice(None)
) -> Iterator[None]:
    """`victims` has some pages of each request, by its seed. Each is spoiled once, so a retry is healthy.

    A foreign page has another request's rows at the same positions. A stale one has them from other positions, as a
    slot's last owner would leave it. The worker must have the bundled model, and not be serving yet.
    """
    pool = prefill.executor.pool
    run = prefill.executor.run
    size = prefill.limits.page_size
    waiting = {(seed, i) for seed, pages in victims.items() for i in pages}
    donor = _another_requests_pages(prefill)
    wrong = {
        "foreign": donor,
        "stale": donor[3:] + donor[:3],
        "zeroed": jax.tree.map(jax.numpy.zeros_like, donor),
    }[kind]

    def spoiling(command: Command) -> Any:
        result = run(command)
        for chunk in command.chunks if isinstance(command, PrefillStep) else ():
            for i in range(chunk.start // size, (chunk.start + len(chunk.tokens)) // size):
                if (chunk.sampling.seed, i) in waiting:
                    waiting.remove((chunk.sampling.seed, i))
                    for part in pool.layout.parts:
                        for local_layer, contents in list(enumerate(wrong[i][part.name]))[layers]:
                            pool.load(
                                part, local_layer, np.array([chunk.pages[i]], np.int32), contents
                            )
        return result

    with mock.patch.object(prefill.executor, "run", spoiling):
        yield


def _another_requests_pages(prefill: PrefillWorker) -> list[Any]:
    size = prefill.limits.page_size
    tokens = tuple(Exams().make("copy", -1, 2 * DONOR_TOKENS).prompt)
    slots = tuple(range(DONOR_TOKENS // size))
    for i in slots:
        chunk = Chunk(
            tokens[i * size : (i + 1) * size],
            i * size,
            slots[: i + 1],
            Sampling(),
            tokens[(i + 1) * size],
        )
        prefill.executor.run(PrefillStep((chunk,), PageCopy()))
    return [prefill.executor.pool.read([slot]) for slot in slots]
