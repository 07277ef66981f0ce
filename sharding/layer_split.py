"""LayerSplit: which rank stores which layer of the cache."""

from dataclasses import dataclass
from typing import Any

from sharding.arithmetic import Integer, ceil_div


@dataclass(frozen=True)
class LayerSplit:
    """Deals layers round-robin to `ways` ranks. With one way, every rank stores every layer.

    Latent layers and index layers are numbered and dealt separately: most of GLM-5.2's layers have
    no index keys, so equal runs of model layers would hold unequal bytes. Layers and ranks may be
    ints or traced arrays.
    """

    ways: int = 1

    def owns(self, rank: Integer, layer: Integer) -> Any:
        """A bool, or an array of them if either argument is an array."""
        return rank % self.ways == layer % self.ways

    def local_layer[T: Integer](self, layer: T) -> T:
        """The layer's index in its owner's pool."""
        return layer // self.ways

    def layer(self, rank: Integer, local_layer: Any) -> Any:
        """The layer that a rank has at an index of its pool."""
        return local_layer * self.ways + rank % self.ways

    def local_layers(self, layers: int) -> int:
        """How many layers each rank's pool needs room for."""
        return ceil_div(layers, self.ways)
