"""LayerSplit: which rank stores which layer of the cache."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LayerSplit:
    """Deals layers round-robin to `ways` ranks. With one way, every rank stores every layer.

    Latent layers and index layers are numbered, and so dealt, each on their own: most of GLM-5.2's layers have no
    index keys, and equal runs of layers would hold unequal bytes. Layers and ranks may be ints or traced arrays.
    """

    ways: int = 1

    def owns(self, rank: Any, layer: Any) -> Any:
        return rank % self.ways == layer % self.ways

    def local_layer(self, layer: Any) -> Any:
        """Where its owner keeps a layer."""
        return layer // self.ways

    def local_layers(self, layers: int) -> int:
        return -(-layers // self.ways)
