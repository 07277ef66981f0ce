"""Making and checking checksums, inside a program.

Each layer of each page has one. In arithmetic modulo 2**32:

    checksum = label * (2 * layer + 1) + final rows + the sum over their words of word * weight

Each place in a page has its own odd weight, so a change to any one word always changes the sum. A
sum also lets a step add the rows that it has finished, without reading the page's earlier rows. So
a page that is still being filled is covered, and a step cannot bless damage that came before it.
The rows are counted because a row of zeros, in place of one that was never copied, adds nothing.

Stored pages depend on this arithmetic. Raise `PROTOCOL_VERSION` with any change to it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kvstore.labels import Damage
from kvstore.layout import PageLayout, Part
from kvstore.paged import NOWHERE, RowMapping
from kvstore.pool import Arrays
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA


class PageRows(NamedTuple):
    """A range of rows in each of some pages. Padding comes last, and has the slot NOWHERE."""

    slots: jax.Array  # [pages]
    labels: jax.Array  # [pages]
    first_rows: jax.Array  # [pages]
    end_rows: jax.Array  # [pages]

    @property
    def num_rows(self) -> jax.Array:
        return self.end_rows - self.first_rows

    @property
    def num_pages(self) -> jax.Array:
        """Without the padding."""
        return jnp.count_nonzero(self.slots != NOWHERE)


class WordTables(NamedTuple):
    """About each word in one layer of a page. Both are int32 [lines, lanes]."""

    weights: np.ndarray
    rows: np.ndarray  # The row that it belongs to. A word of padding has no row below `page_size`.


def sum_pages(
    array: jax.Array, first: jax.Array | int, count: int, pages: PageRows, tables: WordTables
) -> jax.Array:
    """[count, pages]: the rows' weighted sums, in `count` of an array's layers from `first` on."""
    block_shape = (count, 1, *array.shape[2:])

    def sum_page(i: jax.Array, sums: jax.Array) -> jax.Array:
        page = lax.dynamic_slice(array, (first, pages.slots[i], 0, 0), block_shape)[:, 0]
        is_counted = (pages.first_rows[i] <= tables.rows) & (tables.rows < pages.end_rows[i])
        # Without the barrier, XLA works out the mask again for each layer.
        weights = lax.optimization_barrier(jnp.where(is_counted, tables.weights, 0))
        return sums.at[i].set((scrambled_words(page) * weights).sum((1, 2)))

    no_sums = jnp.zeros((len(pages.slots), count), jnp.int32)
    return lax.fori_loop(0, pages.num_pages, sum_page, no_sums).T


type SumPages = Callable[[jax.Array, jax.Array | int, int, PageRows, WordTables], jax.Array]


@dataclass(frozen=True)
class Checksums:
    """The methods take one device's share of a pool or of a parcel."""

    layout: PageLayout
    split: LayerSplit = field(default_factory=LayerSplit)
    num_draft_layers: int = 0  # So many of each part's last layers are the MTP layer's.
    sum_pages: SumPages = sum_pages  # Or a kernel that does the same.

    def find_damage(self, pool: Arrays, pages: PageRows) -> jax.Array:
        """[pages]: the worst `Damage` in any layer. The rows must be all that are final."""
        damage = []
        for part in self.layout.parts:
            num_layers = len(pool[part.name])
            damage.append(self.find_damage_in_layers(pool, pages, part, 0, num_layers))
        return functools.reduce(jnp.maximum, damage)

    def find_damage_in_layers(
        self, pool: Arrays, pages: PageRows, part: Part, first: jax.Array | int, count: int
    ) -> jax.Array:
        """`find_damage` for `count` of one part's local layers, from `first` on."""
        local_layers = first + jnp.arange(count)
        layers = self._layer_numbers(local_layers)
        sums = self.sum_pages(pool[part.name], first, count, pages, word_tables(self.layout, part))
        all_stored = lax.dynamic_slice_in_dim(pool[part.checksums], first, count)
        stored = all_stored.at[:, pages.slots].get(mode="clip")
        differs = sums + pages.num_rows + _bound_labels(pages.labels, layers) != stored

        is_model_layer = layers < part.layers - self.num_draft_layers
        severity = jnp.where(is_model_layer, Damage.MODEL.value, Damage.DRAFTS.value)
        # The last ranks may have space for a layer that the part does not have.
        is_damaged = differs & (layers < part.layers)[:, None] & (pages.slots != NOWHERE)
        return jnp.where(is_damaged, severity[:, None], Damage.NONE.value).max(0)

    def add_pages(self, pool: Arrays, pages: PageRows) -> Arrays:
        """Adds the rows and the labels to the pages' checksums. Row 0 begins a new checksum."""
        pool = dict(pool)
        for part in self.layout.parts:
            array = pool[part.name]
            sums = self.sum_pages(array, 0, len(array), pages, word_tables(self.layout, part))
            pool[part.checksums] = self._add(
                pool[part.checksums],
                pages.slots,
                sums + pages.num_rows,
                pages.labels,
                pages.first_rows == 0,
            )
        return pool

    def add_rows(self, pool: Arrays, rows: RowMapping, labels: jax.Array) -> Arrays:
        """`add_pages` for a few single rows. A row's label counts only if it begins a page."""
        pool = dict(pool)
        begins_page = rows.offsets == 0
        labels = jnp.where(begins_page, labels, 0)
        for part in self.layout.parts:
            sums = self._sum_rows(part, pool[part.name], rows)
            pool[part.checksums] = self._add(
                pool[part.checksums], rows.pages, sums + 1, labels, begins_page
            )
        return pool

    def _add(
        self,
        checksums: jax.Array,
        slots: jax.Array,
        sums: jax.Array,
        labels: jax.Array,
        begins_page: jax.Array,
    ) -> jax.Array:
        """A slot may repeat, so its last owner's checksum is subtracted and not overwritten."""
        layers = self._layer_numbers(jnp.arange(len(checksums)))
        outdated = jnp.where(begins_page, checksums.at[:, slots].get(mode="clip"), 0)
        change = sums + _bound_labels(labels, layers) - outdated
        return checksums.at[:, slots].add(change, mode="drop")

    def _layer_numbers(self, local_layers: jax.Array) -> jax.Array:
        """Their numbers in the part, which are the same on any mesh."""
        if self.split.ways == 1:
            return local_layers
        return self.split.layer(lax.axis_index(DATA), local_layers)

    def _sum_rows(self, part: Part, array: jax.Array, rows: RowMapping) -> jax.Array:
        """[layers, rows]. It reads only the lines that hold those rows."""
        tables = jax.tree.map(jnp.asarray, word_tables(self.layout, part))
        packing = self.layout.packing(part)
        lines = jnp.stack(packing.locate(rows.offsets)[0] if packing else [rows.offsets], 1)
        layers = jnp.arange(len(array))[:, None, None]
        words = array.at[layers, rows.pages[:, None], lines].get(mode="clip")
        is_counted = tables.rows[lines] == rows.offsets[:, None, None]
        weights = jnp.where(is_counted, tables.weights[lines], 0)
        return (scrambled_words(words) * weights).sum((2, 3))


