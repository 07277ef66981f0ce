"""Fake pages, their checksums, and the ways in which their bytes change.

A fake checksum is the label and the very rows that were added to it. Like the real one, it fails
for a wrong label, a wrong number of rows, a row that was added twice, or a row that has changed.
"""

from typing import NamedTuple

from kvstore.labels import NUM_LABELS, Damage
from tests.serving.scheduler.rows import DRAFTS, MODEL, NAN, PAGE, Change, Row, Violation


class Page(NamedTuple):
    rows: tuple = (Row(),) * PAGE
    label: int = 0
    summed: tuple = ()

    @property
    def has_changed(self):
        return any(row.change for row in self.rows)

    def damage(self, label, num_rows):
        rows = self.rows[:num_rows]
        if label == self.label and rows == self.summed:
            return Damage.NONE
        if not self.has_changed:
            raise Violation("a page failed its checksum, though its bytes had not changed")
        model_parts = [row.without_drafts() for row in rows]
        if label == self.label and model_parts == [row.without_drafts() for row in self.summed]:
            return Damage.DRAFTS
        return Damage.MODEL


UNFINISHED = Row("unfinished")  # Only some of its layers have been written.
UNFINISHED_PAGE = Page((UNFINISHED,) * PAGE)


class Pool:
    def __init__(self, num_pages):
        self.pages = [Page()] * num_pages
        self.previous = list(self.pages)  # What each slot held for its last owner.

    def put(self, slot, page):
        self.previous[slot] = self.pages[slot]
        self.pages[slot] = page

    def read_rows(self, slots, count):
        rows = []
        for slot in slots:
            rows += self.pages[slot].rows
        return rows[:count]

    def write_row(self, slots, position, row):
        """The row is not final, so the checksum stays as it is."""
        number, offset = divmod(position, PAGE)
        rows, label, summed = self.pages[slots[number]]
        self.pages[slots[number]] = Page((*rows[:offset], row, *rows[offset + 1 :]), label, summed)

    def add_row(self, slots, position, row, label):
        """The row is final. `label` counts only if the row begins its page."""
        slot = slots[position // PAGE]
        if position % PAGE == 0:
            self.put(slot, Page(self.pages[slot].rows, label))
        self.write_row(slots, position, row)
        rows, label, summed = self.pages[slot]
        self.pages[slot] = Page(rows, label, (*summed, row))

    def relabel(self, relabel):
        page = self.pages[relabel.slot]
        label = (page.label + relabel.new_label - relabel.old_label) % NUM_LABELS
        self.pages[relabel.slot] = page._replace(label=label)

    def find_damage(self, requests):
        damaged = {}
        for request in requests:
            pages = [self.pages[slot] for slot in request.slots]
            damages = find_damage(pages, request.labels, request.num_rows)
            for slot, damage in zip(request.slots, damages, strict=False):
                if damage:
                    damaged[slot] = max(damage, damaged.get(slot, damage))
        return damaged


def find_damage(pages, labels, num_rows):
    """Of each of one request's pages that has a final row."""
    assert len(pages) == len(labels)
    rows_left = range(num_rows, 0, -PAGE)
    return list(map(Page.damage, pages, labels, rows_left))


# How a page's bytes change.
FLIPPED = "a bit flipped"
EXPONENT = "a bit flipped, and logits are not finite"
MTP_ONLY = "a bit flipped in the MTP layer"
ZEROED = "zeroed, with its checksum"
FOREIGN_ROWS = "another page's rows"
FOREIGN_PAGE = "another page, with its checksum"
STALE = "what the slot held before, with its checksum"
CHANGES = (FLIPPED, EXPONENT, MTP_ONLY, ZEROED, FOREIGN_ROWS, FOREIGN_PAGE, STALE)


def changed(page, how, other, place, time, offset=0):
    """`other` is the foreign or stale page, and `offset` is the row in which a bit flips."""
    change = Change(time, place, {EXPONENT: NAN, MTP_ONLY: DRAFTS}.get(how, MODEL))

    def marked(rows):
        return tuple(Row(row.value, change=change) for row in rows)

    if page.has_changed:
        return page  # A second change could undo the first.
    if how in (FLIPPED, EXPONENT, MTP_ONLY):
        rows = list(page.rows)
        rows[offset] = rows[offset]._replace(change=change)
        return page._replace(rows=tuple(rows))
    if how == FOREIGN_ROWS:
        return page._replace(rows=marked(other.rows))
    if how == ZEROED or other.label == page.label:  # Another copy of this page would be no damage.
        other = Page()
    return Page(marked(other.rows), other.label, marked(other.summed))
