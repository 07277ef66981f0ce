"""The engine's flags. The commands define them globally, and `LLM` for itself alone."""

from collections.abc import Mapping
from dataclasses import fields

import platformdirs
from absl import flags

from glm_jax.config import DTYPES
from glm_jax.errors import SetupError, one_line
from glm_jax.kernels.choice import CHOICES
from glm_jax.limits import MOST_DRAFTS
from serving.engine.config import EngineConfig
from serving.executor.sizing import LARGEST_PAGE, STORAGE_GB, SizeOptions
from serving.flag_limits import LONGEST_TIMEOUT, check_numbers
from serving.scheduler.monitor import MonitorRules

MOST_DEVICES = 1024  # In one command's meshes. A mesh divides the experts, and GLM-5 has 256.


def define_flags(values: flags.FlagValues) -> None:
    _define_model_flags(values)
    _define_size_flags(values)
    _define_monitor_flags(values)
    _define_mesh_flags(values)
    _define_limit_flags(values)


def flags_from_keywords(keywords: Mapping[str, object]) -> flags.FlagValues:
    """The flags of a colocated engine, read as a command line is. None stands for the default.

    They are not absl's global flags, so the caller's program may define flags of the same names.
    """
    values = flags.FlagValues()
    define_flags(values)
    values.set_default("colocate", True)
    for name, value in keywords.items():
        if name not in values:
            raise TypeError(f"{name} is not a flag of the engine")
        try:
            if value is not None:
                values[name].parse(str(value))
        except flags.Error as error:
            raise SetupError(one_line(error)) from None
    values.mark_as_parsed()
    check_numbers(values)
    if not values.colocate:
        raise SetupError("colocate is off, but from Python both roles always share one mesh")
    return values


def engine_config(model_path: str, values: flags.FlagValues) -> EngineConfig:
    """What the flags say. The caller adds what depends on the host."""
    options = {field.name: getattr(values, field.name) for field in fields(SizeOptions)}
    rules = {field.name: getattr(values, f"monitor_{field.name}") for field in fields(MonitorRules)}
    return EngineConfig(
        model_path=model_path,
        dtype=values.dtype,
        options=SizeOptions(**options),
        kernels=values.kernels,
        fp8_activations=values.fp8_activations,
        monitor=MonitorRules(**rules),
        monitor_fp8_tolerance=values.monitor_fp8_tolerance,
        prefill_timeout=values.prefill_timeout,
        max_queued_requests=values.max_queued_requests,
        step_timeout=values.step_timeout,
    )


def _define_model_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "dtype", None, DTYPES, "Of compute and cache. By default, the checkpoint's.", values
    )
    flags.DEFINE_enum(
        "kv_cache_dtype",
        "auto",
        ["auto", "fp8"],
        "Of the cache's latent rows. By default, --dtype.",
        values,
    )
    flags.DEFINE_enum(
        "kernels",
        "auto",
        CHOICES,
        "auto is Pallas on a TPU; xla_gather is that without the SparseCore; xla is no Pallas.",
        values,
    )
    flags.DEFINE_boolean(
        "fp8_activations",
        True,
        "Quantize activations to FP8, if the checkpoint asks for it and the TPU multiplies FP8.",
        values,
    )
    flags.DEFINE_integer(
        "speculative_num_steps",
        None,
        "Drafts a step. By default 3, with an MTP layer.",
        lower_bound=0,
        upper_bound=MOST_DRAFTS,
        flag_values=values,
    )
    flags.DEFINE_string(
        "compilation_cache_dir",
        platformdirs.user_cache_dir("glm-jax"),
        "For compiled programs: local or gs://.",
        values,
    )


