"""What devices send each other, and how much of the head they read: GLM-5.2-FP8 on 8 v7x chips."""

import functools
import math

import pytest
from jax.extend.core import Var, jaxprs_in_params

from experiments.capacity import Slice, glm52_fp8
from experiments.chips import CHIPS
from experiments.cost.fusion import COLLECTIVES
from experiments.cost.graph import equations
from experiments.tracing import SlicePrograms
from serving.executor.packing import pack
from serving.executor.sizing import SizeOptions
from serving.protocol.messages import BOTH_ROLES
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk
from sharding.arithmetic import ceil_div

pytestmark = pytest.mark.slow
GLM52 = glm52_fp8()
LAYER_PROGRAMS = (
    "prefill_layer_dense",
    "prefill_layer_experts",
    "prefill_layer_experts_shared_index",
)


@functools.cache
def programs():
    return SlicePrograms(BOTH_ROLES, GLM52, Slice(CHIPS["v7x"], 8), SizeOptions())


@functools.cache
def prefill_step(cached_tokens=63_000):
    """What a device runs in each program of a step."""
    sizes = programs().sizes["prefill"]
    slots = tuple(range(ceil_div(cached_tokens + 100, sizes.layout.page_size)))
    chunk = Chunk((1,) * 100, cached_tokens, slots, Sampling())
    inputs = pack([chunk], programs().ranks, sizes.buckets[-1], sizes).inputs
    return {name: device_body(traced) for name, traced in programs().prefill(inputs).items()}


def device_body(traced):
    (mapped,) = (call for call in traced.jaxpr.eqns if call.primitive.name == "shard_map")
    return mapped.params["jaxpr"]


def inside(equation):
    return [inner for jaxpr in jaxprs_in_params(equation.params) for inner in equations(jaxpr)]


def is_broadcast(equation):
    layout = programs().sizes["prefill"].layout
    page_shapes = [layout.block(part, 1)[1:] for part in layout.parts]
    return equation.primitive.name == "psum" and equation.invars[0].aval.shape[-2:] in page_shapes


@pytest.mark.parametrize("name", LAYER_PROGRAMS)
def test_no_collective_of_a_prefill_layer_is_inside_a_loop_or_a_branch(name):
    all_equations = list(equations(prefill_step()[name]))
    assert any(equation.primitive.name in COLLECTIVES for equation in all_equations)
    for equation in all_equations:
        if equation.primitive.name in ("while", "scan", "cond"):
            assert not {inner.primitive.name for inner in inside(equation)} & set(COLLECTIVES)


@pytest.mark.parametrize("name", LAYER_PROGRAMS)
def test_a_layers_compute_and_the_broadcast_beside_it_do_not_depend_on_each_other(name):
    body = prefill_step()[name]
    work_behind = {}  # For each variable, the kinds of work that it depends on.
    for equation in body.eqns:
        work = set()
        for inner in (equation, *inside(equation)):
            if is_broadcast(inner):
                work.add("broadcast")
            if inner.primitive.name == "dot_general":
                work.add("compute")
        for operand in equation.invars:
            if isinstance(operand, Var):
                work |= work_behind.get(operand, set())
        assert len(work) < 2, equation.primitive
        work_behind |= dict.fromkeys(equation.outvars, work)
    assert {"compute"} in work_behind.values()
    assert {"broadcast"} in work_behind.values()


@pytest.mark.parametrize("cached_tokens", [1000, 1025, 63_000, 65_537, 180_000])
def test_a_layer_broadcasts_at_most_twice_the_live_pages_of_the_parts_that_it_uses(cached_tokens):
    layout = programs().sizes["prefill"].layout
    live_pages = ceil_div(cached_tokens, layout.page_size)
    for name in LAYER_PROGRAMS:
        parts = layout.parts[:1] if name.endswith("shared_index") else layout.parts
        broadcasts = filter(is_broadcast, prefill_step(cached_tokens)[name].eqns)
        operands = [broadcast.invars[0].aval for broadcast in broadcasts]
        sent = sorted(math.prod(operand.shape) * operand.dtype.itemsize for operand in operands)
        live = sorted(live_pages * layout.layer_bytes(part) for part in parts)
        for sent_bytes, live_bytes in zip(sent, live, strict=True):
            assert live_bytes <= sent_bytes < 2 * live_bytes


def test_no_device_multiplies_by_more_than_its_share_of_the_head():
    decode = programs().decode(programs().sizes["decode"].buckets[-1])
    bodies = prefill_step() | {name: device_body(traced) for name, traced in decode.items()}
    share = GLM52.vocab_size // 16
    for name, body in bodies.items():
        lengths = set()
        for equation in equations(body):
            if equation.primitive.name in ("dot_general", "pallas_call"):
                lengths.update(*(operand.aval.shape for operand in equation.invars))
        assert GLM52.vocab_size not in lengths, name
        assert (share in lengths) == (name in ("prefill_end", "decode_draft", "decode_verify")), (
            name
        )
