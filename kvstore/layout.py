"""What a page holds. Everything that sizes or moves pages reads it from here, so no part can be forgotten."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401 - teaches NumPy the name "bfloat16"
import numpy as np

from sharding.layer_split import LayerSplit


@dataclass(frozen=True)
class Part:
    """One row of `width` values for each token in each of `layers` layers."""

    name: str
    layers: int
    width: int


@dataclass(frozen=True)
class PageLayout:
    parts: tuple[Part, ...]
    page_size: int
    dtype: str

    @property
    def layers(self) -> list[tuple[Part, int]]:
        """Every layer of every part, in the order in which pages travel."""
        return [(part, layer) for part in self.parts for layer in range(part.layers)]

    def block(self, part: Part, pages: int) -> tuple[int, int, int]:
        """The shape of some pages of one layer."""
        return pages, self.page_size, part.width

    def page_bytes(self, split: LayerSplit | None = None) -> int:
        """A whole page, or the share that one rank of `split` stores."""
        values = sum((split or LayerSplit()).shelves(part.layers) * part.width for part in self.parts)
        return values * self.page_size * np.dtype(self.dtype).itemsize