def _define_size_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("page_size", 64, "Tokens a page.", 1, LARGEST_PAGE, values)
    flags.DEFINE_integer(
        "context_length",
        None,
        "The longest prompt plus output. By default, all that fits.",
        lower_bound=2,
        flag_values=values,
    )
    _define_count(values, "max_total_tokens", "Tokens in a device pool; on decode, in each rank's.")
    _define_count(values, "chunked_prefill_size", "Tokens a prefill step.")
    _define_count(values, "max_running_requests", "Requests a decode step.")
    flags.DEFINE_float(
        "hicache_ratio",
        None,
        "The host tier's size over the device pool's. By default 2, if it fits.",
        lower_bound=0,
        flag_values=values,
    )
    flags.DEFINE_string(
        "hicache_storage_dir",
        None,
        "A folder or gs:// URL for pages that outlive the worker. Workers may share it.",
        values,
    )
    flags.DEFINE_float(
        "hicache_storage_size",
        None,
        f"The most GB in --hicache_storage_dir. By default {STORAGE_GB}.",
        lower_bound=0,
        flag_values=values,
    )
    flags.DEFINE_bool(
        "layer_split",
        True,
        "Partition prefill's cache by layer, instead of replicating it.",
        values,
    )


def _define_monitor_flags(values: flags.FlagValues) -> None:
    def define_number(name: str, text: str, least: float, most: float | None = None) -> None:
        default = getattr(MonitorRules, name)
        if isinstance(default, int):
            flags.DEFINE_integer(f"monitor_{name}", default, text, int(least), flag_values=values)
        else:
            flags.DEFINE_float(f"monitor_{name}", default, text, least, most, values)

    define_number("window", "The latest tokens, over which the monitor judges a request.", 1)
    define_number("min_accept_length", "A request with a shorter accept length is audited.", 1)
    define_number("max_accept_rate", "A repetitive request with a higher rate is audited.", 0, 1)
    define_number("min_repetition", "The share of the window that makes it repetitive.", 0, 1)
    define_number("tolerance", "The largest relative error of a healthy page.", 1e-3)
    flags.DEFINE_float(
        "monitor_fp8_tolerance",
        EngineConfig.monitor_fp8_tolerance,
        "What replaces --monitor_tolerance where activations are quantized to FP8.",
        lower_bound=1e-3,
        flag_values=values,
    )
    define_number("audits_per_minute", "The most audits. Further trips are only counted.", 0)


def _define_mesh_flags(values: flags.FlagValues) -> None:
    _define_count(values, "cp_size", "Prefill's mesh is cp x tp. By default, all its accelerators.")
    _define_count(values, "dp_size", "Decode's mesh is dp x tp. By default, all its accelerators.")
    _define_count(
        values, "tp_size", "Devices that share a request's heads. By default, as the planner picks."
    )
    flags.DEFINE_bool(
        "colocate", False, "Run both roles on one mesh, with one copy of the weights.", values
    )
    flags.DEFINE_integer(
        "nnodes",
        None,
        "The hosts that the mesh spans. Found by itself on Cloud TPU.",
        lower_bound=1,
        upper_bound=MOST_DEVICES,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "node_rank",
        None,
        "This host's number. Rank 0 leads, and serves HTTP.",
        lower_bound=0,
        flag_values=values,
    )
    flags.DEFINE_string("dist_init_addr", None, "HOST:PORT on rank 0, where hosts meet.", values)
    flags.DEFINE_string(
        "transfer_host", None, "This host's address for pages and for other hosts.", values
    )


def _define_limit_flags(values: flags.FlagValues) -> None:
    def define_seconds(name: str, default: float, text: str) -> None:
        flags.DEFINE_float(name, default, text, 1e-3, LONGEST_TIMEOUT, values)

    _define_count(values, "max_queued_requests", "Requests that may wait; more get a 503.", 1024)
    define_seconds("prefill_timeout", 300, "Seconds that a request may wait for its cache.")
    define_seconds("step_timeout", 60, "Seconds that a step may take before /health fails.")


def _define_count(
    values: flags.FlagValues, name: str, text: str, default: int | None = None
) -> None:
    flags.DEFINE_integer(name, default, text, lower_bound=1, flag_values=values)
