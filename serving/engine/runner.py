"""The part that owns the mesh: one copy of the weights, and each role's pool and programs."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
from jax.sharding import Mesh

from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.files import read_stop_tokens, read_tokenizer, tokenizer_digest
from glm_jax.checkpoint.load import Loader
from glm_jax.errors import SetupError
from glm_jax.hosts import failing_together
from glm_jax.kernels.choice import choose, verify
from kvstore import parcels
from kvstore.pool import DevicePool
from kvstore.transfer import Transfer
from serving.engine.config import EngineConfig
from serving.engine.hosts import exchange
from serving.engine.machine import describe_machine
from serving.executor.collective_transport import CollectiveTransport
from serving.executor.decode import DecodeExecutor
from serving.executor.last_page import check_last_page
from serving.executor.mesh_choice import size_or_advise
from serving.executor.prefill import PrefillExecutor
from serving.executor.sizing import Sizes
from serving.executor.socket_transport import SocketExporter, SocketImporter
from serving.executor.storage import StorageExecutor
from serving.executor.transport import Exporter, Importer
from serving.grammar.matcher import Matchers
from serving.protocol.messages import BOTH_ROLES, PROTOCOL_VERSION, Role, WorkerInfo
from serving.scheduler.base import Limits
from serving.scheduler.commands import (
    AnyCommand,
    DecodeCommand,
    StorageCommand,
)
from sharding.mesh import local_ranks


class ModelRunner:
    """Making one loads the weights and compiles every program. All hosts must make it together."""

    def __init__(self, config: EngineConfig, mesh: Mesh, roles: Sequence[Role]) -> None:
        self.config = config
        self.mesh = mesh
        self.roles = tuple(roles)
        loader = Loader(config.model_path, config.dtype, mesh)
        model_config = loader.config
        platform = mesh.devices.flat[0].platform
        kernels = choose(
            config.kernels, model_config, config.options.page_size, platform, config.fp8_activations
        )
        machine = describe_machine(config, mesh, roles, kernels)

        # Whatever can refuse to serve does so before any weight is downloaded.
        ranks, tp_size = mesh.devices.shape
        self.sizes = size_or_advise(roles, model_config, ranks, tp_size, config.options, machine)
        planned = self.sizes[roles[0]]
        verify(kernels, model_config, planned.layout, mesh, planned.drafts)
        with failing_together(mesh):
            tokenizer = read_tokenizer(loader.folder)
            self.eos_tokens = read_stop_tokens(loader.folder)
        self.tokenizer = tokenizer
        self._tokenizer_digest = tokenizer_digest(tokenizer)

        self.model = loader.load().using(kernels)
        self._vocab_size = min(tokenizer.get_vocab_size(), self.model.config.vocab_size)
        self._fingerprint = self._compute_fingerprint()
        self.limits = {role: self._limits(self.sizes[role]) for role in roles}

        self.prefill_executor: PrefillExecutor | None = None
        self.decode_executor: DecodeExecutor | None = None
        self.storage: StorageExecutor | None = None
        with _refusing_overflow(self.sizes[roles[0]]):
            self.pools = {
                role: DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
                for role, sizes in self.sizes.items()
            }
            self._make_executors()
            self._warm_up()
            if "prefill" in roles and config.options.hicache_storage_dir:
                self.open_storage(config.options.hicache_storage_dir, config.options.storage_bytes)

    def open_storage(self, location: str, capacity: int) -> None:
        """Gives prefill a storage tier of `capacity` bytes."""
        assert self.prefill_executor
        host_pool = self.prefill_executor.host_pool
        is_leader = self.config.node_rank == 0
        self.storage = StorageExecutor(location, capacity, self._fingerprint, host_pool, is_leader)
        self.storage.warm_up()

    def run(self, command: AnyCommand) -> object:
        """Starts a command, and gives its result or a `Future` of it. Call it on one thread."""
        if isinstance(command, DecodeCommand):
            assert self.decode_executor
            return self.decode_executor.run(command)
        if isinstance(command, StorageCommand):
            assert self.storage
            return self.storage.run(command)
        assert self.prefill_executor
        return self.prefill_executor.run(command)

    def info(self, role: Role) -> WorkerInfo:
        sizes = self.sizes[role]
        page_size = sizes.layout.page_size
        ranks, tp_size = self.mesh.devices.shape
        return WorkerInfo(
            disaggregation_mode=role,
            model_path=self.config.model_path,
            protocol_version=PROTOCOL_VERSION,
            fingerprint=self.limits[role].fingerprint,
            tokenizer=self._tokenizer_digest,
            dtype=sizes.layout.dtype,
            kv_cache_dtype=self.config.options.kv_cache_dtype,
            kernels=self.model.kernels.name,
            speculative_num_steps=sizes.drafts,
            page_size=page_size,
            context_length=sizes.context_length,
            max_total_tokens=sizes.pages * page_size,
            host_cache_tokens=sizes.host_pages * page_size,
            ranks=ranks,
            tp_size=tp_size,
        )

    def free_memory(self) -> None:
        """Deletes the weights and the pools now. JAX's caches would keep them for longer."""
        arrays: list[object] = [self.model, [pool.arrays for pool in self.pools.values()]]
        if self.prefill_executor:
            arrays += [self.prefill_executor.scratch, self.prefill_executor.steering.tables]
        if self.decode_executor:
            arrays.append(self.decode_executor.steering.tables)
        for array in jax.tree.leaves(arrays):
            array.delete()
        self.prefill_executor = None
        self.decode_executor = None
        self.storage = None

    def _compute_fingerprint(self) -> str:
        """It covers everything that two workers must agree on to exchange pages."""
        sizes = self.sizes[self.roles[0]]
        weights = digest(self.model)
        # An audit would take the other worker's rounding for corruption.
        rounding = self.model.kernels.fp8_activations
        identity = (
            PROTOCOL_VERSION,
            weights,
            rounding,
            sizes.layout,
            sizes.drafts,
            self._vocab_size,
        )
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    def _limits(self, sizes: Sizes) -> Limits:
        if self.roles == BOTH_ROLES:
            parcel_sizes: tuple[int, ...] = parcels.SIZES  # Every device holds one as it commits.
        else:
            parcel_sizes = parcels.sizes_within(sizes.transit_pages)
        return Limits(
            fingerprint=self._fingerprint,
            page_size=sizes.layout.page_size,
            pages=sizes.pages,
            context_length=sizes.context_length,
            vocab_size=self._vocab_size,
            queue=self.config.max_queued_requests,
            transit_pages=sizes.transit_pages,
            parcel_sizes=parcel_sizes,
            timing=self.config.timing,
            eos_tokens=self.eos_tokens,
        )

    def _make_executors(self) -> None:
        """The roles differ from one arrangement to the other only in their transport."""
        pools = self.pools
        exporter: Exporter | None = None
        importer: Importer | None = None
        if self.roles == BOTH_ROLES:
            transport = CollectiveTransport(pools["prefill"])
            exporter = transport
            importer = transport
        else:
            transfer = Transfer(self.config.transfer_host, next(iter(local_ranks(self.mesh))))
            sizes = self.limits[self.roles[0]].parcel_sizes
            if "prefill" in pools:
                addresses = exchange(transfer.address)
                exporter = SocketExporter(pools["prefill"], transfer, addresses, sizes)
            else:
                importer = SocketImporter(pools["decode"].layout, self.mesh, transfer, sizes)

        if exporter:
            self.prefill_executor = PrefillExecutor(
                self.model, pools["prefill"], self.sizes["prefill"], self._vocab_size, exporter
            )
        if importer:
            matchers = Matchers(self.tokenizer, self.eos_tokens)
            self.decode_executor = DecodeExecutor(
                self.model,
                pools["decode"],
                self.sizes["decode"],
                self._vocab_size,
                importer,
                matchers,
            )

    def _warm_up(self) -> None:
        """Runs every program once, so that none is compiled later.

        Decode's steps are the slowest to compile, so they compile on other threads meanwhile.
        Programs run on this thread alone, because all hosts must run them in the same order.
        """
        for role, pool in self.pools.items():
            check_last_page(pool, self.model.kernels, self.model.config, role == "prefill")
        with ThreadPoolExecutor() as threads:
            compiling = self.decode_executor.compile_steps(threads) if self.decode_executor else []
            if self.prefill_executor:
                self.prefill_executor.warm_up()
                self.prefill_executor.exporter.warm_up()
            for step in compiling:
                step.result()
        if self.decode_executor:
            self.decode_executor.warm_up()


@contextlib.contextmanager
def _refusing_overflow(sizes: Sizes) -> Iterator[None]:
    """Turns running out of device memory into a `SetupError` that names the flags to lower.

    It goes around the warm-up, which runs the largest step at the longest context: only the
    compiler knows whether that fits.
    """
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SetupError(
            f"a step of {sizes.step} at --context_length {sizes.context_length} does not fit "
            f"beside {sizes.weight_bytes / 1e9:.1f} GB of weights and "
            f"{sizes.pool_bytes / 1e9:.1f} GB of cache; lower --max_total_tokens, "
            "--chunked_prefill_size, --max_running_requests or --context_length "
            f"({str(error).splitlines()[0]})"
        ) from error
