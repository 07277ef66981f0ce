"""What an engine is told. `flags` fills it in, from the command line or from keywords."""

from dataclasses import dataclass, field, replace

from serving.executor.sizing import SizeOptions
from serving.scheduler.handoff import Timing
from serving.scheduler.monitor import MonitorRules


@dataclass(frozen=True)
class EngineConfig:
    model_path: str
    dtype: str | None = None
    options: SizeOptions = field(default_factory=SizeOptions)
    kernels: str = "auto"
    fp8_activations: bool = True  # Where the checkpoint asks for them and the chip has FP8.
    monitor: MonitorRules = field(default_factory=MonitorRules)
    # Quantization magnifies rounding: healthy pages differed by up to 0.18 on a small model.
    monitor_fp8_tolerance: float = 0.3
    prefill_timeout: float = 300
    max_queued_requests: int = 1024
    step_timeout: float = 60
    timing: Timing = field(default_factory=Timing)

    node_rank: int = 0
    transfer_host: str = "127.0.0.1"  # Where other hosts reach this one, for pages and commands.
    memory_share: float = 1  # Of each device. It is less where two engines have to share one.
    # The devices that --colocate would have. An engine that does not fit says if that would.
    colocated_devices: int | None = None

    def monitor_rules(self, has_fp8_activations: bool) -> MonitorRules:
        """For a worker whose kernels do, or do not, quantize activations."""
        if has_fp8_activations:
            return replace(self.monitor, tolerance=self.monitor_fp8_tolerance)
        return self.monitor
