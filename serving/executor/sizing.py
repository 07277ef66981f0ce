"""How large a worker's pools and steps are, from its options, config and machine. Nothing is allocated."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil
from jax.sharding import AbstractMesh

from glm_jax.config import Config
from glm_jax.errors import SetupError
from glm_jax.forward import QUERY_TILE
from glm_jax.model import abstract_model
from kvstore import parcels
from kvstore.layout import PageLayout
from serving.protocol.messages import Role
from sharding.layer_split import LayerSplit
from sharding.mesh import DATA, TP

CPU_POOL_TOKENS = 32768
DRAFTS = 3
REQUESTS_PER_RANK = 16  # That decode runs at once, by default.
LARGEST_STEP = {"prefill": 32768, "decode": 4096}  # Tokens or requests, on each rank.
LARGEST_PAGE = 4096  # Tokens. Every request takes at least a page, and only whole pages are shared.
WORKING_SHARE = (
    0.1  # Of a device's memory: the least that is left for a step's activations and the compiler.
)
PARCEL_SHARE = 0.01  # Of a device's memory, for offers or staging.
HOST_TIER_SHARE = 0.7
HOST_TIER_LIMIT = 0.9  # Of the host's memory: the most by default, and the most when asked.
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class TooSmall(SetupError):
    """A device has less memory than the `needed` bytes."""

    def __init__(self, message: str, needed: int) -> None:
        super().__init__(message)
        self.needed = needed


@dataclass(frozen=True)
class SizeOptions:
    """The flags of the same names. None is for what suits the machine."""

    page_size: int = 64
    context_length: int | None = None
    max_total_tokens: int | None = None
    chunked_prefill_size: int | None = None
    max_running_requests: int | None = None
    hicache_ratio: float | None = None
    layer_split: bool = True
    kv_cache_dtype: str = "auto"
    speculative_num_steps: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.page_size <= LARGEST_PAGE:
            raise SetupError(
                f"--page_size is {self.page_size}; it must be from 1 to {LARGEST_PAGE}"
            )


@dataclass(frozen=True)
class Machine:
    """What a worker may use. A CPU's devices have no memory of their own."""

    host_bytes: int
    device_bytes: int | None = None
    local_ranks: int = 1  # Of the mesh's first axis, on one host.
    needs_packed_rows: bool = False  # As its kernels say.


