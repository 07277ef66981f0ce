"""Moves pages between two pools on one mesh, with a collective.

Prefill's pool is split by layer and decode's by request. A parcel is staged just as
`DevicePool.read` gives it, with each rank holding its own layers. The commit gathers the layers,
and the rank that has the request writes them. With two ranks and five layers:

    rank 0 holds layers   0   2   4
    rank 1 holds layers     1   3   -
    gathered              0 1 2 3 4 -      the padding at the end is cut off
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from kvstore.commit import CommitPrograms
from kvstore.layout import PageLayout, Part
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, DATA


def collective_programs(layout: PageLayout, split: LayerSplit, mesh: Mesh) -> CommitPrograms:
    """For parcels that were read from a pool on `mesh` whose layers are dealt by `split`."""

    def gather_layers(part: Part, local_layers: list[jax.Array]) -> jax.Array:
        stacked = jnp.stack(local_layers)
        if split.ways == 1:
            return stacked  # Every rank has every layer already.
        gathered = lax.all_gather(stacked, DATA, axis=1)  # [local layers, ranks, *block]
        return lax.collapse(gathered, 0, 2)[: part.layers]

    return CommitPrograms(layout, mesh, BY_RANK, gather_layers)
