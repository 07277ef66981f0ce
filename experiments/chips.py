"""The TPUs that a deployment can be planned for, or a program lowered for, without having one."""

from dataclasses import dataclass, replace

from jax.sharding import AbstractDevice, AbstractMesh

from experiments.cost.rates import V7X, Rates
from sharding.arithmetic import ceil_div
from sharding.mesh import DATA, TP

GIB = 2**30
CHIPS_PER_HOST = 4


@dataclass(frozen=True)
class Chip:
    """The figures of one JAX device, which on v7x is half a chip. Rates are peaks, per second."""

    # JAX knows these figures too, and a test compares them.
    device_kind: str
    cores_per_device: int
    devices_per_chip: int
    hbm_bandwidth: float
    bf16_flops: float

    # What the runtime gives a program, as its out-of-memory errors state. The chip has more.
    hbm_bytes: float

    # These are from Cloud TPU's documentation.
    ici_bandwidth: float  # Bytes sent, over all links.
    host_bytes_per_chip: float
    # The most chips that one host has. The hosts of a larger slice have `CHIPS_PER_HOST` each.
    largest_host: int = CHIPS_PER_HOST

    def hosts_of(self, chips: int) -> int:
        return 1 if chips <= self.largest_host else ceil_div(chips, CHIPS_PER_HOST)

    @property
    def rates(self) -> Rates:
        """The rates assumed for v7x, with the same shares of this chip's peaks."""
        v7x = CHIPS["v7x"]
        hbm_ratio = self.hbm_bandwidth / v7x.hbm_bandwidth
        matmul_ratio = self.bf16_flops / v7x.bf16_flops
        link_ratio = self.ici_bandwidth / v7x.ici_bandwidth
        return replace(
            V7X,
            hbm_bytes_per_second=V7X.hbm_bytes_per_second * hbm_ratio,
            matmul_flops_per_second=V7X.matmul_flops_per_second * matmul_ratio,
            link_bytes_per_second=V7X.link_bytes_per_second * link_ratio,
        )

    def mesh(self, data: int = 1, tp: int = 1) -> AbstractMesh:
        """A mesh for `jax.sharding.use_abstract_mesh`, under which kernels trace for this chip."""
        device = AbstractDevice(
            device_kind=self.device_kind, num_cores=self.cores_per_device, platform="tpu"
        )
        return AbstractMesh((data, tp), (DATA, TP), abstract_device=device)


CHIPS = {
    "v5e": Chip(
        device_kind="TPU v5 lite",
        cores_per_device=1,
        devices_per_chip=1,
        hbm_bandwidth=0.82e12,
        bf16_flops=197e12,
        hbm_bytes=15.75 * GIB,
        ici_bandwidth=200e9,
        host_bytes_per_chip=48e9,
        largest_host=8,
    ),
    "v5p": Chip(
        device_kind="TPU v5p",
        cores_per_device=2,
        devices_per_chip=1,
        hbm_bandwidth=2.46e12,
        bf16_flops=459e12,
        hbm_bytes=95.74 * GIB,
        ici_bandwidth=600e9,
        host_bytes_per_chip=112e9,
    ),
    "v6e": Chip(
        device_kind="TPU v6 lite",
        cores_per_device=1,
        devices_per_chip=1,
        hbm_bandwidth=1.64e12,
        bf16_flops=920e12,
        hbm_bytes=31.25 * GIB,
        ici_bandwidth=400e9,
        host_bytes_per_chip=180e9,
        largest_host=8,
    ),
    "v7x": Chip(
        device_kind="TPU7x",
        cores_per_device=1,
        devices_per_chip=2,
        hbm_bandwidth=3.7e12,
        bf16_flops=1155e12,
        hbm_bytes=94.74 * GIB,
        ici_bandwidth=300e9,
        host_bytes_per_chip=240e9,
    ),
}