def scrambled_words(values: jax.Array) -> jax.Array:
    """An int32 for each value as it is stored. Different values give different words."""
    num_bits = 8 * values.dtype.itemsize
    words = lax.bitcast_convert_type(values, f"uint{num_bits}").astype(jnp.int32)
    if jnp.issubdtype(values.dtype, jnp.floating):
        # A broadcast is a sum, and a sum may turn -0.0 and subnormal numbers into 0.
        info = jnp.finfo(values.dtype)
        exponent_bits = ((1 << info.nexp) - 1) << info.nmant
        words = jnp.where(words & exponent_bits == 0, 0, words)
    if num_bits == 32:
        # A product carries a change only upwards, so two changes to high bits would often cancel.
        words ^= lax.shift_right_logical(words, jnp.int32(16))
    return words


@functools.cache
def word_tables(layout: PageLayout, part: Part) -> WordTables:
    _, num_lines, num_lanes = layout.block(part, 1)
    line, lane = np.indices((num_lines, num_lanes), np.int32)
    packing = layout.packing(part)
    rows = packing.row_of_word(line, lane) if packing else line
    weights = _hash(line * num_lanes + lane + 1) | 1
    return WordTables(weights, rows)


def _hash(numbers: np.ndarray) -> np.ndarray:
    """NumPy's random generators do not promise the same numbers in every version."""
    bits = numbers.astype(np.uint32)
    for _ in range(3):
        bits *= np.uint32(0x9E3779B1)  # A prime close to 2**32 over the golden ratio.
        bits ^= bits >> 15
    return bits.view(np.int32)


def _bound_labels(labels: jax.Array, layers: jax.Array) -> jax.Array:
    """[layers, pages]. The factor makes a layer fail in another layer's place too."""
    return labels * (2 * layers[:, None] + 1)
