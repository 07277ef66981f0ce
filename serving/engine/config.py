"""What an engine is told. `flags` fills it in, from the command line or from keywords."""

from dataclasses import dataclass, field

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
    prefill_timeout: float = 300
    max_queued_requests: int = 1024
    step_timeout: float = 60
    timing: Timing = field(default_factory=Timing)

    node_rank: int = 0
    transfer_host: str = "127.0.0.1"  # Where other hosts reach this one, for pages and commands.
    memory_share: float = 1  # Of each device. It is less where two engines have to share one.
    # The devices that --colocate would have. An engine that does not fit says if that would.
    colocated_devices: int | None = None
