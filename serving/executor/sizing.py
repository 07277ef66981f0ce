"""How large each role's pool and steps are, given the options, the model and the machine.

Nothing is allocated here. A device's memory is divided like this:

    weights | room to work | parcels in transit | prefill's pool and scratch | decode's pool

A worker has only its own role's pool. A colocated mesh has both, and the rest once.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.forward import QUERY_TILE
from kvstore import parcels
from kvstore.layout import PageLayout
from kvstore.storage.objects import is_location
from kvstore.storage.pages import pages_within
from serving.executor.footprint import (
    broadcast_bytes,
    dense_attention_bytes,
    socket_bytes,
    step_bytes,
    storage_bytes,
    weight_bytes,
)
from serving.protocol.messages import Role
from sharding.arithmetic import ceil_div
from sharding.layer_split import LayerSplit

# Defaults.
CPU_POOL_TOKENS = 32768
DRAFTS = 3
PREFILL_TOKENS_PER_RANK = 512
REQUESTS_PER_RANK = 16
STORAGE_GB = 100
# The context that a coding agent needs. Where there is a choice, sizes aim to hold it.
AGENT_CONTEXT = 131072

# The most tokens (prefill) or requests (decode) in one rank's step.
LARGEST_STEP = {"prefill": 32768, "decode": 4096}
# In tokens. Every request takes at least a page, and only whole pages are shared.
LARGEST_PAGE = 4096

SMALLEST_BROADCAST = 16  # Pages. Fewer would save little beside a collective's fixed cost.

# The least share of a device's memory that is left for a step's activations and the compiler.
WORKING_SHARE = 0.1
# The share of a device's memory for parcels that prefill offers or decode stages.
PARCEL_SHARE = 0.01
# Prefill's share of the memory that a colocated mesh has for pools. It is the smaller one because
# LayerSplit spreads a token over all ranks, while decode stores the whole token on one.
COLOCATED_PREFILL_SHARE = 0.25
# A colocated commit gathers a whole parcel on every device, and copies it as it rearranges it.
COMMIT_COPIES = 3
# The most of the host's memory that the host tier takes by default, and with --hicache_ratio.
HOST_TIER_SHARE = 0.7
HOST_TIER_LIMIT = 0.9


class TooSmall(SetupError):
    """A device has less memory than the `needed` bytes, on a mesh with this `tp`."""

    def __init__(self, message: str, needed: int, tp: int) -> None:
        super().__init__(message)
        self.needed = needed
        self.tp = tp


@dataclass(frozen=True)
class SizeOptions:
    """The flags of the same names. A flag left at None gets a value that suits the machine."""

    page_size: int = 64
    context_length: int | None = None
    max_total_tokens: int | None = None
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    hicache_ratio: float | None = None
    hicache_storage_dir: str | None = None
    hicache_storage_size: float | None = None
    layer_split: bool = True
    kv_cache_dtype: str = "auto"
    speculative_num_steps: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.page_size <= LARGEST_PAGE:
            raise SetupError(
                f"--page_size is {self.page_size}; it must be from 1 to {LARGEST_PAGE}"
            )
        location = self.hicache_storage_dir
        if location is None and self.hicache_storage_size is not None:
            raise SetupError("--hicache_storage_size needs --hicache_storage_dir")
        if location is not None and not is_location(location):
            raise SetupError(
                f"--hicache_storage_dir is {location!r}; it must be a folder or gs://BUCKET/PATH"
            )

    @property
    def storage_bytes(self) -> int:
        gigabytes = self.hicache_storage_size
        return int(1e9 * (STORAGE_GB if gigabytes is None else gigabytes))


@dataclass(frozen=True)
class Machine:
    """The memory that a mesh may use."""

    host_bytes: int
    # None on a CPU, whose devices share the host's memory.
    device_bytes: int | None = None
    # How many ranks of the mesh's first axis are on one host.
    local_ranks: int = 1
    # Whether the chosen kernels read the cache as `PackedRows`.
    needs_packed_rows: bool = False
    streams_rows: bool = False  # As in `Kernels`.
    # The devices, and the bytes on each, that the same command would have with --colocate.
    # A role that does not fit says so if both roles would fit there.
    colocated_alternative: tuple[int, int] | None = None

    @property
    def is_cpu(self) -> bool:
        return self.device_bytes is None

    def with_tp(self, tp: int) -> "Machine":
        """The same devices on a mesh with `tp` of them in a rank. This one must have one."""
        return replace(self, local_ranks=max(self.local_ranks // tp, 1))

    def memory_per_device(self, tp: int) -> int:
        return self.device_bytes or self.host_bytes // (self.local_ranks * tp)


@dataclass(frozen=True)
class Sizes:
    """One role's sizes. Bytes are for one device, except `host_bytes`."""

    layout: PageLayout
    split: LayerSplit
    pages: int
    context_length: int
    step: int  # Prefill's tokens or decode's requests, over all ranks.
    buckets: tuple[int, ...]  # Prefill's tiles or decode's requests on one rank, ascending.
    drafts: int
    transit_pages: int
    weight_bytes: int
    working_bytes: int
    total_bytes: int  # All that the device holds, the other role's pool too if it is colocated.
    scratch_pages: int = 0
    # The pages that a prefill layer's broadcast may carry, ascending. Empty if it is a loop.
    broadcast_buckets: tuple[int, ...] = ()
    host_pages: int = 0
    host_bytes: int = 0  # The host tier, on one host.

    @property
    def context_pages(self) -> int:
        return ceil_div(self.context_length, self.layout.page_size)

    @property
    def pool_bytes(self) -> int:
        return self.pages * self.layout.page_bytes(self.split)

    def bucket(self, needed: int) -> int:
        return next(bucket for bucket in self.buckets if bucket >= needed)


