"""The checksums' arithmetic, on pools of random bits."""

import functools

import jax
import numpy as np
import pytest

from kvstore import pool_checks
from kvstore.checksums import Checksums, sum_pages, word_tables
from kvstore.labels import Damage, LabelledPages, Relabel
from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, PagedCache, RowMapping
from kvstore.pool import DevicePool
from kvstore.pool_checks import ChecksumPrograms, Findings, PoolChecks
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, make_mesh, put

PAGE = 16
LAYERS = 3  # The last is the MTP layer's.
LAYOUTS = {
    "bfloat16": PageLayout((Part("rows", LAYERS, 24),), PAGE, "bfloat16"),
    "float32": PageLayout((Part("rows", LAYERS, 24),), PAGE, "float32"),
    "packed": PageLayout((Part("rows", LAYERS, 576, packed=True),), PAGE, "bfloat16", True),
    "fp8": PageLayout((Part("rows", LAYERS, 40, packed=True, fp8=True),), PAGE, "float32"),
}
REQUEST = LabelledPages(slots=(2, 0, 3), labels=(7, 2**32 - 5, 9), num_rows=2 * PAGE + 5)

every_layout = pytest.mark.parametrize("name", LAYOUTS)


@functools.cache
def programs(name, ranks):
    checksums = Checksums(LAYOUTS[name], LayerSplit(ranks), num_draft_layers=1)
    return ChecksumPrograms(checksums, make_mesh(ranks), {})


