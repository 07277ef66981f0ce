"""How long a prompt's hand-off keeps the thread that starts decode's steps.

    python -m experiments.handoff

No step starts meanwhile, so every running request waits. The pools have GLM-5.2's layers, and the
pages go through the transfer server. No model runs. On a TPU the thread only starts the copies,
but a CPU's runtime finishes a commit before it returns. So the rows are short, unless --row_width
says otherwise.
"""

import json
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from absl import flags
from absl.flags import FLAGS

from experiments import report, timing
from glm_jax.config import INDEX, LATENT
from kvstore import parcels
from kvstore.layout import PageLayout, Part
from kvstore.pool import DevicePool
from kvstore.transfer import Transfer
from serving.executor.parcels import ParcelExecutor
from serving.executor.socket_transport import SocketExporter, SocketImporter
from serving.scheduler.commands import Commit, Export, ParcelCommand, Pull
from sharding.arithmetic import ceil_div
from sharding.layer_split import LayerSplit
from sharding.mesh import BY_RANK, make_mesh, put

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LATENT_LAYERS = 79
INDEX_LAYERS = 22
PAGE_SIZE = 64
POOL_PAGES = parcels.LARGE  # Every parcel uses the same slots.
OFFER_SECONDS = 60


@dataclass
class Times:
    """Of one hand-off, in seconds."""

    decode_thread: float = 0
    decode_thread_cpu: float = 0  # Without the time in which other threads had the cores.
    whole: float = 0  # From the first export to the last commit's end, a parcel at a time.


class Handoff:
    """Prefill's pool, of random bytes, and decode's, with the socket transport between them."""

    def __init__(
        self, layout: PageLayout, prefill_ranks: int, decode_ranks: int, sizes: Sequence[int]
    ) -> None:
        self._sizes = sizes
        prefill_mesh = make_mesh(prefill_ranks)
        decode_mesh = make_mesh(decode_ranks)
        self.prefill_pool = DevicePool(layout, LayerSplit(prefill_ranks), prefill_mesh, POOL_PAGES)
        self.decode_pool = DevicePool(layout, LayerSplit(), decode_mesh, POOL_PAGES)
        rng = np.random.default_rng(0)
        for name, array in self.prefill_pool.arrays.items():
            values = rng.integers(1, 256, array.shape, np.uint8).astype(array.dtype)
            self.prefill_pool.arrays[name] = put(values, prefill_mesh, BY_RANK)

        self._sending = Transfer("127.0.0.1", jax.devices()[0])
        self._receiving = Transfer("127.0.0.1", jax.devices()[0])
        addresses = [self._sending.address]
        self._exporter = SocketExporter(self.prefill_pool, self._sending, addresses, sizes)
        importer = SocketImporter(layout, decode_mesh, self._receiving, sizes)
        self._decode = ParcelExecutor(self.decode_pool, importer, ThreadPoolExecutor(1))
        self._parcels_sent = 0

    def send(self, pages: int, decode_rank: int = 0) -> Times:
        times = Times()
        start = time.perf_counter()
        for page_range in parcels.cut(0, pages, self._sizes):
            self._send_parcel(tuple(range(len(page_range))), decode_rank, times)
        times.whole = time.perf_counter() - start
        return times

    def close(self) -> None:
        self._sending.close()
        self._receiving.close()

    def _send_parcel(self, slots: tuple[int, ...], decode_rank: int, times: Times) -> None:
        self._parcels_sent += 1
        parcel = self._parcels_sent
        prefill_rank = parcel % self.prefill_pool.ranks
        self._exporter.export(Export(parcel, slots, OFFER_SECONDS, prefill_rank))
        source = self._exporter.sources[prefill_rank]
        arrived = self._run(Pull(parcel, len(slots), source, decode_rank, OFFER_SECONDS), times)
        if not (isinstance(arrived, Future) and arrived.result()):
            raise RuntimeError("a parcel did not arrive")
        self._run(Commit(parcel, decode_rank, slots), times)
        jax.block_until_ready(self.decode_pool.arrays)

    def _run(self, command: ParcelCommand, times: Times) -> object:
        start = time.perf_counter()
        cpu_start = time.thread_time()
        result = self._decode.run(command)
        times.decode_thread_cpu += time.thread_time() - cpu_start
        times.decode_thread += time.perf_counter() - start
        return result


def glm52_layout(row_width: int) -> PageLayout:
    latent = Part(LATENT, LATENT_LAYERS, row_width)
    index = Part(INDEX, INDEX_LAYERS, row_width)
    return PageLayout((latent, index), PAGE_SIZE, "bfloat16")


def measure(
    layout: PageLayout, prefill_ranks: int, sizes: Sequence[int], pages: int, rounds: int
) -> dict[str, float]:
    """The median of each time."""
    handoff = Handoff(layout, prefill_ranks, jax.device_count(), sizes)
    handoff.send(sum(sizes))  # This compiles the programs of every size.
    measured = [asdict(handoff.send(pages)) for _ in range(rounds)]
    handoff.close()
    return {name: statistics.median(times[name] for times in measured) for name in measured[0]}


def plot(results: dict[str, Any]) -> "Figure":
    figure = report.figure(1)
    (axes,) = figure.axes
    by_ranks = results["seconds_by_prefill_ranks"]
    for name, label in [("decode_thread", "elapsed"), ("decode_thread_cpu", "CPU time")]:
        milliseconds = [times[name] * 1e3 for times in by_ranks.values()]
        axes.plot(list(by_ranks), milliseconds, "o-", label=label)
    axes.set(
        title=f"A hand-off of {results['tokens']:,} tokens",
        xlabel="prefill's ranks",
        ylabel="ms on decode's thread",
        ylim=0,
    )
    axes.legend()
    return figure


def main(folder: Path) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", FLAGS.devices)
    tokens = 2048 if report.QUICK.value else FLAGS.tokens
    rounds = 1 if report.QUICK.value else 5
    layout = glm52_layout(FLAGS.row_width)
    pages = ceil_div(tokens, PAGE_SIZE)
    sizes = parcels.sizes_within(FLAGS.transit_pages)
    results = {
        "machine": timing.machine(),
        "devices": FLAGS.devices,
        "tokens": tokens,
        "parcels": len(list(parcels.cut(0, pages, sizes))),
        "bytes": pages * layout.page_bytes(),
        "seconds_by_prefill_ranks": {
            str(ranks): measure(layout, ranks, sizes, pages, rounds)
            for ranks in sorted({1, FLAGS.devices})
        },
    }
    print(json.dumps(results, indent=1))
    report.save(folder, "handoff", results, plot(results))


if __name__ == "__main__":
    flags.DEFINE_integer("tokens", 70_000, "The prompt's length.", lower_bound=1)
    flags.DEFINE_integer("devices", 8, "CPU devices in each role's mesh.", lower_bound=1)
    flags.DEFINE_integer("row_width", 8, "Values in a row of the cache.", lower_bound=1)
    flags.DEFINE_integer(
        "transit_pages", 160, "Decode's budget for staging. The default is about a v7x device's."
    )
    report.start(main)