@dataclass(frozen=True)
class _PoolCost:
    """How much of a device's memory one role's pool takes, for any number of pages."""

    page_bytes: int
    # Prefill's scratch holds two layers of the pages that one step reads. Decode has none.
    scratch_page_bytes: int
    context_pages: int
    # A default pool stops at this many of the longest contexts.
    useful_contexts: int

    def scratch_pages(self, pages: int) -> int:
        """A step may read a quarter of the pool, or the longest request if that is more."""
        if not self.scratch_page_bytes:
            return 0
        return min(pages, max(self.context_pages, pages // 4))

    def bytes_for(self, pages: int) -> int:
        return pages * self.page_bytes + self.scratch_pages(pages) * self.scratch_page_bytes

    def default_pages(self, free_bytes: int, at_least: int) -> int:
        """As many pages as fit in `free_bytes` and are of use. This inverts `bytes_for`."""
        context_scratch = self.context_pages * self.scratch_page_bytes
        with_context_scratch = (free_bytes - context_scratch) // self.page_bytes
        quarter_scratch = ceil_div(self.scratch_page_bytes, 4)
        with_quarter_scratch = free_bytes // (self.page_bytes + quarter_scratch)
        with_full_scratch = free_bytes // (self.page_bytes + self.scratch_page_bytes)
        fitting = max(min(with_context_scratch, with_quarter_scratch), with_full_scratch)
        useful = self.useful_contexts * self.context_pages
        return max(min(fitting, useful), at_least)


def size(
    role: Role, config: Config, data: int, tp: int, options: SizeOptions, machine: Machine
) -> Sizes:
    """The sizes of a role that has a `data` x `tp` mesh to itself."""
    return size_roles([role], config, data, tp, options, machine)[role]


def size_roles(
    roles: Sequence[Role],
    config: Config,
    data: int,
    tp: int,
    options: SizeOptions,
    machine: Machine,
) -> dict[Role, Sizes]:
    """The sizes of one role, or of both, on one `data` x `tp` mesh with one copy of the weights.

    Raises `SetupError`, with the numbers, if they cannot fit.
    """
    config.check_mesh(data, tp)
    page_size = options.page_size
    fp8_cache = options.kv_cache_dtype == "fp8"
    layout = config.page_layout(page_size, fp8_cache, machine.needs_packed_rows)
    longest = _longest_context(config, options)
    context_pages = ceil_div(longest, page_size)
    drafts = _num_drafts(config, options)
    splits = {role: _layer_split(role, data, options) for role in roles}
    steps = {role: _step_size(role, data, options, machine) for role in roles}

    # What a device holds whatever the size of the pools.
    memory = machine.memory_per_device(tp)
    weights = weight_bytes(config, data, tp)
    # Decode's steps run between prefill's layers, so both roles' activations are alive at once.
    activations = sum(
        step_bytes(role, config, data, tp, steps[role], context_pages, drafts) for role in roles
    )
    if not (config.is_sparse or machine.streams_rows):
        for role in roles:
            activations += dense_attention_bytes(role, config, data, tp, steps[role], drafts)
    transit_pages, parcel_bytes = _parcel_budget(layout, splits, memory)
    if len(roles) == 1:
        activations += socket_bytes(roles[0], layout, transit_pages)
    if "prefill" in roles and options.hicache_storage_dir:
        activations += storage_bytes(layout, splits["prefill"])
    working = max(int(WORKING_SHARE * memory), activations)

    # The pools get the rest.
    costs = {
        role: _pool_cost(role, layout, splits[role], context_pages, data, options) for role in roles
    }

    def pages_beside(working: int) -> dict[Role, int]:
        return _pool_pages(costs, memory - weights - working - parcel_bytes, options, machine)

    def working_needed(working: int) -> int:
        """With the broadcast's buffers, which follow the scratch and so the room for the pools."""
        pages = pages_beside(working)
        cost = _for_context(costs, min(context_pages, *pages.values()))["prefill"]
        return activations + broadcast_bytes(layout, cost.scratch_pages(pages["prefill"]))

    if _has_broadcast_buckets(splits.get("prefill"), machine):
        working = _least_sufficient(working, working_needed)
    pages = pages_beside(working)
    context_length = min(longest, min(pages.values()) * page_size)
    costs = _for_context(costs, ceil_div(context_length, page_size))
    fixed = weights + working + parcel_bytes
    needed = fixed + sum(costs[role].bytes_for(pages[role]) for role in roles)

    if needed > memory:
        subject = roles[0] if len(roles) == 1 else "a colocated server"
        step_text = " and ".join(_describe_step(role, steps[role]) for role in roles)
        message = (
            f"{subject} on a {data} x {tp} mesh needs {needed / 1e9:.1f} GB a device "
            f"({weights / 1e9:.1f} GB of weights, {working / 1e9:.1f} GB to work on {step_text} "
            f"a step, and a cache of {min(pages.values()) * page_size} tokens), "
            f"and a device has {memory / 1e9:.1f} GB"
        )
        raise TooSmall(message, needed, tp)

    sizes = {}
    for role in roles:
        _check_step(role, steps[role], data)
        scratch_pages = costs[role].scratch_pages(pages[role])
        sizes[role] = Sizes(
            layout=layout,
            split=splits[role],
            pages=pages[role],
            context_length=context_length,
            step=steps[role],
            buckets=_buckets(role, steps[role], data, machine),
            drafts=drafts,
            transit_pages=transit_pages,
            weight_bytes=weights,
            working_bytes=working,
            total_bytes=needed,
            scratch_pages=scratch_pages,
            broadcast_buckets=_broadcast_buckets(splits[role], scratch_pages, machine),
        )
    if "prefill" in sizes:
        sizes["prefill"] = _with_host_tier(sizes["prefill"], tp, options, machine)
    return sizes


def _least_sufficient(at_least: int, needed_with: Callable[[int], int]) -> int:
    """The fewest bytes that cover `needed_with(bytes)`, which falls as they rise."""
    candidates = range(at_least, max(at_least, needed_with(at_least)))
    return at_least + bisect.bisect(candidates, False, key=lambda size: size >= needed_with(size))


def _longest_context(config: Config, options: SizeOptions) -> int:
    limit = config.max_position_embeddings
    longest = options.context_length or limit
    if longest > limit:
        raise SetupError(f"--context_length {longest} is more than the model's {limit}")
    return longest


def _num_drafts(config: Config, options: SizeOptions) -> int:
    drafts = options.speculative_num_steps
    if drafts is None:
        return DRAFTS if config.mtp_layers else 0
    if drafts and not config.mtp_layers:
        raise SetupError(
            f"--speculative_num_steps {drafts} needs an MTP layer, and the checkpoint has none"
        )
    return drafts


def _layer_split(role: Role, data: int, options: SizeOptions) -> LayerSplit:
    if role == "prefill" and options.layer_split:
        return LayerSplit(data)
    return LayerSplit()


def _step_size(role: Role, data: int, options: SizeOptions, machine: Machine) -> int:
    # A CPU's virtual devices share its cores, so more of them do not earn a larger step.
    ranks = 1 if machine.is_cpu else data
    if role == "prefill":
        return options.chunked_prefill_size or PREFILL_TOKENS_PER_RANK * ranks
    return options.max_running_requests or REQUESTS_PER_RANK * ranks


def _describe_step(role: Role, step: int) -> str:
    return f"{step} tokens" if role == "prefill" else f"{step} requests"


def _check_step(role: Role, step: int, data: int) -> None:
    if step > LARGEST_STEP[role] * data:
        flag = "--chunked_prefill_size" if role == "prefill" else "--max_running_requests"
        raise SetupError(
            f"{flag} is {step}; the limit is {LARGEST_STEP[role]} for each of {data} rank(s)"
        )


def _buckets(role: Role, step: int, data: int, machine: Machine) -> tuple[int, ...]:
    """The sizes of one rank's step that are compiled.

    Attention and experts skip padding, so a few sizes are enough. A CPU gets fewer, because it
    compiles slowly.
    """
    if role == "prefill":
        largest = ceil_div(step, QUERY_TILE * data)
        cpu_divisors = [1, 8]
    else:
        largest = ceil_div(step, data)
        cpu_divisors = [1, 16]
    divisors = cpu_divisors if machine.is_cpu else [1, 2, 4, 16]
    return tuple(sorted({ceil_div(largest, divisor) for divisor in divisors}))


def _has_broadcast_buckets(split: LayerSplit | None, machine: Machine) -> bool:
    """A CPU has none: it would overlap nothing, and it compiles slowly."""
    return split is not None and split.ways > 1 and not machine.is_cpu


def _broadcast_buckets(split: LayerSplit, scratch_pages: int, machine: Machine) -> tuple[int, ...]:
    """Each is at most twice the one before, so no more than half of a broadcast is padding."""
    if not _has_broadcast_buckets(split, machine):
        return ()
    buckets = []
    pages = SMALLEST_BROADCAST
    while pages < scratch_pages:
        buckets.append(pages)
        pages *= 2
    return (*buckets, scratch_pages)


def _parcel_budget(
    layout: PageLayout, splits: Mapping[Role, LayerSplit], memory: int
) -> tuple[int, int]:
    """How many pages may be in transit, and the bytes of a device that are set aside for them.

    On a colocated mesh decode stages the very arrays that prefill exported. So one budget, in
    prefill's layout, covers both roles.
    """
    largest_parcel = max(parcels.SIZES)
    split = splits["prefill"] if "prefill" in splits else splits["decode"]
    page_bytes = layout.page_bytes(split)
    pages = max(4 * largest_parcel, int(PARCEL_SHARE * memory) // page_bytes)
    reserved_bytes = pages * page_bytes
    if len(splits) > 1:
        reserved_bytes += COMMIT_COPIES * largest_parcel * layout.page_bytes()
    return pages, reserved_bytes


def _pool_cost(
    role: Role,
    layout: PageLayout,
    split: LayerSplit,
    context_pages: int,
    data: int,
    options: SizeOptions,
) -> _PoolCost:
    # So that a small model leaves memory free, a default pool holds at most two contexts for each
    # request that decode can run: its own, and one that is arriving or waits for its next turn.
    # Prefill's pool serves all of decode's ranks, which are taken to be as many as its own.
    requests = max(options.max_running_requests or 0, REQUESTS_PER_RANK * data)
    if role == "prefill":
        scratch_page_bytes = 2 * sum(layout.layer_bytes(part) for part in layout.parts)
    else:
        scratch_page_bytes = 0
        requests = ceil_div(requests, data)
    return _PoolCost(layout.page_bytes(split), scratch_page_bytes, context_pages, 2 * requests)


def _for_context(costs: Mapping[Role, _PoolCost], context_pages: int) -> dict[Role, _PoolCost]:
    """The costs once the longest context is settled: a shorter one needs less scratch."""
    return {role: replace(cost, context_pages=context_pages) for role, cost in costs.items()}


def _pool_pages(
    costs: Mapping[Role, _PoolCost], free_bytes: int, options: SizeOptions, machine: Machine
) -> dict[Role, int]:
    """The pages of each role's pool. The caller checks that they fit in `free_bytes`."""
    if options.max_total_tokens:
        return dict.fromkeys(costs, _requested_pages(options.max_total_tokens, options))
    if machine.is_cpu:
        tokens = max(CPU_POOL_TOKENS, options.context_length or 0)
        return dict.fromkeys(costs, ceil_div(tokens, options.page_size))
    if len(costs) > 1:
        return _colocated_pages(costs["prefill"], costs["decode"], free_bytes, options)
    ((role, cost),) = costs.items()
    at_least = cost.context_pages if options.context_length else 1
    return {role: cost.default_pages(free_bytes, at_least)}


def _requested_pages(max_total_tokens: int, options: SizeOptions) -> int:
    page_size = options.page_size
    pages = max_total_tokens // page_size
    if not pages:
        raise SetupError(
            f"--max_total_tokens {max_total_tokens} is less than one page of {page_size} tokens"
        )
    if options.context_length and options.context_length > pages * page_size:
        raise SetupError(
            f"--context_length {options.context_length} is more than the "
            f"{pages * page_size} tokens that the pool holds"
        )
    return pages


def _colocated_pages(
    prefill: _PoolCost, decode: _PoolCost, free_bytes: int, options: SizeOptions
) -> dict[Role, int]:
    """Divides `free_bytes` between the two pools.

    Each pool first gets one context: --context_length, or else as much of an agent's as fits.
    Beyond that, decode takes all but prefill's share, and prefill takes what decode leaves.
    """
    if options.context_length:
        at_least = decode.context_pages
    else:
        fitting = free_bytes // (prefill.bytes_for(1) + decode.bytes_for(1))
        agent_pages = ceil_div(AGENT_CONTEXT, options.page_size)
        at_least = max(min(fitting, agent_pages, decode.context_pages), 1)

    share = int(COLOCATED_PREFILL_SHARE * free_bytes)
    prefill_bytes = prefill.bytes_for(prefill.default_pages(share, at_least))
    decode_pages = decode.default_pages(free_bytes - prefill_bytes, at_least)

    # No request is longer than decode's pool, so prefill needs no scratch for one that is.
    prefill = replace(prefill, context_pages=min(prefill.context_pages, decode_pages))
    prefill_pages = prefill.default_pages(free_bytes - decode.bytes_for(decode_pages), at_least)
    return {"prefill": prefill_pages, "decode": decode_pages}


def _with_host_tier(sizes: Sizes, tp: int, options: SizeOptions, machine: Machine) -> Sizes:
    """Prefill's sizes with the host tier added. A host stores the layers of its own ranks."""
    host_shares = min(machine.local_ranks, sizes.split.ways)
    page_bytes = sizes.layout.page_bytes(sizes.split) * host_shares
    spare_bytes = machine.host_bytes
    if machine.is_cpu:
        spare_bytes -= sizes.total_bytes * machine.local_ranks * tp

    ratio = options.hicache_ratio
    limit_bytes = HOST_TIER_LIMIT * spare_bytes
    if ratio is None:
        pages = min(2 * sizes.pages, int(HOST_TIER_SHARE * spare_bytes) // page_bytes)
    else:
        wanted_bytes = ratio * sizes.pages * page_bytes
        if math.isnan(wanted_bytes) or wanted_bytes > limit_bytes:
            raise SetupError(
                f"--hicache_ratio {ratio:g} needs {wanted_bytes / 1e9:.1f} GB of host memory, "
                f"and the host can spare {limit_bytes / 1e9:.1f} GB"
            )
        pages = int(ratio * sizes.pages)
    if options.hicache_storage_dir:
        _check_storage_size(sizes.layout, options)
        # Stored pages reach the device through the host tier.
        pages = max(pages, min(sizes.context_pages, int(limit_bytes) // page_bytes))
    return replace(sizes, host_pages=pages, host_bytes=pages * page_bytes)


def _check_storage_size(layout: PageLayout, options: SizeOptions) -> None:
    if not pages_within(options.storage_bytes, layout.page_bytes()):
        raise SetupError(
            f"--hicache_storage_size {options.storage_bytes / 1e9:g} is too small: it is in GB, "
            f"and must hold more than two pages of {layout.page_bytes() / 1e9:g} GB"
        )
