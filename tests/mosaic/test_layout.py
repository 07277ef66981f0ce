"""Every TensorCore kernel, at full size, gets through the layout passes of an older Mosaic."""

import json
import os
import re
import subprocess

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from experiments.lower_tpu import lower
from glm_jax.checkpoint.load import inspect_config
from glm_jax.quantization import UNQUANTIZED
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import BOTH_ROLES
from tests.glm_jax.kernels import test_lowering
from tests.models import shared
from tests.mosaic import lay_out
from tests.mosaic.extract import kernels_in

PYTHON = os.environ.get("MOSAIC_PYTHON")
needs_mosaic = pytest.mark.skipif(
    not PYTHON, reason="needs MOSAIC_PYTHON, a Python with jax and jaxlib 0.8.1"
)
pytestmark = [pytest.mark.slow, needs_mosaic]

GENERATIONS = {"v5e": 5, "v5p": 5, "v6e": 6, "v7x": 7}
SLICE_CHIPS = {"v5p": 32, "v6e": 128, "v7x": 16}  # Each holds the weights in bfloat16 too.
SPARSE_CORE_KERNELS = {"sparse_mla_gather"}


def verdicts(program_texts, chip):
    """(name, why it was rejected or None) for each distinct TensorCore kernel."""
    kernels = [(name, text) for name, text in kernels_in("\n".join(program_texts)) if text]
    finished = subprocess.run(
        [PYTHON, lay_out.__file__, str(GENERATIONS[chip])],
        input=json.dumps([text for _, text in kernels]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return list(zip([name for name, _ in kernels], json.loads(finished.stdout), strict=True))


def assert_lowered_and_laid_out(config, chip, chips, options):
    """Both roles' programs, colocated. It returns the names of their kernels."""
    lowered = lower(BOTH_ROLES, config, Slice(CHIPS[chip], chips), options)
    texts = [text for role in lowered.values() for text in role.texts.values()]

    results = verdicts(texts, chip)
    assert [(name, reason) for name, reason in results if reason] == []
    names = {name for text in texts for name in re.findall(r'kernel_name = "([^"]+)"', text)}
    assert {name for name, _ in results} == names - SPARSE_CORE_KERNELS != set()
    return names


@pytest.mark.parametrize("chip", SLICE_CHIPS)
@pytest.mark.parametrize(
    ("fp8_weights", "cache"), [(True, "auto"), (False, "fp8")], ids=["fp8 weights", "fp8 cache"]
)
def test_every_kernel_of_prefill_and_decode_is_laid_out(chip, fp8_weights, cache):
    """No kernel reads both weights and cache, so two cases cover both forms of each."""
    config = glm52_fp8() if fp8_weights else glm52_fp8().replace(quantization=UNQUANTIZED)
    options = SizeOptions(context_length=131_072, kv_cache_dtype=cache)
    assert_lowered_and_laid_out(config, chip, SLICE_CHIPS[chip], options)


@pytest.mark.parametrize(
    ("model", "chip", "chips", "context", "attention"),
    [
        ("GLM-5.2-NVFP4", "v7x", 4, 131_072, "sparse_mla"),
        ("GLM-4.7-Flash", "v6e", 4, 131_072, "dense_mla"),
        ("GLM-4.7-Flash", "v5e", 8, 32_768, "dense_mla"),
    ],
)
def test_so_is_every_kernel_of_the_models_for_one_host(model, chip, chips, context, attention):
    config = inspect_config(str(shared(f"glm5/{model}")))
    names = assert_lowered_and_laid_out(config, chip, chips, SizeOptions(context_length=context))
    assert names >= {attention, "experts_swiglu", "experts"}


@pytest.mark.parametrize("chip", SLICE_CHIPS)
def test_a_kernel_that_lowers_but_has_no_layout_is_rejected(chip):
    def kernel(values, result):
        result[...] = values[...].reshape(3, 100, 10)

    result = jax.ShapeDtypeStruct((3, 100, 10), jnp.float32)
    call = jax.jit(pl.pallas_call(kernel, result, name="regroup"))
    mesh = CHIPS[chip].mesh()
    with jax.sharding.use_abstract_mesh(mesh):
        traced = call.trace(jax.ShapeDtypeStruct((30, 100), jnp.float32))
    ((name, reason),) = verdicts([test_lowering.lower(traced, mesh)], chip)
    assert name == "regroup"
    assert "unsupported shape cast" in reason
