"""The checksum programs for a model's pool."""

from jax.sharding import Mesh

from glm_jax.model import Glm
from kvstore.checksums import Checksums
from kvstore.layout import PageLayout
from kvstore.pool_checks import ChecksumPrograms
from sharding.layer_split import LayerSplit


def checksum_programs(
    model: Glm, mesh: Mesh, layout: PageLayout, split: LayerSplit
) -> ChecksumPrograms:
    checksums = Checksums(layout, split, len(model.config.mtp_layers), model.kernels.sum_pages)
    return ChecksumPrograms(checksums, mesh, model.kernels.compiler_options)
