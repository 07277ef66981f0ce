from unittest.mock import Mock

import jax
import pytest

from glm_jax.checkpoint.load import read_config
from glm_jax.model import abstract_model
from kvstore.pool import DevicePool
from serving.executor import compiler_options
from serving.executor.decode import DecodeExecutor
from serving.executor.sizing import Machine, SizeOptions, size
from sharding.mesh import make_mesh
from tests.models import GLM52


def test_an_option_that_the_runtime_lacks_is_left_out():
    known = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
    options = compiler_options.DECODE_ON_TPU | known
    assert compiler_options.known_to_the_compiler(options, jax.devices()[0]) == known


@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_only_a_tpus_step_keeps_gathers_off_the_sparse_core(platform, monkeypatch):
    compiled_with = {}

    def record_options(body, *_, options=(), **__):
        compiled_with.update(options)
        return body

    monkeypatch.setattr(compiler_options, "known_to_the_compiler", lambda options, _: options)
    monkeypatch.setattr(
        "serving.executor.decode.local_ranks", lambda _: {Mock(platform=platform): 0}
    )
    monkeypatch.setattr("glm_jax.decode.program", record_options)
    config = read_config(GLM52)
    mesh = make_mesh()
    sizes = size("decode", config, 1, 1, SizeOptions(max_total_tokens=64), Machine(1 << 34))
    pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
    DecodeExecutor(abstract_model(config, mesh), pool, sizes, 384, None, None)
    expected = "false" if platform == "tpu" else None
    assert compiled_with.get("xla_tpu_offload_gather_to_sparsecore") == expected
