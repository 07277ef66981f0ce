"""Which meshes of some devices hold a model, and which is best. Servers and the planner agree."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from glm_jax.config import Config
from glm_jax.errors import SetupError
from serving.executor.sizing import AGENT_CONTEXT, Machine, SizeOptions, Sizes, TooSmall, size_roles
from serving.protocol.messages import BOTH_ROLES, Role


def contexts_by_tp(
    roles: Sequence[Role],
    config: Config,
    devices: int,
    options: SizeOptions,
    machine: Machine,
    tp: int | None = None,
) -> dict[int, int]:
    """The longest context of a mesh over all `devices`: at `tp`, or at every tp that fits.

    `machine` is as at a tp of 1. Raises `SetupError` if no mesh fits.
    """
    if tp and devices % tp:
        raise SetupError(f"tp size {tp} does not divide the slice's {devices} devices")
    divisors = [divisor for divisor in range(1, devices + 1) if devices % divisor == 0]
    candidates = [tp] if tp else divisors

    contexts = {}
    errors = []
    for candidate in candidates:
        ranks = devices // candidate
        try:
            sizes = size_roles(roles, config, ranks, candidate, options, machine.with_tp(candidate))
        except SetupError as error:
            errors.append(error)
        else:
            contexts[candidate] = sizes[roles[0]].context_length
    if contexts:
        return contexts

    too_small = [error for error in errors if isinstance(error, TooSmall)]
    if not too_small:
        raise errors[0]
    closest = min(too_small, key=lambda error: error.needed)
    needed_gb = devices * closest.needed / 1e9
    available_gb = devices * machine.memory_per_device(tp=1) / 1e9
    raise TooSmall(
        f"the slice is too small: {needed_gb:.0f} GB needed, {available_gb:.0f} GB there. "
        f"At best, {closest}",
        closest.needed,
        closest.tp,
    )


def best_tp(context_by_tp: Mapping[int, int]) -> int:
    """The smallest tp that holds an agent's context, or else the one that holds the longest.

    Smaller is better because the devices of a tp group all store the same cache.
    """
    wanted = min(max(context_by_tp.values()), AGENT_CONTEXT)
    return min(tp for tp, context in context_by_tp.items() if context >= wanted)


def size_or_advise(
    roles: Sequence[Role],
    config: Config,
    data: int,
    tp: int,
    options: SizeOptions,
    machine: Machine,
) -> dict[Role, Sizes]:
    """As `size_roles`, but a role that does not fit says if --colocate would."""
    try:
        return size_roles(roles, config, data, tp, options, machine)
    except TooSmall as error:
        if len(roles) > 1 or machine.colocated_alternative is None:
            raise
        devices, device_bytes = machine.colocated_alternative
        shared = replace(machine, device_bytes=device_bytes, local_ranks=machine.local_ranks * tp)
        try:
            contexts = contexts_by_tp(BOTH_ROLES, config, devices, options, shared)
        except SetupError:
            raise error from None
        shared_tp = best_tp(contexts)
        advice = (
            f"Both roles would fit on {devices} device(s) with `python -m serving --colocate` and "
            f"--tp_size {shared_tp}, at a context of {contexts[shared_tp]} tokens"
        )
        raise TooSmall(f"{error}. {advice}", error.needed, tp) from None
