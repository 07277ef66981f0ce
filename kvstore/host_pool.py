"""The host tier's bytes, and the copies between them and the device. `host_tier` decides which pages they are."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import NamedSharding

from kvstore.host_tier import PageCopy
from kvstore.layout import Part
from kvstore.paged import NOWHERE
from kvstore.pool import DevicePool, shards_by_rank
from sharding.mesh import BY_RANK, local_ranks

LOAD_PAGES = 32  # In each write of a load.
type Blocks = list[tuple[np.ndarray, jax.Array]]


class HostPool:
    """A NumPy array for each part and each distinct shard of the pool that this process has."""

    def __init__(self, pool: DevicePool, pages: int) -> None:
        self.pool = pool
        layout = pool.layout
        split = pool.split
        self._shards = {
            device: rank % split.ways for device, rank in local_ranks(pool.mesh).items()
        }
        self._arrays = {
            (shard, part.name): np.empty(
                (split.local_layers(part.layers), *layout.block(part, pages)),
                layout.stored_dtype(part),
            )
            for shard in set(self._shards.values())
            for part in layout.parts
        }
        # Two threads, because write-backs are slow and a load must not queue behind one.
        self.loader = ThreadPoolExecutor(1, "load")
        self._writer = ThreadPoolExecutor(1, "write-back")

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def write_back(self, copy: PageCopy) -> Future[None]:
        """Call it on the pool's thread, which only starts the copy."""
        return self._writer.submit(self.store, self.pool.read(copy.device), copy.host)

    def store(self, parts: dict[str, list[jax.Array]], host: tuple[int, ...]) -> None:
        for name, local_layers in parts.items():
            for local_layer, array in enumerate(local_layers):
                for shard, data in shards_by_rank(array, self._shards).items():
                    self._arrays[shard, name][local_layer, list(host)] = np.asarray(data)

    def fetch(self, part: Part, local_layer: int, copy: PageCopy) -> Blocks:
        """One shelf of the pages, put on the devices but not yet in the pool."""
        blocks = []
        sharding = NamedSharding(self.pool.mesh, BY_RANK)
        shape = self.pool.layout.block(part, self.pool.ranks * LOAD_PAGES)
        with jax.profiler.TraceAnnotation("load", part=part.name, local_layer=local_layer):
            for start in range(0, len(copy.host), LOAD_PAGES):
                host, device = (
                    np.array(side[start : start + LOAD_PAGES], np.int32)
                    for side in (copy.host, copy.device)
                )
                padding = (0, LOAD_PAGES - len(host))
                # `take` copies. On a CPU `device_put` does not, and a view would change when its page is reused.
                taken = {
                    shard: self._arrays[shard, part.name][local_layer].take(
                        np.pad(host, padding, "edge"), 0
                    )
                    for shard in set(self._shards.values())
                }
                shards = [
                    jax.device_put(taken[shard], device) for device, shard in self._shards.items()
                ]
                contents = jax.make_array_from_single_device_arrays(shape, sharding, shards)
                blocks.append((np.pad(device, padding, constant_values=NOWHERE), contents))
            return jax.block_until_ready(blocks)


class LayerwiseLoad:
    """Brings pages back from the host a shelf at a time, while the layers before it are computed."""

    look_ahead = 4  # Shelves being fetched at once. Each has device memory until it is written.

    def __init__(self, host_pool: HostPool, copy: PageCopy, order: list[tuple[Part, int]]) -> None:
        """`order` has every layer of every part, in the order in which they will be read."""
        self.host_pool = host_pool
        self.copy = copy
        self._order = order
        local_layers = dict.fromkeys(
            (part, host_pool.pool.split.local_layer(layer)) for part, layer in order
        )
        self._unstarted = deque(local_layers if copy.host else ())
        self.fetching: dict[tuple[Part, int], Future[Blocks]] = {}
        self.start_more()

    def await_layer(self, part: Part, layer: int) -> None:
        """Returns once the layer's write is dispatched. Any program dispatched after that reads it whole."""
        self._write(part, layer)

    def finish(self) -> None:
        """Awaits what no layer read, such as the MTP layer's rows: a page is one unit."""
        for part, layer in self._order:
            self._write(part, layer)

    def start_more(self) -> None:
        while self._unstarted and len(self.fetching) < self.look_ahead:
            part, local_layer = self._unstarted.popleft()
            self.fetching[part, local_layer] = self.host_pool.loader.submit(
                self.host_pool.fetch, part, local_layer, self.copy
            )

    def _write(self, part: Part, layer: int) -> None:
        local_layer = self.host_pool.pool.split.local_layer(layer)
        if fetch := self.fetching.pop((part, local_layer), None):
            self.start_more()
            for pages, contents in fetch.result():
                self.host_pool.pool.load(part, local_layer, pages, contents)
