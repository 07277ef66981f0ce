"""Cache rows stored as 32-bit words.

A TPU gathers this form fast, and it is the only one in which XLA writes FP8 in place.

A page is made of lines of 128 words, the number of a TPU's lanes, so that a TPU pads nothing. A
row fills as many full lines as it can. The rest of it, with its FP8 scales, is its tail, and
several rows' tails share a line, in a cell each. A row's full lines are adjacent, so that a gather
fetches them as one. GLM-5's latent rows, in a page of 64 tokens:

    bfloat16: 1,152 bytes a row                   FP8: 640 bytes a row
    line 2t       values 0-255 of row t           line t        values 0-511 of row t
    line 2t + 1   values 256-511
    line 128 + t  tails of rows t, t + 16,        line 64 + t   the same four rows' tails
                  t + 32 and t + 48, for t < 16

A piece is the values in one full line or in the tail. Word i of a piece of n words holds its values
i, i + n, ..., so unpacking never moves a value to another lane. The methods that read are plain
`jax.numpy`, and run inside Pallas kernels too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sharding.arithmetic import ceil_div, round_up

LANES = 128
SUBLANES = 8
FP8 = jnp.float8_e4m3fn
FP8_MAX = 448


@jax.tree_util.register_static
@dataclass(frozen=True)
class PackedRows:
    width: int  # Values in a row.
    page_size: int
    dtype: str  # Of the rows that are written and read.
    fp8: bool = False  # Whether values are kept as e4m3, with a float32 scale for each piece.
    whole_lanes: bool = False  # Whether a line has all its lanes, however short the rows are.

    @property
    def values_per_word(self) -> int:
        return 4 if self.fp8 else 4 // jnp.dtype(self.dtype).itemsize

    @property
    def value_words(self) -> int:
        """The words that a row's values take, without its scales."""
        return ceil_div(self.width, self.values_per_word)

    @property
    def full_lines(self) -> int:
        """Lines that a row has to itself. A rest of over half a line cannot share, so it counts."""
        return (self.value_words + LANES // 2 - 1) // LANES

    @property
    def piece_words(self) -> list[int]:
        """The words of values in each full line, and then in the tail if that has any values."""
        pieces = [LANES] * self.full_lines
        rest = self.value_words - self.full_lines * LANES
        if rest > 0:
            pieces.append(rest)
        return pieces

    @property
    def row_words(self) -> int:
        num_scales = len(self.piece_words) if self.fp8 else 0
        return sum(self.piece_words) + num_scales

    @property
    def tail_words(self) -> int:
        return max(self.row_words - self.full_lines * LANES, 1)

    @property
    def lanes(self) -> int:
        """Words in a line. A small model's row is all tail: one short line, except on a TPU."""
        return LANES if self.full_lines or self.whole_lanes else self.tail_words

    @property
    def tail_lines(self) -> int:
        """The lines of a page that hold tails."""
        needed = ceil_div(self.page_size, self.lanes // self.tail_words)
        return min(round_up(needed, SUBLANES), self.page_size)

    @property
    def tails_per_line(self) -> int:
        return ceil_div(self.page_size, self.tail_lines)

    @property
    def cell_words(self) -> int:
        """The distance from one tail in a line to the next."""
        return self.lanes // self.tails_per_line

    @property
    def page_shape(self) -> tuple[int, int]:
        return self.full_lines * self.page_size + self.tail_lines, self.lanes

    def locate(self, offsets: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """Where the rows at `offsets` are in their pages.

        Returns their lines, with the tail's line last, and the tail's cell within that line.
        """
        lines = [offsets * self.full_lines + line for line in range(self.full_lines)]
        lines.append(self.full_lines * self.page_size + offsets % self.tail_lines)
        return lines, offsets // self.tail_lines

    def row_of_word(self, line: np.ndarray, lane: np.ndarray) -> np.ndarray:
        """The reverse of `locate`. A word that no row owns gives `page_size` or more."""
        tail_line = line - self.full_lines * self.page_size
        row_of_tail = lane // self.cell_words * self.tail_lines + tail_line
        return np.where(tail_line < 0, line // max(self.full_lines, 1), row_of_tail)

    def encode(self, rows: jax.Array) -> jax.Array:
        """[tokens, width] -> int32 [tokens, full_lines * LANES + tail_words]."""
        padded_width = sum(self.piece_words) * self.values_per_word
        rows = jnp.pad(rows, ((0, 0), (0, padded_width - self.width)))
        words = []
        scales = []
        start = 0
        for num_words in self.piece_words:
            end = start + num_words * self.values_per_word
            values = rows[:, start:end]
            start = end
            if self.fp8:
                largest = jnp.abs(values).max(1, keepdims=True).astype(jnp.float32)
                scale = jnp.maximum(largest, 1e-30) / FP8_MAX
                values = (values / scale).astype(FP8)
                scales.append(lax.bitcast_convert_type(scale, jnp.int32))
            words.append(self._pack_piece(values))
        padding = self.full_lines * LANES + self.tail_words - self.row_words
        return jnp.pad(jnp.concatenate(words + scales, 1), ((0, 0), (0, padding)))

    def write(
        self,
        pool: jax.Array,
        local_layer: jax.Array | int,
        pages: jax.Array,
        offsets: jax.Array,
        words: jax.Array,
    ) -> jax.Array:
        """Stores the `words` that `encode` gave, and returns the pool.

        Every scatter writes whole lines, so XLA has no reason to give the pool another layout.
        """
        if len(words) == 1:
            # XLA turns the scatters of a lone row into slices, and copies the pool between them.
            # A second row, on a page past the pool's end, keeps them scatters.
            pages = jnp.append(pages, pool.shape[1])
            offsets = offsets.repeat(2)
            words = words.repeat(2, 0)
        (*full_lines, tail_line), cell = self.locate(offsets)
        full_words, tail = jnp.split(words, [self.full_lines * LANES], 1)
        if full_lines:
            target = pool.at[local_layer, pages[:, None], jnp.stack(full_lines, 1)]
            pool = target.set(full_words.reshape(len(words), -1, LANES), mode="drop")

        # Several rows may write to one line of tails. Multiplying to clear a cell, and then adding
        # to fill it, gives the same line in whatever order they come.
        in_cell = jnp.arange(self.lanes) // self.cell_words == cell[:, None]
        padded = jnp.pad(tail, ((0, 0), (0, self.cell_words - self.tail_words)))
        repeats = ceil_div(self.lanes, self.cell_words)
        in_every_cell = jnp.tile(padded, (1, repeats))[:, : self.lanes]
        index = (local_layer, pages, tail_line)
        pool = pool.at[index].multiply((~in_cell).astype(jnp.int32), mode="drop")
        return pool.at[index].add(jnp.where(in_cell, in_every_cell, 0), mode="drop")

    def pages_of_words(self, words: jax.Array) -> jax.Array:
        """Whole pages of what `encode` gave: [pages, page_size, words] -> [pages, *page_shape]."""
        num_pages = len(words)
        full_words, tails = jnp.split(words, [self.full_lines * LANES], 2)
        full_lines = full_words.reshape(num_pages, self.full_lines * self.page_size, self.lanes)
        spare_rows = self.tails_per_line * self.tail_lines - self.page_size
        cells = jnp.pad(tails, ((0, 0), (0, spare_rows), (0, self.cell_words - self.tail_words)))
        cells = cells.reshape(num_pages, self.tails_per_line, self.tail_lines, self.cell_words)
        tail_lines = cells.swapaxes(1, 2).reshape(num_pages, self.tail_lines, -1)
        spare_lanes = self.lanes - tail_lines.shape[2]
        tail_lines = jnp.pad(tail_lines, ((0, 0), (0, 0), (0, spare_lanes)))
        return jnp.concatenate([full_lines, tail_lines], 1)

    def rows_of_lines(self, lines: Sequence[jax.Array], cell: jax.Array) -> jax.Array:
        """The lines [..., lanes] that `locate` named, and `cell` [..., 1] -> [..., width]."""
        tail, *other_tails = self._tails(lines[-1])
        for i, other in enumerate(other_tails, 1):
            tail = jnp.where(cell == i, other, tail)
        return self._decode(lines[:-1], tail)

    def rows_of_pages(self, pages: jax.Array) -> jax.Array:
        """[pages, *page_shape] -> [pages * page_size, width].

        A kernel passes its buffer, not the values in it: only a load can take every other line.
        """
        first_tail = self.full_lines * self.page_size
        full_lines = [
            pages[:, line : first_tail : self.full_lines].reshape(-1, LANES)
            for line in range(self.full_lines)
        ]
        tails = jnp.concatenate(self._tails(pages[:, first_tail:]), 1)[:, : self.page_size]
        return self._decode(full_lines, tails.reshape(-1, self.tail_words))

    def _pack_piece(self, values: jax.Array) -> jax.Array:
        bits = 32 // self.values_per_word
        codes = lax.bitcast_convert_type(values, f"uint{bits}").astype(jnp.int32)
        words, *higher_codes = jnp.split(codes, self.values_per_word, 1)
        for i, code in enumerate(higher_codes, 1):
            words += code << (bits * i)
        return words

    def _tails(self, line: jax.Array) -> list[jax.Array]:
        starts = [cell * self.cell_words for cell in range(self.tails_per_line)]
        return [line[..., start : start + self.tail_words] for start in starts]

    def _decode(self, full_lines: Sequence[jax.Array], tail: jax.Array) -> jax.Array:
        values = []
        first_scale = sum(self.piece_words[self.full_lines :])  # Scales follow the tail's values.
        lines = [*full_lines, tail]
        for piece, num_words in enumerate(self.piece_words):
            words = lines[piece][..., :num_words]
            if self.fp8:
                scale = _as_float(tail[..., first_scale + piece : first_scale + piece + 1])
                for shift in (0, 8, 16, 24):
                    codes = (words >> shift).astype(jnp.int8)
                    values.append(lax.bitcast_convert_type(codes, FP8).astype(jnp.float32) * scale)
            elif self.values_per_word == 2:
                # A bfloat16 is the upper half of the float32 with the same value.
                halves = [words << 16, words & -(1 << 16)]
                values += [_as_float(half) for half in halves]
            else:
                values.append(_as_float(words))
        return jnp.concatenate(values, -1)[..., : self.width].astype(self.dtype)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
