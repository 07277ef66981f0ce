"""Kinds of damage, and a prefill worker that does them to pages as it computes them."""

import contextlib
import functools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np

from experiments.deployment import after_each_chunk
from experiments.page_edits import Edit, Page, PoolEditor
from experiments.tiny.exams import Exams
from kvstore.checksums import Checksums, PageRows, word_tables
from kvstore.host_tier import PageCopy
from kvstore.labels import LabelledPages
from kvstore.layout import PageLayout
from kvstore.pool import Arrays
from kvstore.pool_checks import PoolChecks, rows_to_add
from serving.engine.runner import ModelRunner
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk, PrefillStep

type Kind = Literal["foreign", "zeroed", "stale"]

DONOR_TOKENS = 512
STALE_SHIFT = 3  # How many pages away a stale page's rows come from.
CHECKSUM_FLIP_SHARE = 0.1  # Far more than the checksums' share of a page's bits.


class WrongPages:
    """What to put in place of a request's pages. Each comes with the checksums that it had.

    A foreign page has another request's rows for the same positions. A stale page has them for
    other positions, as the slot's last owner would leave it.
    """

    def __init__(self, prefill: ModelRunner, donor: Sequence[int] = ()) -> None:
        """The runner must not be serving yet.

        `donor` is the other request's prompt. The default is for the bundled model.
        """
        if not donor:
            length = min(DONOR_TOKENS, prefill.limits["prefill"].context_length)
            donor = Exams().make("copy", -1, 2 * DONOR_TOKENS).prompt[: length + 1]
        self._donor_pages = _prefill_donor(prefill, tuple(donor))

    def get(self, kind: Kind, page: int) -> Page:
        match kind:
            case "foreign":
                return self._donor_pages[page]
            case "stale":
                return self._donor_pages[(page + STALE_SHIFT) % len(self._donor_pages)]
            case "zeroed":
                return {name: np.zeros_like(array) for name, array in self._donor_pages[0].items()}


def overwrite(source: Page, names: Iterable[str], layers: slice = slice(None)) -> Edit:
    """Copies some layers of the arrays in `names`."""

    def edit(page: Page) -> None:
        for name in names:
            page[name][layers] = source[name][layers]

    return edit


def flip_bit(layout: PageLayout, num_rows: int, rng: random.Random) -> Edit:
    """Flips any bit of a page's first `num_rows` rows, or of its checksums, in any layer."""
    part = rng.choice(layout.parts)
    layer = rng.randrange(part.layers)
    if rng.random() < CHECKSUM_FLIP_SHARE:
        name = part.checksums
        word = 0
    else:
        name = part.name
        word = rng.choice(np.flatnonzero(word_tables(layout, part).rows < num_rows).tolist())
    position = rng.random()

    def edit(page: Page) -> None:
        num_bytes = page[name].dtype.itemsize
        words = page[name].view(f"u{num_bytes}").reshape(part.layers, -1)
        words[layer, word] ^= 1 << int(position * 8 * num_bytes)

    return edit


@dataclass(frozen=True)
class RollBack:
    """An `Edit` that loses a page's later writes: it is left as it was with `kept_rows` rows.

    Its checksums are those that it had then, so they agree with its bytes.
    """

    layout: PageLayout
    kept_rows: int
    num_rows: int  # Those that are final before the edit.

    def __call__(self, page: Page) -> None:
        pool = {name: array[:, None].copy() for name, array in page.items()}
        for part in self.layout.parts:
            pool[part.checksums][:] = 0
        lost_rows = np.array([[0], [0], [self.kept_rows], [self.num_rows]], np.int32)
        added = _add_pages(self.layout, pool, lost_rows)
        for part in self.layout.parts:
            page[part.checksums] -= np.asarray(added[part.checksums])[:, 0]
            page[part.name][:, word_tables(self.layout, part).rows >= self.kept_rows] = 0


@functools.partial(jax.jit, static_argnums=0)
def _add_pages(layout: PageLayout, pool: Arrays, columns: jax.Array) -> Arrays:
    return Checksums(layout).add_pages(pool, PageRows(*columns))


@contextlib.contextmanager
def damaging(
    prefill: ModelRunner,
    kind: Kind,
    victims: Mapping[int, range],
    layers: slice = slice(None),
    computed_wrongly: bool = True,
) -> Iterator[None]:
    """`editing` with wrong rows in `layers`. `victims` has some pages for each request's seed."""
    wrong_pages = WrongPages(prefill)
    names = [part.name for part in prefill.pools["prefill"].layout.parts]
    edits = {
        (seed, page): overwrite(wrong_pages.get(kind, page), names, layers)
        for seed, pages in victims.items()
        for page in pages
    }
    with editing(prefill, edits, computed_wrongly):
        yield


@contextlib.contextmanager
def editing(
    prefill: ModelRunner, edits: Mapping[tuple[int, int], Edit], computed_wrongly: bool
) -> Iterator[None]:
    """Changes whole pages right after prefill computes them, so every tier gets the bad copies.

    `edits` are by a request's seed and the page's number. Each is made only once, so a retry is
    healthy. A page that was `computed_wrongly` has valid checksums. Enter it before the runner is
    deployed.
    """
    assert prefill.prefill_executor
    checks = prefill.prefill_executor.checks
    pool = prefill.pools["prefill"]
    page_size = pool.layout.page_size
    editor = PoolEditor(pool)
    pending = dict(edits)

    def edit_finished_pages(chunk: Chunk) -> None:
        end = chunk.start + len(chunk.tokens)
        for page in range(chunk.start // page_size, end // page_size):
            edit = pending.pop((chunk.sampling.seed, page), None)
            if edit is None:
                continue
            for rank in range(pool.ranks // pool.split.ways):
                editor.edit(chunk.slots[page], edit, rank)
            if computed_wrongly:
                edited = LabelledPages((chunk.slots[page],), (chunk.labels[page],), page_size)
                renew_checksums(checks, edited, page_size, pool.ranks)

    with after_each_chunk(prefill, edit_finished_pages):
        yield


def renew_checksums(checks: PoolChecks, pages: LabelledPages, page_size: int, ranks: int) -> None:
    """Makes the checksums valid for whatever the pages now hold."""
    checks.add([rows_to_add(pages, 0, page_size)] * ranks)


def _prefill_donor(prefill: ModelRunner, tokens: tuple[int, ...]) -> list[Page]:
    """Computes the whole pages of an unrelated prompt, in the pool's first slots."""
    page_size = prefill.limits["prefill"].page_size
    slots = tuple(range((len(tokens) - 1) // page_size))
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
    editor = PoolEditor(prefill.pools["prefill"])
    return [editor.read(slot) for slot in slots]
