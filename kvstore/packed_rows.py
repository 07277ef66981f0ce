"""Rows stored as 32-bit words: the form that a TPU gathers fast, and the only one in which XLA writes FP8 in place.

A page is lines of 128 words, a TPU's lanes, so that nothing is padded there. A row fills as many lines as it can. What
is left of it, with its scales, is its tail, and several tails share a line. GLM-5's latent rows, in a page of 64:

    line      bfloat16: 1,152 bytes a row                 FP8: 640 bytes a row
    t         values 0-255 of row t                       values 0-511 of row t
    64 + t    values 256-511                              t < 16: the tails of rows t, t + 16, t + 32, t + 48
    128 + t   t < 16: four tails of values 512-575

Word i of a piece of n words holds its values i, i + n, ..., so unpacking never moves a value to another lane.
The methods that read are plain `jax.numpy`, and run inside Pallas kernels too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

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
    fp8: bool = (
        False  # Whether they are kept as e4m3, with a float32 scale for each line and for the tail.
    )
    whole_lanes: bool = False  # Whether lines have all their lanes, however short the rows are.

    @property
    def per_word(self) -> int:
        return 4 if self.fp8 else 4 // jnp.dtype(self.dtype).itemsize

    @property
    def own_lines(self) -> int:
        """Of one row. More than half a line could not be shared, so it counts as one."""
        return (-(-self.width // self.per_word) + LANES // 2 - 1) // LANES

    @property
    def pieces(self) -> list[int]:
        """How many words of values each of a row's own lines has, and then its tail if that has any."""
        rest = -(-self.width // self.per_word) - self.own_lines * LANES
        return [LANES] * self.own_lines + [rest] * (rest > 0)

    @property
    def row_words(self) -> int:
        return sum(self.pieces) + len(self.pieces) * self.fp8

    @property
    def tail(self) -> int:
        return max(self.row_words - self.own_lines * LANES, 1)

    @property
    def lanes(self) -> int:
        """A small model's rows are all tail. Each is then a short line, except on a TPU."""
        return LANES if self.own_lines or self.whole_lanes else self.tail

    @property
    def tail_lines(self) -> int:
        needed = -(-self.page_size // (self.lanes // self.tail))
        return min(-(-needed // SUBLANES) * SUBLANES, self.page_size)

    @property
    def slots(self) -> int:
        """Tails in a line."""
        return -(-self.page_size // self.tail_lines)

    @property
    def page_shape(self) -> tuple[int, int]:
        return self.own_lines * self.page_size + self.tail_lines, self.lanes

    def locate(self, offsets: Any) -> tuple[list[Any], Any]:
        """For rows at `offsets` in their pages: their lines, with the tail's last, and their slot in that one."""
        own = [line * self.page_size + offsets for line in range(self.own_lines)]
        return [
            *own,
            self.own_lines * self.page_size + offsets % self.tail_lines,
        ], offsets // self.tail_lines

    def encode(self, rows: jax.Array) -> jax.Array:
        """[tokens, width] -> int32 [tokens, own_lines * LANES + tail]."""
        bits = 32 // self.per_word
        packing = []
        scales = []
        start = 0
        rows = jnp.pad(rows, ((0, 0), (0, sum(self.pieces) * self.per_word - self.width)))
        for size in self.pieces:
            values = rows[:, start : start + size * self.per_word]
            start = start + size * self.per_word
            if self.fp8:
                scale = (
                    jnp.maximum(jnp.abs(values).max(1, keepdims=True).astype(jnp.float32), 1e-30)
                    / FP8_MAX
                )
                values = (values / scale).astype(FP8)
                scales.append(lax.bitcast_convert_type(scale, jnp.int32))
            codes = jnp.split(
                lax.bitcast_convert_type(values, f"uint{bits}").astype(jnp.int32), self.per_word, 1
            )
            packing.append(
                sum((code << (bits * i) for i, code in enumerate(codes[1:], 1)), codes[0])
            )
        spare = self.own_lines * LANES + self.tail - self.row_words
        return jnp.pad(jnp.concatenate(packing + scales, 1), ((0, 0), (0, spare)))

    def write(
        self,
        pool: jax.Array,
        local_layer: Any,
        pages: jax.Array,
        offsets: jax.Array,
        packing: jax.Array,
    ) -> jax.Array:
        """Stores what `encode` gave. Each scatter takes whole lines, so XLA has no reason to lay the pool out anew."""
        if len(packing) == 1:
            # XLA turns the scatters of a lone row into slices, and copies the pool between them. A second row, on a
            # page past the pool's end, keeps them scatters.
            pages = jnp.append(pages, pool.shape[1])
            offsets = offsets.repeat(2)
            packing = packing.repeat(2, 0)
        (*own, shared), slot = self.locate(offsets)
        lines, tail = jnp.split(packing, [self.own_lines * LANES], 1)
        if own:
            at = pool.at[local_layer, pages[:, None], jnp.stack(own, 1)]
            pool = at.set(lines.reshape(len(packing), -1, LANES), mode="drop")
        # Clearing a slot and then adding to it gives the same line in whatever order the rows that share it come.
        step = self.lanes // self.slots
        mine = jnp.arange(self.lanes) // step == slot[:, None]
        padded = jnp.pad(tail, ((0, 0), (0, step - self.tail)))
        repeated = jnp.tile(padded, (1, -(-self.lanes // step)))[:, : self.lanes]
        pool = pool.at[local_layer, pages, shared].multiply((~mine).astype(jnp.int32), mode="drop")
        return pool.at[local_layer, pages, shared].add(jnp.where(mine, repeated, 0), mode="drop")

    def rows_of_lines(self, lines: Sequence[jax.Array], slot: jax.Array) -> jax.Array:
        """The lines [..., lanes] that `locate` named, and `slot` [..., 1] -> [..., width]."""
        tail, *others = self._tails(lines[-1])
        for i, other in enumerate(others, 1):
            tail = jnp.where(slot == i, other, tail)
        return self._decode(lines[:-1], tail)

    def rows_of_pages(self, pages: jax.Array) -> jax.Array:
        """[pages, *page_shape] -> [pages * page_size, width]."""
        size = self.page_size
        own = [
            pages[:, line * size : (line + 1) * size].reshape(-1, LANES)
            for line in range(self.own_lines)
        ]
        tails = jnp.concatenate(self._tails(pages[:, self.own_lines * size :]), 1)[:, :size]
        return self._decode(own, tails.reshape(-1, self.tail))

    def _tails(self, line: jax.Array) -> list[jax.Array]:
        step = self.lanes // self.slots
        return [line[..., slot * step : slot * step + self.tail] for slot in range(self.slots)]

    def _decode(self, own: Sequence[jax.Array], tail: jax.Array) -> jax.Array:
        values = []
        first_scale = sum(self.pieces[self.own_lines :])
        for i, (size, line) in enumerate(zip(self.pieces, [*own, tail], strict=False)):
            packing = line[..., :size]
            if self.fp8:
                scale = _as_float(tail[..., first_scale + i : first_scale + i + 1])
                codes = ((packing >> shift).astype(jnp.int8) for shift in (0, 8, 16, 24))
                values += [
                    lax.bitcast_convert_type(code, FP8).astype(jnp.float32) * scale
                    for code in codes
                ]
            else:
                values += map(
                    _as_float,
                    [packing << 16, packing & -(1 << 16)] if self.per_word == 2 else [packing],
                )
        return jnp.concatenate(values, -1)[..., : self.width].astype(self.dtype)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
