"""How a stack of weights is cut over the mesh."""

import enum

from jax.sharding import PartitionSpec

from sharding.mesh import DATA, TP


class Split(enum.Enum):
    """A stack is [layers, out, in], or [layers, experts, out, in]."""

    NONE = PartitionSpec()
    OUT = PartitionSpec(None, TP)
    IN = PartitionSpec(None, None, TP)
    VOCABULARY = PartitionSpec(None, (TP, DATA))  # See `sharding.vocabulary`.
    EXPERTS = PartitionSpec(None, (DATA, TP))
