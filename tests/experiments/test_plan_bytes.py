"""The planner against the engine. CPU devices stand in for a TPU host with little memory."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from experiments.capacity import Slice, plan_deployment
from experiments.chips import CHIPS
from glm_jax.checkpoint.load import inspect_config, load, read_config
from glm_jax.kernels.xla import XLA_ON_TPU
from serving.engine import runner as runner_module
from serving.engine.config import EngineConfig
from serving.engine.runner import ModelRunner
from serving.executor.footprint import weight_bytes
from serving.executor.sizing import Machine, SizeOptions
from serving.protocol.messages import BOTH_ROLES
from sharding.mesh import make_mesh
from tests.glm_jax.checkpoints import copy_of
from tests.models import FLASH, GLM52, NVFP4

MB = 10**6
DEVICE_BYTES = {GLM52: 20 * MB, NVFP4: 40 * MB, FLASH: 300 * MB}


def bytes_on(device, tree):
    shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
    return sum(shard.data.nbytes for shard in shards if shard.device == device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "tp", "roles", "layer_split"),
    [
        pytest.param(GLM52, 4, 2, ["prefill"], True, id="prefill"),
        pytest.param(GLM52, 4, 2, ["prefill"], False, id="prefill without LayerSplit"),
        pytest.param(GLM52, 4, 2, ["decode"], True, id="decode"),
        pytest.param(GLM52, 4, 2, BOTH_ROLES, True, id="colocated"),
        pytest.param(FLASH, 1, 1, BOTH_ROLES, True, id="flash 1x1"),
        pytest.param(FLASH, 2, 2, BOTH_ROLES, True, id="flash 2x2"),
        pytest.param(NVFP4, 1, 1, BOTH_ROLES, True, id="nvfp4 1x1"),
        pytest.param(NVFP4, 2, 2, BOTH_ROLES, True, id="nvfp4 2x2"),
    ],
)
def test_the_planners_bytes_are_the_engines(model, ranks, tp, roles, layer_split, monkeypatch):
    """The engine sizes itself."""
    mesh = make_mesh(ranks, tp)
    machine = Machine(6 * MB * mesh.size, DEVICE_BYTES[model], ranks, needs_packed_rows=True)
    chip = replace(CHIPS["v6e"], hbm_bytes=DEVICE_BYTES[model], host_bytes_per_chip=6 * MB)
    options = SizeOptions(16, chunked_prefill_size=64, layer_split=layer_split)
    monkeypatch.setattr(runner_module, "describe_machine", lambda *_: machine)
    monkeypatch.setattr(runner_module, "choose", lambda *_: XLA_ON_TPU)
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda _: None)
    runner = ModelRunner(EngineConfig(model, options=options), mesh, roles)
    colocate = len(roles) > 1
    plans = plan_deployment(inspect_config(model), Slice(chip, mesh.size), options, tp, colocate)

    pools = {role: runner.pools[role].arrays for role in roles}
    prefill = runner.prefill_executor
    scratch = prefill.scratch if prefill else None
    sizes = runner.sizes[roles[0]]
    set_aside = sizes.working_bytes + sizes.transit_pages * sizes.layout.page_bytes(sizes.split)
    if colocate:
        set_aside += 48 * sizes.layout.page_bytes()  # For the collective.
    for device in mesh.devices.flat:
        held = bytes_on(device, [runner.model, pools, scratch])
        for role in roles:
            assert bytes_on(device, runner.model) == plans[role]["weight_bytes_per_device"]
            assert bytes_on(device, pools[role]) == plans[role]["cache_bytes_per_device"]
            assert held + set_aside == plans[role]["total_bytes_per_device"]
    host_bytes = prefill.host_pool.nbytes if prefill else 0
    assert host_bytes == sum(plans[role]["host_bytes_per_host"] for role in roles)


def test_the_headers_decide_where_the_settings_forecast_other_formats(tmp_path):
    """These settings do not say that the MTP layer's experts, for one, were left unpacked."""
    settings = json.loads(Path(NVFP4, "config.json").read_text())["quantization_config"]
    model = copy_of(NVFP4, tmp_path / "m", quantization_config=settings | {"ignore": ["lm_head"]})
    held = bytes_on(jax.devices()[0], load(model))
    assert weight_bytes(read_config(model), 1, 1) < held
    assert weight_bytes(inspect_config(model), 1, 1) == held
