import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from experiments.chips import CHIPS


@pytest.mark.parametrize("name", CHIPS)
def test_the_table_agrees_with_jax(name):
    chip = CHIPS[name]
    with jax.sharding.use_abstract_mesh(chip.mesh()):
        info = pltpu.get_tpu_info()
    per_core = info.mem_bw_bytes_per_second, info.bf16_ops_per_second
    ours = chip.hbm_bandwidth, chip.bf16_flops
    assert [figure * info.num_cores for figure in per_core] == list(ours)
    assert (
        0.97 < chip.hbm_bytes / (info.hbm_capacity_bytes * info.num_cores) < 1
    )  # The runtime keeps some back.
    assert (
        chip.cores_per_device * chip.devices_per_chip
        == info.chip_version.num_physical_tensor_cores_per_chip
    )
