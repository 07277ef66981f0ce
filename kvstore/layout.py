"""What a page holds.

Everything that sizes or moves pages reads it from here, so that no part can be forgotten.
"""

import math
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np

from kvstore.packed_rows import LANES, PackedRows
from sharding.arithmetic import round_up
from sharding.layer_split import LayerSplit


@dataclass(frozen=True)
class Part:
    """One row of `width` values for each token in each of `layers` layers."""

    name: str
    layers: int
    width: int
    packed: bool = False  # Whether rows are stored as `PackedRows`, and not as they are.
    fp8: bool = False

    @property
    def checksums(self) -> str:
        """The name of the array that has a checksum for each layer of each page."""
        return f"{self.name}_checksums"


@dataclass(frozen=True)
class PageArray:
    """One of the arrays that pools, parcels and the other tiers consist of."""

    name: str
    layers: int
    page_shape: tuple[int, ...]  # Of one layer of one page.
    dtype: str

    def shape(self, layers: int, pages: int) -> tuple[int, ...]:
        return layers, pages, *self.page_shape

    @property
    def layer_bytes(self) -> int:
        """One layer of one page."""
        return math.prod(self.page_shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class PageLayout:
    parts: tuple[Part, ...]
    page_size: int
    dtype: str  # Of the rows that the model writes and reads.
    # Whether the last dimension is padded to whole lanes. A TPU would otherwise pad it itself,
    # using memory that nobody counted, or copy the whole pool into another layout in every step.
    whole_lanes: bool = False

    @property
    def layers(self) -> list[tuple[Part, int]]:
        """Every layer of every part, in the order in which pages travel."""
        return [(part, layer) for part in self.parts for layer in range(part.layers)]

    @property
    def arrays(self) -> list[PageArray]:
        """All that a page consists of."""
        return [array for part in self.parts for array in self.arrays_of(part)]

    def arrays_of(self, part: Part) -> tuple[PageArray, PageArray]:
        """The part's rows, and their checksums."""
        rows = PageArray(part.name, part.layers, self.block(part, 1)[1:], self.stored_dtype(part))
        return rows, PageArray(part.checksums, part.layers, (), "int32")

    def packing(self, part: Part) -> PackedRows | None:
        if not part.packed:
            return None
        return PackedRows(part.width, self.page_size, self.dtype, part.fp8, self.whole_lanes)

    def stored_dtype(self, part: Part) -> str:
        return "int32" if part.packed else self.dtype

    def block(self, part: Part, pages: int) -> tuple[int, int, int]:
        """The shape of some pages of one layer."""
        packing = self.packing(part)
        if packing:
            return pages, *packing.page_shape
        width = round_up(part.width, LANES) if self.whole_lanes else part.width
        return pages, self.page_size, width

    def layer_bytes(self, part: Part) -> int:
        """The rows of one layer of one page."""
        rows, _ = self.arrays_of(part)
        return rows.layer_bytes

    def page_bytes(self, split: LayerSplit | None = None) -> int:
        """A whole page, or the share that one rank of `split` stores."""
        split = split or LayerSplit()
        return sum(split.local_layers(array.layers) * array.layer_bytes for array in self.arrays)
