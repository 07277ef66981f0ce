"""Single-device arrays between processes, over `jax.experimental.transfer`, made safe to wait for.

The library cannot cancel, and a pull from a dead or frozen peer may never become ready. It also gives wrong values
without an error if the two sides disagree on an array's shape. So nothing here blocks on an array, and each parcel has
a small seal that is pulled first: it shows that the peer lives and means the same arrays, before memory is set aside.
"""

import datetime
import hashlib
import queue
import secrets
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import transfer
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SEAL = 1 << 63  # Set in the id of a parcel's seal. Parcels' own ids are random, and below it.
type Polling[T] = Generator[None, None, T]


@dataclass(frozen=True)
class ParcelManifest:
    """What one process has of a parcel."""

    parcel: int
    labels: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @property
    def seal(self) -> np.ndarray:
        return np.frombuffer(hashlib.sha256(repr(self).encode()).digest(), np.uint32)


class Transfer:
    def __init__(self, host: str, device: Any) -> None:
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._server = transfer.start_transfer_server(device.client, address, [address])
        self._device = device
        self.address: str = self._server.address()
        self._connections: dict[str, Any] = {}
        self._new: queue.SimpleQueue[
            tuple[Polling[list[jax.Array]], Future[list[jax.Array] | None]] | None
        ]
        self._new = queue.SimpleQueue()
        self._sweep_until = 0.0
        threading.Thread(target=self._poll, name="transfer", daemon=True).start()

    def offer(
        self, parcel: int, labels: Sequence[int], arrays: Sequence[jax.Array], seconds: float
    ) -> None:
        manifest = ParcelManifest(
            parcel,
            tuple(labels),
            tuple(a.shape for a in arrays),
            tuple(a.dtype.name for a in arrays),
        )
        self._server.await_pull(parcel, list(arrays), timeout=_after(seconds))
        self._server.await_pull(
            parcel | SEAL, [jax.device_put(manifest.seal, self._device)], timeout=_after(seconds)
        )
        self._sweep_until = time.monotonic() + seconds + 5

    def pull(
        self, sources: dict[str, ParcelManifest], device: Any, seconds: float
    ) -> Future[list[jax.Array] | None]:
        """Every source's arrays, ready on `device`, or None. It is pending for as long as the pull holds memory."""
        future = Future[list[jax.Array] | None]()
        self._new.put((self._pull(sources, device, seconds), future))
        return future

    def close(self) -> None:
        self._new.put(None)

    def _pull(
        self, sources: dict[str, ParcelManifest], device: Any, seconds: float
    ) -> Polling[list[jax.Array]]:
        sharding = NamedSharding(Mesh(np.array([device]), "device"), PartitionSpec())
        deadline = time.monotonic() + seconds

        def start(
            address: str, number: int, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[str]
        ) -> list[jax.Array]:
            if address not in self._connections:
                self._connections[address] = self._server.connect(address)
            wanted = [
                jax.ShapeDtypeStruct(*kind, sharding=sharding)
                for kind in zip(shapes, dtypes, strict=True)
            ]
            return self._connections[address].pull(number, wanted, timeout=_after(seconds))

        try:
            seals = [
                start(address, m.parcel | SEAL, [m.seal.shape], ["uint32"])[0]
                for address, m in sources.items()
            ]
            yield from _until_ready(seals, deadline)
            if not all(
                np.array_equal(seal, m.seal)
                for seal, m in zip(seals, sources.values(), strict=True)
            ):
                raise ConnectionError("the parcel is not what its offer said")
            arrays = [
                array
                for address, m in sources.items()
                for array in start(address, m.parcel, m.shapes, m.dtypes)
            ]
            yield from _until_ready(arrays, float("inf"))
            return arrays
        except (OSError, jax.errors.JaxRuntimeError):
            for address in sources:
                self._connections.pop(address, None)  # One that has failed stays failed.
            raise

    def _poll(self) -> None:
        pulls: dict[Polling[list[jax.Array]], Future[list[jax.Array] | None]] = {}
        active = swept = time.monotonic()
        while True:
            now = time.monotonic()
            # The library frees an expired offer only at a later one.
            if swept + 1 < now < self._sweep_until:
                self._server.await_pull(secrets.randbits(63), [], timeout=_after(0))
                swept = now
            try:
                if (
                    new := self._new.get(
                        timeout=1 if not pulls else 0.001 if now < active + 1 else 0.02
                    )
                ) is None:
                    return
                pulls[new[0]] = new[1]
                active = time.monotonic()
            except queue.Empty:
                pass
            for pull in list(pulls):
                try:
                    next(pull)
                except StopIteration as done:
                    pulls.pop(pull).set_result(done.value)
                except (OSError, jax.errors.JaxRuntimeError):
                    pulls.pop(pull).set_result(None)
                except Exception as error:
                    pulls.pop(pull).set_exception(error)
            new = pull = None  # type: ignore[assignment]  # Or the last parcel would stay in memory.


def _until_ready(arrays: list[Any], deadline: float) -> Polling[None]:
    for array in arrays:
        while not array.is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError
            yield
    jax.block_until_ready(arrays)  # An array whose pull failed is ready too, and raises here.


def _after(seconds: float) -> datetime.datetime:
    return datetime.datetime.now() + datetime.timedelta(seconds=seconds)
