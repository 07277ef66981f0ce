"""Sends single-device arrays between processes, over `jax.experimental.transfer`.

That library cannot cancel, and a pull from a dead or frozen peer may never become ready. It also
gives wrong values, with no error, if the two sides disagree on an array's shape. So nothing here
blocks on an array, and each parcel has a small *seal*, a hash of its manifest, that is pulled
first. The seal shows that the peer is alive and means the same arrays, before memory is set aside.
"""

import datetime
import hashlib
import math
import queue
import secrets
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import transfer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SEAL = 1 << 63  # Set in the id of a parcel's seal. Parcels' own ids are random, and below it.

# A transport is a TCP connection, and one is unlikely to fill a TPU host's network.
TRANSPORTS = 8
# The library moves an array in pieces, and a piece takes a whole slot of host memory however small
# it is. With slots well below a parcel's size, the copy from the device overlaps the sending, and
# the pieces spread over the transports. The library maps three times the slots' bytes.
SLOTS = 32
SLOT_BYTES = 16 << 20

# Seconds between two looks at the pulls under way. One that is a second old is probably stuck.
POLL_WHEN_NEW = 0.001
POLL_WHEN_OLD = 0.02
POLL_WHEN_IDLE = 1

# A generator that yields whenever it would have to wait, and returns its result.
type Polling[T] = Generator[None, None, T]


@dataclass(frozen=True)
class ParcelManifest:
    """The arrays of a parcel."""

    parcel: int
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @property
    def seal(self) -> np.ndarray:
        return np.frombuffer(hashlib.sha256(repr(self).encode()).digest(), np.uint32)


@dataclass(frozen=True, eq=False)
class _PendingPull:
    progress: Polling[list[jax.Array]]
    result: Future[list[jax.Array] | None]

    def poll(self) -> None:
        try:
            next(self.progress)
        except StopIteration as end:
            self.result.set_result(end.value)
        except (OSError, jax.errors.JaxRuntimeError):
            self.result.set_result(None)
        except Exception as error:
            self.result.set_exception(error)


class Transfer:
    """One process's transfer server, and the thread that polls its pulls."""

    def __init__(self, host: str, device: jax.Device) -> None:
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._server = transfer.start_transfer_server(
            device.client,
            address,
            transport_addresses=[address] * TRANSPORTS,
            max_num_parallel_copies=SLOTS,
            transfer_size=SLOT_BYTES,
        )
        self._device = device
        self.address: str = self._server.address()
        self._connections: dict[str, transfer.TransferConnection] = {}
        # Not a SimpleQueue: in Python 3.12 its `get` can miss a short timeout, and wait for ever.
        self._new_pulls = queue.Queue[_PendingPull | None]()
        self._last_sweep = time.monotonic()
        self._sweep_until = 0.0
        threading.Thread(target=self._poll, name="transfer", daemon=True).start()

    def offer(self, parcel: int, arrays: Sequence[jax.Array], seconds: float) -> None:
        shapes = tuple(array.shape for array in arrays)
        dtypes = tuple(array.dtype.name for array in arrays)
        manifest = ParcelManifest(parcel, shapes, dtypes)
        seal = jax.device_put(manifest.seal, self._device)
        self._server.await_pull(parcel, list(arrays), timeout=_after(seconds))
        self._server.await_pull(parcel | SEAL, [seal], timeout=_after(seconds))
        self._sweep_until = time.monotonic() + seconds + 5

    def pull(
        self, address: str, manifest: ParcelManifest, device: jax.Device, seconds: float
    ) -> Future[list[jax.Array] | None]:
        """The parcel's arrays, ready on `device`, or None if they could not be fetched.

        The future is pending for as long as the pull holds memory.
        """
        result = Future[list[jax.Array] | None]()
        self._new_pulls.put(_PendingPull(self._pull(address, manifest, device, seconds), result))
        return result

    def close(self) -> None:
        self._new_pulls.put(None)

    def _pull(
        self, address: str, manifest: ParcelManifest, device: jax.Device, seconds: float
    ) -> Polling[list[jax.Array]]:
        sharding = NamedSharding(Mesh(np.array([device]), "device"), PartitionSpec())
        deadline = time.monotonic() + seconds

        def start(
            number: int, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]
        ) -> list[jax.Array]:
            if address not in self._connections:
                self._connections[address] = self._server.connect(address)
            wanted = [
                jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
                for shape, dtype in zip(shapes, dtypes, strict=True)
            ]
            return self._connections[address].pull(number, wanted, timeout=_after(seconds))

        try:
            (seal,) = start(manifest.parcel | SEAL, [manifest.seal.shape], ["uint32"])
            yield from _until_ready([seal], deadline)
            if not np.array_equal(seal, manifest.seal):
                raise ConnectionError("the parcel is not what its offer said")

            arrays = start(manifest.parcel, manifest.shapes, manifest.dtypes)
            # Giving up on these would not free them, so they have no deadline.
            yield from _until_ready(arrays, math.inf)
            return arrays
        except (OSError, jax.errors.JaxRuntimeError):
            self._connections.pop(address, None)  # A connection that has failed stays failed.
            raise

    def _poll(self) -> None:
        pulls: list[_PendingPull] = []
        newest = time.monotonic()
        while True:
            self._free_expired_offers()
            if not pulls:
                interval: float = POLL_WHEN_IDLE
            elif time.monotonic() < newest + 1:
                interval = POLL_WHEN_NEW
            else:
                interval = POLL_WHEN_OLD
            try:
                new_pull = self._new_pulls.get(timeout=interval)
            except queue.Empty:
                pass
            else:
                if new_pull is None:
                    return
                pulls.append(new_pull)
                newest = time.monotonic()
                del new_pull  # This name would keep the parcel in memory after its pull has ended.
            pulls = _poll_all(pulls)

    def _free_expired_offers(self) -> None:
        """The library frees an expired offer only when it is given another, so make empty ones."""
        now = time.monotonic()
        if self._last_sweep + 1 < now < self._sweep_until:
            self._server.await_pull(secrets.randbits(63), [], timeout=_after(0))
            self._last_sweep = now


def _poll_all(pulls: list[_PendingPull]) -> list[_PendingPull]:
    """Gives those that have not ended."""
    for pull in pulls:
        pull.poll()
    return [pull for pull in pulls if not pull.result.done()]


def _until_ready(arrays: list[jax.Array], deadline: float) -> Polling[None]:
    for array in arrays:
        while not array.is_ready():  # type: ignore[attr-defined]
            if time.monotonic() > deadline:
                raise TimeoutError
            yield
    jax.block_until_ready(arrays)  # An array whose pull failed is ready too, and raises here.


def _after(seconds: float) -> datetime.datetime:
    return datetime.datetime.now() + datetime.timedelta(seconds=seconds)
