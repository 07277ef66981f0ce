"""Damages pages on a prefill worker as they are computed, so every tier gets the bad copies."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Literal
from unittest import mock

import jax
import numpy as np

from experiments.tiny.exams import Exams
from kvstore.host_tier import PageCopy
from kvstore.labels import LabelledPages
from kvstore.pool_checks import rows_to_add
from serving.engine.runner import ModelRunner
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import AnyCommand, BeginPrefill, Chunk, EndPrefill, PrefillStep
from sharding.mesh import BY_RANK, put

type Kind = Literal["foreign", "zeroed", "stale"]
type PageContents = dict[str, np.ndarray]  # As `DevicePool.read` gives one page.

DONOR_TOKENS = 512
STALE_SHIFT = 3  # How many pages away a stale page's rows come from.


@contextlib.contextmanager
def damaging(
    prefill: ModelRunner, kind: Kind, victims: Mapping[int, range], layers: slice = slice(None)
) -> Iterator[None]:
    """Overwrites `layers` of the victims' pages, right after prefill computes them.

    `victims` maps a request's seed to the indices of the pages to damage. Each page is damaged
    only once, so a retry is healthy.

    A foreign page has another request's rows for the same positions. A stale page has them for
    other positions, as the slot's last owner would leave it. The runner must have the bundled
    model, and must not be serving yet.
    """
    pool = prefill.pools["prefill"]
    run = prefill.run
    page_size = prefill.limits["prefill"].page_size
    pending = {(seed, index) for seed, indices in victims.items() for index in indices}
    wrong_pages = _wrong_pages(prefill, kind)
    chunks: list[Chunk] = []  # Of the latest step.

    def overwrite(slot: int, label: int, page: PageContents) -> None:
        slots = np.array([slot], np.int32)
        for part in pool.layout.parts:
            count = pool.split.local_layers(part.layers)
            for local_layer in range(count)[layers]:
                of_each_rank = page[part.name][local_layer::count, 0]
                pool.load(local_layer, slots, put({part.name: of_each_rank}, pool.mesh, BY_RANK))
        # The checksums are of the wrong rows, as after a wrong computation.
        assert prefill.prefill_executor
        rows = rows_to_add(LabelledPages((slot,), (label,), page_size), 0, page_size)
        prefill.prefill_executor.checks.add([rows] * pool.ranks)

    def damage_finished_pages(chunk: Chunk) -> None:
        end = chunk.start + len(chunk.tokens)
        for index in range(chunk.start // page_size, end // page_size):
            victim = (chunk.sampling.seed, index)
            if victim in pending:
                pending.remove(victim)
                overwrite(chunk.slots[index], chunk.labels[index], wrong_pages[index])

    def run_and_damage(command: AnyCommand) -> object:
        result = run(command)
        if isinstance(command, PrefillStep):
            chunks[:] = command.chunks
        elif isinstance(command, BeginPrefill):
            chunks[:] = command.step.chunks
        if isinstance(command, PrefillStep | EndPrefill):
            for chunk in chunks:
                damage_finished_pages(chunk)
        return result

    with mock.patch.object(prefill, "run", run_and_damage):
        yield


def _wrong_pages(prefill: ModelRunner, kind: Kind) -> list[PageContents]:
    """What to write in place of a request's first page, its second, and so on."""
    donor_pages = _prefill_donor(prefill)
    match kind:
        case "foreign":
            return donor_pages
        case "stale":
            return donor_pages[STALE_SHIFT:] + donor_pages[:STALE_SHIFT]
        case "zeroed":
            return jax.tree.map(np.zeros_like, donor_pages)


def _prefill_donor(prefill: ModelRunner) -> list[PageContents]:
    """Computes the pages of an unrelated prompt, in the pool's first slots."""
    page_size = prefill.limits["prefill"].page_size
    tokens = tuple(Exams().make("copy", -1, 2 * DONOR_TOKENS).prompt)
    slots = tuple(range(DONOR_TOKENS // page_size))
    for slot in slots:
        start = slot * page_size
        end = start + page_size
        chunk = Chunk(
            tokens=tokens[start:end],
            start=start,
            slots=slots[: slot + 1],
            sampling=Sampling(),
            next_token=tokens[end],
            labels=slots[: slot + 1],
        )
        prefill.run(PrefillStep((chunk,), PageCopy()))
    return jax.device_get([prefill.pools["prefill"].read([slot]) for slot in slots])
