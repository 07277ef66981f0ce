import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvstore import parcels
from kvstore.lineage import Invalidation, Invalidations, Lineage
from kvstore.prefix_tree import PageTable, PrefixTree, extend_keys
from kvstore.slots import Slots


def keys_of(tokens, salt=""):
    return extend_keys([], salt, tokens, 2)


def cache(tree, tokens, computation=0):
    keys = keys_of(tokens)
    page_table = PageTable.reserve(tree, tree.match(keys), len(keys))
    page_table.add_lineage(Lineage.of(computation, page_table.shared, len(keys)))
    page_table.publish(keys, len(keys))
    return page_table


def test_a_key_depends_on_the_salt_the_parent_the_tokens_and_the_next_token():
    variants = [
        keys_of([1, 2, 3, 4, 5]),
        keys_of([1, 2, 3, 4, 5], "salt"),
        keys_of([0, 2, 3, 4, 5]),
        keys_of([1, 2, 3, 0, 5]),
        keys_of([1, 2, 3, 4, 0]),
    ]
    assert len({keys[1] for keys in variants}) == 5
    assert keys_of([1, 2, 3, 4]) == variants[0][:1]
    assert extend_keys(keys_of([1, 2, 3]), "", [1, 2, 3, 4, 5], 2) == variants[0]


def test_the_least_recently_used_leaf_goes_first():
    tree = PrefixTree(Slots(4), Invalidations())
    old = [1] * 5
    new = [2] * 5
    for tokens in (new, old, new):
        cache(tree, tokens).release()
    tree.allocate()
    assert [len(tree.match(keys_of(tokens))) for tokens in (old, new)] == [1, 2]


def test_a_locked_page_keeps_its_ancestors():
    tree = PrefixTree(Slots(4), Invalidations())
    page_table = cache(tree, [1] * 9)
    tree.lock([page_table.slots[2]])
    page_table.release()
    tree.flush()
    assert len(tree.match(keys_of([1] * 9))) == tree.in_use == 3 and not tree.fits([], 2)


def test_a_page_computed_twice_is_kept_once():
    tree = PrefixTree(Slots(4), Invalidations())
    keys = keys_of([1] * 5)
    page_tables = [PageTable.reserve(tree, [], 2) for _ in range(2)]
    for page_table in page_tables:
        page_table.publish(keys, 2)
    assert page_tables[0].slots == page_tables[1].slots and tree.available == 2


def test_an_invalidation_hides_a_locked_page_and_those_after_it_and_not_a_later_copy():
    tree = PrefixTree(Slots(8), Invalidations())
    keys = keys_of([1] * 9)
    cache(tree, [1] * 5, computation=1).release()
    reader = cache(tree, [1] * 9, computation=2)
    tree.invalidations.add_all([Invalidation(1, 1, corrupt=True)])
    tree.drop_invalidated()
    assert tree.match(keys) == reader.slots[:1] and tree.in_use == 4
    again = cache(tree, [1] * 9, computation=3)
    tree.drop_invalidated()
    reader.release()
    assert tree.match(keys) == again.slots and tree.slots.free == 4


def test_a_page_that_was_invalidated_in_flight_is_never_found():
    tree = PrefixTree(Slots(4), Invalidations())
    tree.invalidations.add_all([Invalidation(1, 2, corrupt=False)])
    cache(tree, [1] * 9, computation=1).release()
    assert len(tree.match(keys_of([1] * 9))) == 2 == tree.slots.free


def test_a_page_table_that_takes_an_earlier_copy_in_place_of_its_own_has_read_both():
    tree = PrefixTree(Slots(4), Invalidations())
    keys = keys_of([1] * 5)
    late = PageTable.reserve(tree, [], 2)
    cache(tree, [1] * 3, computation=1)
    late.add_lineage(Lineage.of(2, 0, 2))
    late.publish(keys, 2)
    assert late.lineage.spans == {1: (0, 1), 2: (0, 2)}
    assert [late.wrote(1, page) for page in range(2)] == [True, False]


def test_a_handle_dies_with_its_release_even_if_the_slot_is_taken_again():
    slots = Slots(1)
    handle = slots.handle(slots.take())
    assert slots.are_current([handle])
    slots.release(handle.slot)
    assert slots.take() == handle.slot and not slots.are_current([handle])


@given(st.integers(0, 100), st.integers(0, 100))
def test_parcels_cover_their_pages_exactly(start, count):
    parts = list(parcels.cut(start, start + count))
    assert [page for part in parts for page in part] == list(range(start, start + count))
    assert all(len(part) in parcels.SIZES for part in parts)


def test_a_table_that_keeps_its_slots_hides_its_second_copies():
    tree = PrefixTree(Slots(4), Invalidations())
    keys = keys_of([1] * 5)
    late = PageTable.reserve(tree, [], 2)
    own_slots = list(late.slots)
    first = cache(tree, [1] * 3)
    late.publish(keys, 2, keep_slots=True)
    assert late.slots == own_slots and tree.match(keys) == first.slots
    late.release()
    assert tree.slots.free == 3


def test_a_dropped_branch_takes_the_pages_after_it_and_no_others():
    tree = PrefixTree(Slots(8), Invalidations())
    sibling = [1, 1, 1, 2, 2]
    cache(tree, sibling).release()
    reader = cache(tree, [1] * 9)
    tree.drop_branch(reader.slots[1])
    reader.release()
    assert [len(tree.match(keys_of(tokens))) for tokens in ([1] * 9, sibling)] == [1, 2]
    assert tree.slots.free == 6


@pytest.mark.parametrize("is_locked", [False, True])
def test_the_pages_after_a_damaged_one_come_back_with_its_new_copy(is_locked):
    tree = PrefixTree(Slots(5), Invalidations())
    keys = keys_of([1] * 9)
    reader = cache(tree, [1] * 9, computation=1)
    first, damaged, *later = reader.slots
    if not is_locked:
        reader.release()
    tree.drop_damaged(damaged)
    assert tree.match(keys) == [first]

    repair = cache(tree, [1] * 5, computation=2)
    new = repair.slots[1]
    assert tree.match(keys) == [first, new, *later] and new != damaged
    assert tree.lineage(later[-1]).spans == {1: (0, 4), 2: (1, 2)}
    repair.release()
    assert tree.is_idle(new) != is_locked
    reader.release()
    tree.check_idle()
    # The damaged copy's slot is free, and then the leaves go first.
    assert [tree.allocate() for _ in range(5)] == [damaged, *reversed(later), new, first]


def test_an_invalidation_of_a_new_copy_reaches_the_pages_that_moved_behind_it():
    tree = PrefixTree(Slots(5), Invalidations())
    reader = cache(tree, [1] * 9, computation=1)
    tree.drop_damaged(reader.slots[1])
    reader.release()
    cache(tree, [1] * 5, computation=2).release()
    tree.invalidations.add_all([Invalidation(2, 1, corrupt=True)])
    tree.drop_invalidated()
    assert tree.slots.free == 4


def test_a_damaged_page_that_was_evicted_is_forgotten():
    tree = PrefixTree(Slots(4), Invalidations())
    reader = cache(tree, [1] * 5)
    tree.drop_damaged(reader.slots[0])
    reader.release()
    tree.flush()
    other = cache(tree, [2] * 5)  # In the same slots.
    cache(tree, [1] * 5)
    assert tree.match(keys_of([2] * 5)) == other.slots
