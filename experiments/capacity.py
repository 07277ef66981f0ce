"""What a worker holds on a slice, by the engine's own sizing."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from experiments.chips import Chip
from experiments.random_checkpoint import SPECS
from experiments.roofline import step_work
from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.kernels.choice import choose
from serving.executor.sizing import Machine, SizeOptions, Sizes, TooSmall, size
from serving.protocol.messages import Role

ROLES: tuple[Role, ...] = ("prefill", "decode")
AGENT_CONTEXT = 131072  # What a mesh should hold, unless --context_length says otherwise.
CONTEXTS = tuple(1024 << i for i in range(11))


@dataclass(frozen=True)
class Slice:
    chip: Chip
    chips: int
    kernels: str = "auto"

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices_per_chip

    @property
    def hosts(self) -> int:
        return -(-self.chips // self.chip.chips_per_host)

    def size(self, role: Role, config: Config, tp: int, options: SizeOptions) -> Sizes:
        ranks = max(min(self.devices, self.chip.devices_per_host) // tp, 1)
        host_bytes = self.chip.host_bytes * min(self.chips / self.chip.chips_per_host, 1)
        words = _needs_packed_rows(self, config, options.page_size)
        machine = Machine(int(host_bytes), int(self.chip.hbm_bytes), ranks, words)
        return size(role, config, self.devices // tp, tp, options, machine)


@functools.cache  # So that a model which the kernels do not suit is warned of once.
def _needs_packed_rows(where: Slice, config: Config, page_size: int) -> bool:
    with jax.sharding.use_abstract_mesh(where.chip.mesh()):
        return choose(where.kernels, config, page_size, "tpu").needs_packed_rows


def glm52_fp8() -> Config:
    """The sizes of GLM-5.2-FP8, which are GLM-5's with shared indexers and a longer context."""
    glm5 = Config.read(SPECS / "glm-5-fp8")
    return glm5.replace(
        index_topk_freq=4, index_skip_topk_offset=3, max_position_embeddings=1_048_576
    )


def choose_tp(
    role: Role, config: Config, where: Slice, options: SizeOptions, tp: int | None = None
) -> int:
    """The smallest tp that holds an agent's context, since tp replicates the cache; or else the one that holds most."""
    contexts = contexts_by_tp(role, config, where, options, tp)
    return max(contexts, key=lambda each: (min(contexts[each], AGENT_CONTEXT), -each))


def contexts_by_tp(
    role: Role, config: Config, where: Slice, options: SizeOptions, tp: int | None = None
) -> dict[int, int]:
    """The longest context at `tp`, or at every tp that fits, ascending. Raises `SetupError` if none does."""
    contexts = {}
    errors = []
    for each in [tp] if tp else range(1, where.devices + 1):
        if where.devices % each == 0:
            try:
                contexts[each] = where.size(role, config, each, options).context_length
            except SetupError as error:
                errors.append(error)
    if contexts:
        return contexts
    if not errors:
        raise SetupError(f"tp size {tp} does not divide the slice's {where.devices} devices")
    if too_small := [error for error in errors if isinstance(error, TooSmall)]:
        best = min(too_small, key=lambda error: error.needed)
        there = where.devices * where.chip.hbm_bytes
        raise SetupError(
            f"the slice is too small: {where.devices * best.needed / 1e9:.0f} GB needed, {there / 1e9:.0f} GB there. "
            f"At best, {best}"
        )
    raise errors[0]


def plan_role(
    role: Role, config: Config, where: Slice, options: SizeOptions, tp: int | None = None
) -> dict[str, Any]:
    tp = choose_tp(role, config, where, options, tp)
    sizes = where.size(role, config, tp, options)
    data = where.devices // tp
    page_size = options.page_size
    plan: dict[str, Any] = {
        "cp_size" if role == "prefill" else "dp_size": data,
        "tp_size": tp,
        "weight_bytes_per_device": sizes.weight_bytes,
        "cache_bytes_per_device": sizes.pool_bytes,
        "total_bytes_per_device": sizes.total_bytes,
        "context_length": sizes.context_length,
        "context_length_by_tp_size": contexts_by_tp(role, config, where, options),
        "cached_tokens": sizes.pages * page_size * (data if role == "decode" else 1),
        "host_bytes_per_host": sizes.host_bytes,
        "host_cached_tokens": sizes.host_pages * page_size,
    }
    if role == "prefill":
        for name, on in (("with", True), ("without", False)):
            plan[f"cached_tokens_{name}_layer_split"] = _capacity(
                config, where, tp, replace(options, layer_split=on)
            )
    contexts = sorted({min(context, sizes.context_length) for context in CONTEXTS})
    return plan | {
        "roofline_estimates": [
            _bound(role, config, where, tp, sizes, context) for context in contexts
        ]
    }


def _capacity(config: Config, where: Slice, tp: int, options: SizeOptions) -> int:
    """The tokens that prefill's devices hold with these options, or 0 if it would not start."""
    try:
        return (
            where.size("prefill", config, tp, replace(options, hicache_ratio=0)).pages
            * options.page_size
        )
    except TooSmall:
        return 0


def _bound(
    role: Role, config: Config, where: Slice, tp: int, sizes: Sizes, context: int
) -> dict[str, Any]:
    """A full step. On decode, that is as many unrelated requests as the pools hold."""
    data = where.devices // tp
    prefill = role == "prefill"
    tokens = (
        sizes.step
        if prefill
        else min(sizes.step, data * (sizes.pages * sizes.layout.page_size // context))
    )
    seconds = step_work(
        config, (data, tp), sizes.layout, sizes.split, context, tokens, prefill
    ).seconds(where.chip)
    limit = max(seconds, key=seconds.__getitem__)
    return {
        "context": context,
        "tokens_per_step": tokens,
        "seconds_per_step": seconds[limit],
        "tokens_per_second": tokens / seconds[limit],
        "bound_by": limit,
    }