@dataclass(frozen=True)
class Sizes:
    layout: PageLayout
    split: LayerSplit
    pages: int
    context_length: int
    step: int  # Prefill's tokens or decode's requests, over all ranks.
    buckets: tuple[int, ...]  # Prefill's tiles or decode's requests on one rank, ascending.
    drafts: int
    parcel_pages: int
    weight_bytes: int  # On one device, as are the next two.
    working_bytes: int
    total_bytes: int  # Weights, pool, scratch, parcels and room to work.
    scratch_pages: int = 0
    host_pages: int = 0
    host_bytes: int = 0  # Of the host tier, on one host.

    @property
    def context_pages(self) -> int:
        return -(-self.context_length // self.layout.page_size)

    @property
    def pool_bytes(self) -> int:
        """On one device."""
        return self.pages * self.layout.page_bytes(self.split)

    def bucket(self, needed: int) -> int:
        return next(size for size in self.buckets if size >= needed)


def host_memory() -> int:
    """The machine's memory, or the lowest limit of this process's cgroup and those above it."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    own = [
        Path(line.split(":", 2)[2].lstrip("/"))
        for line in lines
        if line.split(":")[1] in ("", "memory")
    ]
    groups = {group for path in own for group in (path, *path.parents)}
    files = [
        f
        for g in groups
        for f in (CGROUPS / g / "memory.max", CGROUPS / "memory" / g / "memory.limit_in_bytes")
    ]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min(
        [psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())]
    )


def weight_bytes(config: Config, data: int, tp: int) -> int:
    """On one device."""
    leaves = jax.tree.leaves(abstract_model(config, AbstractMesh((data, tp), (DATA, TP))))
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves
    )


def step_bytes(
    role: Role, config: Config, data: int, tp: int, step: int, context_pages: int, drafts: int = 0
) -> int:
    """A generous count of what the largest step keeps on a device, beside weights and cache."""
    step *= 1 + drafts * (role == "decode")
    c = config
    own = -(-step // data)
    tiles = own if role == "decode" else -(-own // QUERY_TILE)
    sampled = own if role == "decode" else tiles * data + QUERY_TILE
    heads = c.num_attention_heads // tp * (2 * c.kv_lora_rank + c.qk_nope_head_dim + c.v_head_dim)
    a_token = heads + c.index_n_heads * c.index_head_dim + c.index_topk + c.intermediate_size // tp
    # Experts see the tokens of every rank. Everything is counted as float32, four times over for its intermediates.
    return 16 * (
        own * a_token + step * c.hidden_size + sampled * c.vocab_size + tiles * context_pages
    )


def size(
    role: Role, config: Config, data: int, tp: int, options: SizeOptions, machine: Machine
) -> Sizes:
    """Raises `SetupError`, with the numbers, if the worker cannot fit."""
    config.check_mesh(data, tp)
    prefill = role == "prefill"
    on_cpu = machine.device_bytes is None
    page_size = options.page_size
    layout = config.page_layout(
        page_size, options.kv_cache_dtype == "fp8", machine.needs_packed_rows
    )
    split = LayerSplit(data if prefill and options.layer_split else 1)
    longest = options.context_length or config.max_position_embeddings
    if longest > config.max_position_embeddings:
        raise SetupError(
            f"--context_length {longest} is more than the model's {config.max_position_embeddings}"
        )
    drafts = (
        DRAFTS * bool(config.mtp_layers)
        if options.speculative_num_steps is None
        else options.speculative_num_steps
    )
    if drafts and not config.mtp_layers:
        raise SetupError(
            f"--speculative_num_steps {drafts} needs an MTP layer, and the checkpoint has none"
        )

    memory = machine.device_bytes or machine.host_bytes // (machine.local_ranks * tp)
    page = layout.page_bytes(split)
    weights = weight_bytes(config, data, tp)
    context_pages = -(-longest // page_size)
    parcel_pages = max(4 * max(parcels.SIZES), int(PARCEL_SHARE * memory) // page)
    if prefill:
        step = options.chunked_prefill_size or (512 if on_cpu else 512 * data)
    else:
        step = options.max_running_requests or REQUESTS_PER_RANK * (1 if on_cpu else data)
    working = max(
        int(WORKING_SHARE * memory), step_bytes(role, config, data, tp, step, context_pages, drafts)
    )
    fixed = weights + working + parcel_pages * page
    # Prefill's scratch is two layers of the pages of one step: a quarter of the pool's, or the longest request's.
    scratch = 2 * sum(map(layout.layer_bytes, layout.parts)) * prefill

    def scratch_pages(pages: int) -> int:
        return min(pages, max(context_pages, pages // 4)) * prefill

    if options.max_total_tokens:
        pages = options.max_total_tokens // page_size
    elif on_cpu:
        pages = -(-max(CPU_POOL_TOKENS, options.context_length or 0) // page_size)
    else:
        free = memory - fixed
        pages = min((free - context_pages * scratch) // page, free // (page + -(-scratch // 4)))
        pages = max(
            pages, free // (page + scratch)
        )  # A pool smaller than the longest request has less scratch.
        pages = min(pages, _useful_contexts(role, data, options) * context_pages)
        pages = max(pages, context_pages if options.context_length else 1)
    if not pages:
        raise SetupError(
            f"--max_total_tokens {options.max_total_tokens} is less than one page of {page_size} tokens"
        )
    if options.context_length and pages < context_pages:
        raise SetupError(
            f"--context_length {longest} is more than the {pages * page_size} tokens that the pool holds"
        )
    if (needed := fixed + pages * page + scratch_pages(pages) * scratch) > memory:
        raise TooSmall(
            f"{role} on a {data} x {tp} mesh needs {needed / 1e9:.1f} GB a device ({weights / 1e9:.1f} GB of weights, "
            f"{working / 1e9:.1f} GB to work on {step} {'tokens' if prefill else 'requests'} a step, and a cache of "
            f"{pages * page_size} tokens), and a device has {memory / 1e9:.1f} GB",
            needed,
        )
    if step > LARGEST_STEP[role] * data:
        flag = "--chunked_prefill_size" if prefill else "--max_running_requests"
        raise SetupError(
            f"{flag} is {step}; the limit is {LARGEST_STEP[role]} for each of {data} rank(s)"
        )

    if prefill:
        buckets = _buckets(-(-step // (QUERY_TILE * data)), (1, 8) if on_cpu else (1, 2, 4, 16))
    else:
        buckets = _buckets(-(-step // data), (1, 16) if on_cpu else (1, 2, 4, 16))
    host_page = page * min(machine.local_ranks, split.ways)
    spare = machine.host_bytes - (needed * machine.local_ranks * tp if on_cpu else 0)
    host_pages = _host_pages(pages, host_page, options.hicache_ratio, spare) if prefill else 0
    return Sizes(
        layout=layout,
        split=split,
        pages=pages,
        context_length=min(longest, pages * page_size),
        step=step,
        buckets=buckets,
        drafts=drafts,
        parcel_pages=parcel_pages,
        weight_bytes=weights,
        working_bytes=working,
        total_bytes=needed,
        scratch_pages=scratch_pages(pages),
        host_pages=host_pages,
        host_bytes=host_pages * host_page,
    )


@contextlib.contextmanager
def refusing_overflow(sizes: Sizes) -> Iterator[None]:
    """Around the warm-up, which runs the largest step at the longest context: only the compiler knows if that fits."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SetupError(
            f"a step of {sizes.step} at --context_length {sizes.context_length} does not fit beside "
            f"{sizes.weight_bytes / 1e9:.1f} GB of weights and {sizes.pool_bytes / 1e9:.1f} GB of cache; lower "
            "--max_total_tokens, --chunked_prefill_size, --max_running_requests or --context_length "
            f"({str(error).splitlines()[0]})"
        ) from error


