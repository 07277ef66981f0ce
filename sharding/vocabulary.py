"""Products with a matrix whose outputs are split over every device, as the head's are.

Device (rank, tp index) holds run number `tp index * ranks + rank` of the outputs. So the ranks'
runs join into what one tp index would hold alone, and what is left is an ordinary split over tp.
"""

from collections.abc import Callable

import jax
from jax import lax

from sharding.collectives import all_tokens, is_one_rank
from sharding.mesh import DATA

type Product = Callable[[jax.Array], jax.Array]  # [tokens, in] -> [tokens, this device's outputs]


def multiply_own_tokens(product: Product, x: jax.Array) -> jax.Array:
    """Each rank has tokens of its own: [tokens, in] -> [tokens, out / tp]."""
    if is_one_rank():
        return product(x)
    return lax.all_to_all(product(all_tokens(x)), DATA, split_axis=0, concat_axis=1, tiled=True)


def multiply_common_tokens(product: Product, x: jax.Array) -> jax.Array:
    """All ranks have the same tokens: [tokens, in] -> [tokens, out / tp]."""
    if is_one_rank():
        return product(x)
    return lax.all_gather(product(x), DATA, axis=1, tiled=True)