class Pool:
    """Four pages of random rows, whose checksums start as another request left them."""

    def __init__(self, name, ranks=1):
        self.layout = LAYOUTS[name]
        (self.part,) = self.layout.parts
        self.pool = DevicePool(self.layout, LayerSplit(ranks), make_mesh(ranks), pages=4)
        self.checks = PoolChecks(self.pool, programs(name, ranks))
        self.rng = np.random.default_rng(0)
        rows = self.rng.integers(1, 1 << 30, (LAYERS, *self.layout.block(self.part, 4)))
        local_layers = self.pool.split.local_layers(LAYERS)
        layers = [(i * ranks + rank) % LAYERS for rank in range(ranks) for i in range(local_layers)]
        self["rows"] = rows[layers].astype(self.layout.stored_dtype(self.part))
        self["rows_checksums"] = np.full((len(layers), 4), 12345, np.int32)

    def __getitem__(self, name):
        return np.array(self.pool.arrays[name])

    def __setitem__(self, name, array):
        self.pool.arrays[name] = put(array, self.pool.mesh, BY_RANK)

    def add(self, first_row=0, end_row=REQUEST.num_rows):
        num_pages = -(-end_row // PAGE)
        pages = LabelledPages(REQUEST.slots[:num_pages], REQUEST.labels[:num_pages], end_row)
        self.checks.add([pool_checks.rows_to_add(pages, first_row, PAGE)] * self.pool.ranks)
        return self

    def damage(self, pages=REQUEST):
        findings = Findings(self.pool.ranks)
        self.checks.check([pool_checks.pages_to_check([pages], PAGE)] * self.pool.ranks, findings)
        return findings.by_rank()


@every_layout
def test_a_flipped_bit_is_found_exactly_if_it_is_in_a_final_row(name):
    pool = Pool(name).add()
    assert pool.damage() == [{}]
    healthy = pool["rows"]
    num_bits = 8 * healthy.itemsize
    rows = word_tables(pool.layout, pool.part).rows
    for trial in range(4 * num_bits):
        layer, slot, line, lane = (pool.rng.integers(size) for size in healthy.shape)
        flipped = healthy.copy()
        flipped.view(f"uint{num_bits}")[layer, slot, line, lane] ^= 1 << trial % num_bits
        pool["rows"] = flipped
        is_final = rows[line, lane] < {2: PAGE, 0: PAGE, 3: 5, 1: 0}[slot]
        damage = Damage.DRAFTS if layer == LAYERS - 1 else Damage.MODEL
        assert pool.damage() == [{slot: damage} if is_final else {}]


@pytest.mark.parametrize("name", ["packed", "fp8"])
def test_a_packed_rows_words_are_those_that_writing_it_changes(name):
    layout = LAYOUTS[name]
    (part,) = layout.parts
    packing = layout.packing(part)
    # Page i gets row i alone.
    blank = PagedCache(jax.numpy.zeros((1, *layout.block(part, PAGE)), np.int32), 0, packing)
    words = np.ones((PAGE, packing.full_lines * 128 + packing.tail_words), np.int32)
    written = blank.with_rows(RowMapping(np.arange(PAGE), np.arange(PAGE)), words).pool[0]
    page, line, lane = np.nonzero(written)
    assert len(page) == words.size
    np.testing.assert_array_equal(word_tables(layout, part).rows[line, lane], page)


@every_layout
def test_rows_give_the_same_checksums_whether_chunks_or_decode_steps_add_them(name):
    expected = Pool(name).add()["rows_checksums"]
    pool = Pool(name).add(0, 3).add(3, PAGE).add(PAGE, PAGE + 14)
    positions = np.arange(PAGE + 14, REQUEST.num_rows + 2)
    slots = np.take(REQUEST.slots, positions // PAGE)
    rows = RowMapping(np.where(positions < REQUEST.num_rows, slots, NOWHERE), positions % PAGE)
    labels = np.take(REQUEST.labels, positions // PAGE).astype(np.int32)
    arrays = jax.jit(Checksums(pool.layout).add_rows)(pool.pool.arrays, rows, labels)
    np.testing.assert_array_equal(arrays["rows_checksums"], expected)


@pytest.mark.parametrize(
    ("change", "damaged"),
    [
        (lambda array: array[:, [2, 1, 0, 3]], {0, 2}),
        (lambda array: array[[1, 0, 2]], {0, 2, 3}),
        (np.zeros_like, {0, 2, 3}),
    ],
    ids=["pages swapped", "layers swapped", "zeroed"],
)
def test_rows_that_come_with_their_own_checksums_fail_in_the_wrong_place(change, damaged):
    pool = Pool("bfloat16").add()
    for name in ("rows", "rows_checksums"):
        pool[name] = change(pool[name])
    assert pool.damage() == [dict.fromkeys(damaged, Damage.MODEL)]


def test_two_flipped_sign_bits_do_not_cancel():
    pool = Pool("float32").add()
    healthy = pool["rows"]
    for lane in range(1, 24):
        flipped = healthy.copy()
        flipped[0, 0, 0, [0, lane]] *= -1
        pool["rows"] = flipped
        assert pool.damage() == [{0: Damage.MODEL}]


def test_an_earlier_state_of_a_page_in_a_slot_that_was_never_used_fails():
    pool = Pool("bfloat16").add(0, 2 * PAGE + 1)
    rows = pool["rows"]
    rows[:, 3, 1:] = 0
    pool["rows"] = rows
    assert pool.damage() == [{3: Damage.MODEL}]


def test_adding_rows_does_not_hide_earlier_damage():
    pool = Pool("bfloat16").add(0, 2 * PAGE + 1)
    rows = pool["rows"]
    rows[0, 3, 0, 0] *= 2
    pool["rows"] = rows
    assert pool.add(2 * PAGE + 1).damage() == [{3: Damage.MODEL}]


@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_what_a_broadcast_may_do_to_a_zero_is_no_damage(name):
    pool = Pool(name)
    rows = pool["rows"]
    rows[0, 0, 0, :2] = (-0.0, 1e-39)
    pool["rows"] = rows.copy()
    pool.add()
    rows[0, 0, 0, :2] = 0
    pool["rows"] = rows
    assert pool.damage() == [{}]


def test_a_relabelled_page_passes_under_its_new_label_alone():
    pool = Pool("bfloat16").add()
    pool.checks.add([pool_checks.labels_to_add([Relabel(0, 2**32 - 5, 8)], PAGE)])
    assert pool.damage() == [{0: Damage.MODEL}]
    assert pool.damage(LabelledPages(REQUEST.slots, (7, 8, 9), REQUEST.num_rows)) == [{}]


def test_more_pages_than_one_call_takes_are_all_checked():
    pool = Pool("bfloat16").add()
    intact = pool_checks.page_rows(REQUEST, PAGE).repeat(pool_checks.PAGES_PER_CHECK, 0)
    unwritten = pool_checks.page_rows(LabelledPages((1,), (1,), PAGE), PAGE)
    findings = Findings(1)
    pool.checks.check([np.concatenate([intact, unwritten])], findings)
    assert findings.by_rank() == [{1: Damage.MODEL}]


def test_a_layer_has_the_same_checksum_on_any_mesh_and_a_spare_layer_has_none():
    pool = Pool("bfloat16", ranks=2).add()
    whole = Pool("bfloat16").add()["rows_checksums"]
    np.testing.assert_array_equal(pool["rows_checksums"][[0, 2, 1]], whole)
    rows = pool["rows"]
    rows[3, 0] = 0  # Rank 1 has space for a second layer.
    rows[2, 2] = 0
    pool["rows"] = rows
    assert pool.damage() == [{}, {2: Damage.MODEL}]


def test_the_arithmetic_is_the_one_that_stored_pages_have():
    layout = LAYOUTS["float32"]
    page = np.arange(PAGE * 24, dtype=np.float32).reshape(1, 1, PAGE, 24)
    rows = pool_checks.PageRows(*jax.numpy.array([[0], [0], [0], [PAGE]]))
    assert sum_pages(page, 0, 1, rows, word_tables(layout, *layout.parts)).item() == 2007352856
