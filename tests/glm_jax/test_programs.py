"""What the engine's programs are made of, read from traces and the compiler. Nothing is timed."""

import functools
import math
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments.cost.graph import equations
from glm_jax.config import Config
from glm_jax.decode import DecodePrograms
from glm_jax.kernels.xla import XLA
from glm_jax.model import abstract_model
from glm_jax.prefill import SMALL_BLOCKS, PrefillPrograms
from glm_jax.scratch import PageMover
from kvstore.pool import DevicePool, abstract_pool
from serving.executor.decode import decode_rows, empty_request_states
from serving.executor.packing import pack
from serving.executor.sizing import Machine, SizeOptions, size
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk
from sharding.mesh import BY_RANK, EVERYWHERE, make_mesh, program
from tests.models import GLM52

CONFIG = Config.read(Path(GLM52)).replace(dtype="bfloat16")
MACHINE = Machine(1 << 40)


def sizes_of(role, config=CONFIG, ranks=1, **options):
    defaults = {"page_size": 16, "chunked_prefill_size": 64}
    return size(role, config, ranks, 1, SizeOptions(**defaults | options), MACHINE)


def pools(sizes, mesh, pages=None):
    return abstract_pool(sizes.layout, sizes.split, mesh, pages or sizes.pages)


def traced_decode(name="decode_verify", config=CONFIG, **options):
    mesh = make_mesh()
    sizes = sizes_of("decode", config, **options)
    model = abstract_model(config, mesh)
    inputs = (empty_request_states(config, 2), decode_rows({}, 2, sizes.context_pages))
    programs = DecodePrograms(model, mesh, 384, sizes.layout, 3)
    return programs.trace(pools(sizes, mesh), *inputs)[name]


def prefill_traces(ranks=1, config=CONFIG, buckets=(), **options):
    mesh = make_mesh(ranks)
    sizes = sizes_of("prefill", config, ranks, **options)
    model = abstract_model(config, mesh)
    programs = PrefillPrograms(model, mesh, sizes.split, 384, sizes.layout, buckets)
    return programs.trace(pools(sizes, mesh), pack([], ranks, sizes.buckets[-1], sizes).inputs)


def traced_prefill(name="prefill_layer_experts", **options):
    return prefill_traces(**options)[name]


PROGRAMS = {
    "draft": functools.partial(traced_decode, "decode_draft"),
    "verify": traced_decode,
    "sample": functools.partial(traced_decode, "decode_sample"),
    "layer": traced_prefill,
    "end": functools.partial(traced_prefill, "prefill_end"),
}


def shapes(traced):
    """The operation and the shape of every array that the program computes."""
    results = []
    for equation in equations(traced.jaxpr.jaxpr):
        for variable in equation.outvars:
            if hasattr(variable.aval, "shape"):
                results.append((equation.primitive.name, variable.aval.shape))
    return results


def calls(traced, primitive):
    return [call for call in equations(traced.jaxpr.jaxpr) if call.primitive.name == primitive]


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_a_step_never_copies_the_pool_and_needs_no_memory_for_a_longer_context(name):
    tokens = 200_000
    traced = PROGRAMS[name](max_total_tokens=tokens, context_length=tokens)
    memory = traced.lower().compile().memory_analysis()
    smallest_layer = tokens * CONFIG.index_head_dim * 2
    assert memory.temp_size_in_bytes < smallest_layer / 4
    assert memory.alias_size_in_bytes >= sizes_of("decode", max_total_tokens=tokens).pool_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "buckets"),
    [("prefill_layer_dense", (16,)), ("prefill_begin", ())],
    ids=["whole", "loop"],
)
def test_a_broadcast_copies_neither_the_pool_nor_the_scratch(name, buckets):
    tokens = 200_000
    traced = traced_prefill(
        name, ranks=2, buckets=buckets, max_total_tokens=tokens, context_length=tokens
    )
    smallest_layer = tokens * CONFIG.index_head_dim * 2
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < smallest_layer / 4


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_but_the_pool_and_the_page_tables_grows_with_the_context_length(name):
    """So there is no [queries, heads, context] array either."""
    short = shapes(PROGRAMS[name](max_total_tokens=1 << 18, context_length=1 << 12))
    long = shapes(PROGRAMS[name](max_total_tokens=1 << 18, context_length=1 << 16))
    table_width = (1 << 16) // 16
    for (operation, short_shape), (_, long_shape) in zip(short, long, strict=True):
        if long_shape != short_shape:
            assert long_shape[-1] == math.prod(long_shape) == table_width, (operation, long_shape)


