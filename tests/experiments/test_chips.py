import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from experiments.chips import CHIPS


@pytest.mark.parametrize("name", CHIPS)
def test_the_table_agrees_with_jax(name):
    chip = CHIPS[name]
    with jax.sharding.use_abstract_mesh(chip.mesh()):
        info = pltpu.get_tpu_info()
    assert chip.hbm_bandwidth == info.mem_bw_bytes_per_second * info.num_cores
    assert chip.bf16_flops == info.bf16_ops_per_second * info.num_cores
    usable_share = chip.hbm_bytes / (info.hbm_capacity_bytes * info.num_cores)
    assert 0.97 < usable_share < 1  # The runtime keeps some back.
    cores_per_chip = chip.cores_per_device * chip.devices_per_chip
    assert cores_per_chip == info.chip_version.num_physical_tensor_cores_per_chip


@pytest.mark.parametrize(
    ("name", "chips", "hosts"), [("v5e", 4, 1), ("v5e", 8, 1), ("v5e", 16, 4), ("v7x", 8, 2)]
)
def test_only_a_slice_of_one_host_has_eight_chips_on_it(name, chips, hosts):
    assert CHIPS[name].hosts_of(chips) == hosts