def _useful_contexts(role: Role, data: int, options: SizeOptions) -> int:
    """How many of the longest contexts a default pool holds at most, so that a small model leaves memory free.

    That is two for each request that decode can run: its own, and one that is arriving or waits for its next turn.
    Prefill's pool serves all of decode's ranks, taken to be as many as its own.
    """
    requests = max(options.max_running_requests or 0, REQUESTS_PER_RANK * data)
    if role == "decode":
        requests = math.ceil(requests / data)
    return 2 * requests


def _host_pages(device_pages: int, page_bytes: int, ratio: float | None, memory: int) -> int:
    if ratio is None:
        return min(2 * device_pages, int(HOST_TIER_SHARE * memory) // page_bytes)
    if not ratio * device_pages * page_bytes <= HOST_TIER_LIMIT * memory:
        raise SetupError(
            f"--hicache_ratio {ratio:g} needs {ratio * device_pages * page_bytes / 1e9:.1f} GB of host memory, "
            f"and the host can spare {HOST_TIER_LIMIT * memory / 1e9:.1f} GB"
        )
    return int(ratio * device_pages)


def _buckets(largest: int, fractions: tuple[int, ...]) -> tuple[int, ...]:
    """Attention and experts skip padding, so a few sizes do. A CPU has fewer, because it compiles slowly."""
    return tuple(sorted({-(-largest // fraction) for fraction in fractions}))