def test_no_matmul_spans_all_experts():
    config = CONFIG.replace(n_routed_experts=37)
    for traced in (traced_decode(config=config), traced_prefill(config=config)):
        products = calls(traced, "dot_general")
        operands = {operand.aval.shape for product in products for operand in product.invars}
        widest = {shape for shape in operands if 37 in shape}
        assert widest == {(37, CONFIG.hidden_size)}  # The router's.


def test_layer_kinds_compile_once():
    deep = CONFIG.replace(num_hidden_layers=78, indexer_types=("full", "full", "shared") * 26)
    assert len(shapes(traced_decode(config=deep))) == len(shapes(traced_decode()))
    layers = [name for name in prefill_traces(config=deep) if name.startswith("prefill_layer")]
    assert len(layers) == 3


@pytest.mark.parametrize("pool_tokens", [4096, 65536])
def test_the_bytes_sent_follow_the_batchs_context_and_not_the_pool(pool_tokens, monkeypatch):
    mesh = make_mesh(2)
    sizes = sizes_of("prefill", ranks=2, max_total_tokens=pool_tokens)
    sent = []
    psum = jax.lax.psum

    def counting(value, axis):
        jax.debug.callback(functools.partial(sent.append, value.size * value.dtype.itemsize))
        return psum(value, axis)

    monkeypatch.setattr(jax.lax, "psum", counting)
    pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages).arrays
    scratch = {
        name: np.zeros((1, sizes.scratch_pages, *a.shape[2:]), a.dtype) for name, a in pool.items()
    }

    def send(pool, scratch, layers, paging):
        return PageMover(paging, sizes.split, XLA).fetch(pool, scratch, layers, SMALL_BLOCKS)

    send = program(send, mesh, (BY_RANK, EVERYWHERE, EVERYWHERE, EVERYWHERE), EVERYWHERE)
    row = sum(part.width for part in sizes.layout.parts) * 2
    for context in (0, 256, 2048):
        chunk = Chunk((1,), context, tuple(range(context // 16 + 1)), Sampling())
        paging = pack([chunk], 2, 1, sizes).inputs.paging
        sent.clear()
        jax.block_until_ready(send(pool, scratch, {"latent": 1, "index": 1}, paging))
        jax.effects_barrier()
        assert sum(sent) == 2 * context * row  # Counted on both ranks.


@pytest.mark.parametrize(
    "pattern", [{}, {"index_topk_freq": 4, "index_skip_topk_offset": 3}], ids=["GLM-5", "GLM-5.2"]
)
def test_layer_split_over_8_ranks_cuts_a_devices_bytes_at_least_7_5_times(pattern):
    real = {
        "num_hidden_layers": 78,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
    }
    config = CONFIG.replace(**real, **pattern, indexer_types=None)
    assert len(config.indexed_layers) == (22 if pattern else 79)

    def bytes_per_device(layer_split):
        sizes = sizes_of("prefill", config, 8, max_total_tokens=32, layer_split=layer_split)
        return DevicePool(sizes.layout, sizes.split, make_mesh(8), sizes.pages).bytes_per_device

    assert bytes_per_device(layer_split=False) / bytes_per_device(layer_split=True) >= 7.5


def test_tokens_are_dealt_so_that_causal_work_is_even():
    sizes = sizes_of("prefill", ranks=4, chunked_prefill_size=2048)
    chunk = Chunk((1,) * 2048, 0, tuple(range(128)), Sampling())
    positions = pack([chunk], 4, 32, sizes).inputs.batch.positions
    work = positions.reshape(4, -1).sum(1)
    assert work.max() / work.min() < 1.05
