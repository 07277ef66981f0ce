"""The rates that turn counted work into an estimated time. None was measured on a TPU by us."""

from dataclasses import dataclass

from glm_jax.kernels.work import Work


@dataclass(frozen=True)
class Rates:
    """For one device. `experiments.selfcheck` measures each, and docs/tpu.md has their sources."""

    hbm_bytes_per_second: float
    matmul_flops_per_second: float
    link_bytes_per_second: float
    seconds_per_collective: float
    expanded_weights_per_second: float  # The vector unit's other work is counted at this rate too.
    seconds_per_gathered_line: float
    seconds_per_scattered_row: float
    seconds_per_operation: float  # The least that anything takes.

    def __str__(self) -> str:
        return "\n".join(f"  {name:30}{value:.3g}" for name, value in vars(self).items())

    def seconds(self, work: Work) -> float:
        """The time of one operation. The units work at once, so the slowest decides."""
        expanding = work.expanded_weights / self.expanded_weights_per_second
        sending = work.link_bytes / self.link_bytes_per_second
        return max(
            self.seconds_per_operation,
            work.hbm_bytes / self.hbm_bytes_per_second,
            expanding + work.matmul_flops / self.matmul_flops_per_second,
            work.vector_values / self.expanded_weights_per_second,
            work.gathered_lines * self.seconds_per_gathered_line,
            work.scattered_rows * self.seconds_per_scattered_row,
            work.collectives * self.seconds_per_collective + sending,
        )


V7X = Rates(
    hbm_bytes_per_second=3.1e12,
    matmul_flops_per_second=920e12,
    link_bytes_per_second=200e9,
    seconds_per_collective=12e-6,
    expanded_weights_per_second=4.5e12,
    seconds_per_gathered_line=0.75e-9,
    seconds_per_scattered_row=90e-9,
    seconds_per_operation=1e-6,
)
