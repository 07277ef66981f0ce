from dataclasses import replace

import pytest

from experiments.capacity import glm52_fp8
from glm_jax.checkpoint.load import read_config
from serving.executor.mesh_choice import size_or_advise
from serving.executor.sizing import AGENT_CONTEXT, Machine, SizeOptions, TooSmall, size, size_roles
from serving.protocol.messages import BOTH_ROLES
from tests.models import GLM52

GB = 10**9
V7X = Machine(960 * GB, 101 * GB, local_ranks=8, needs_packed_rows=True)


def colocated(machine=V7X, **options):
    sizes = size_roles(BOTH_ROLES, glm52_fp8(), 16, 1, SizeOptions(**options), machine)
    return sizes["prefill"], sizes["decode"]


@pytest.mark.parametrize("layer_split", [True, False])
@pytest.mark.parametrize("context_length", [None, 8192, 100_000])
def test_two_default_pools_fill_what_one_copy_of_the_weights_leaves(layer_split, context_length):
    prefill, decode = colocated(layer_split=layer_split, context_length=context_length)
    layout = prefill.layout
    scratch = prefill.scratch_pages * 2 * sum(map(layout.layer_bytes, layout.parts))
    parcels = prefill.transit_pages * layout.page_bytes(prefill.split) + 48 * layout.page_bytes()
    shared = prefill.weight_bytes + prefill.working_bytes + parcels
    assert prefill.total_bytes == shared + prefill.pool_bytes + scratch + decode.pool_bytes
    assert prefill.total_bytes == decode.total_bytes
    assert 0 <= V7X.device_bytes - prefill.total_bytes < 2 * layout.page_bytes()
    assert prefill.context_length == decode.context_length >= (context_length or 100_000)
    assert min(prefill.pages, prefill.scratch_pages, decode.pages) >= decode.context_pages


def test_decode_gets_most_of_the_memory_and_prefill_still_caches_more_tokens_than_a_rank():
    prefill, decode = colocated()
    assert decode.context_length > AGENT_CONTEXT
    assert decode.pool_bytes > 2 * prefill.pool_bytes
    assert prefill.pages > 4 * decode.pages


def test_prefills_share_gives_way_to_an_agents_context():
    prefill, decode = colocated(replace(V7X, device_bytes=90 * GB))
    assert decode.context_length == AGENT_CONTEXT
    assert decode.pool_bytes > 4 * prefill.pool_bytes


def test_max_total_tokens_sizes_each_pool():
    prefill, decode = colocated(max_total_tokens=6400)
    assert prefill.pages == decode.pages == 100
    assert prefill.context_length == decode.context_length == 6400


def test_the_room_to_work_holds_a_step_of_each_role_at_once():
    options = {"chunked_prefill_size": 65536, "max_running_requests": 8192}
    alone = [size(role, glm52_fp8(), 16, 1, SizeOptions(**options), V7X) for role in BOTH_ROLES]
    prefill, _ = colocated(replace(V7X, device_bytes=120 * GB), **options)
    assert prefill.working_bytes > 1.3 * max(sizes.working_bytes for sizes in alone)


def test_on_a_cpu_the_host_tier_leaves_room_for_both_pools():
    config = read_config(GLM52)
    machine = Machine(100 * 10**6)
    options = SizeOptions(context_length=2048, chunked_prefill_size=64, max_running_requests=1)
    alone = size("prefill", config, 1, 1, options, machine)
    prefill = size_roles(BOTH_ROLES, config, 1, 1, options, machine)["prefill"]
    assert 0 < prefill.host_bytes < alone.host_bytes
    assert prefill.total_bytes + prefill.host_bytes < machine.host_bytes


def test_a_context_that_only_one_role_could_hold_is_refused():
    options = SizeOptions(context_length=230_000)
    assert size("decode", glm52_fp8(), 16, 1, options, V7X)
    with pytest.raises(TooSmall, match="a colocated server on a 16 x 1 mesh needs"):
        colocated(context_length=230_000)


@pytest.mark.parametrize(("devices", "would_fit"), [(16, True), (8, False)])
def test_a_worker_that_does_not_fit_says_when_colocating_would(devices, would_fit):
    machine = replace(V7X, colocated_alternative=(devices, V7X.device_bytes))
    with pytest.raises(TooSmall) as caught:
        size_or_advise(["decode"], glm52_fp8(), devices // 2, 1, SizeOptions(), machine)
    message = str(caught.value)
    assert "\n" not in message
    assert ("on 16 device(s) with `python -m serving --colocate`" in message) == would_fit
    assert ("--colocate" in message) == would_fit
