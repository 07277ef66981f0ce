"""A flat set of named objects in a folder or a bucket, through TensorStore.

No call waits past its time limit, whatever the store does. A call that fails raises `OSError`, of
which `TimeoutError` is one kind.
"""

import contextlib
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import tensorstore as ts

BUCKET_SCHEME = "gs://"
ROOT = "glm-jax-cache"  # Nothing outside this folder of the location is read, written or deleted.
CONCURRENCY = 32
# TensorStore writes NAME_RANDOM with this suffix, and then renames it NAME. It lists no such file.
TEMPORARY_SUFFIX = ".__lock"
ABANDONED_SECONDS = 600  # The writer of a temporary file that is this old has died.

type Contents = bytes | OSError | None  # None if there is no such object.


def is_location(text: str) -> bool:
    """Whether it is a bucket's URL or a path. Any other URL would be taken for a relative path."""
    if "://" in text:
        return bool(re.match(rf"{BUCKET_SCHEME}[^/]", text))
    return bool(text) and "\0" not in text


def spec_of(location: str, folder: str) -> str | dict[str, str]:
    """TensorStore's spec for one of the tier's folders."""
    if location.startswith(BUCKET_SCHEME):
        return f"{location.rstrip('/')}/{ROOT}/{folder}/"
    return {"driver": "file", "path": f"{_local_path(location, folder)}/"}


class Objects:
    """Each one has threads of its own, so its calls never queue behind another's."""

    def __init__(self, location: str, folder: str, durable: bool = False) -> None:
        """It does not touch the store. Writes that are not `durable` may not survive the host."""
        context = {
            "file_io_concurrency": {"limit": CONCURRENCY},
            "gcs_request_concurrency": {"limit": CONCURRENCY},
            "file_io_sync": durable,
            # Writes are atomic without locks, and a frozen worker's lock would block the others.
            "file_io_locking": {"mode": "none"},
        }
        spec = spec_of(location, folder)
        self._store = ts.KvStore.open(spec, context=ts.Context(context)).result()
        self._path = None if location.startswith(BUCKET_SCHEME) else _local_path(location, folder)
        self._stuck_call: futures.Future[None] | None = None

    def names(self, seconds: float) -> list[str]:
        (listing,) = _results([self._store.list()], seconds)
        return [name.decode(errors="replace") for name in listing]

    def read(
        self, names: Sequence[str], seconds: float, patience: float | None = None, start: int = 0
    ) -> Iterator[tuple[str, Contents]]:
        """Each object from byte `start` on, as they arrive. Too short an object is empty.

        It also times out if none arrives for `patience` seconds.
        """
        reads = [self._store.read(name, byte_range=slice(start, None)) for name in names]
        for index in _as_they_end(reads, seconds, patience):
            yield names[index], _contents(reads[index])

    def write(self, objects: Mapping[str, bytes], seconds: float) -> None:
        """Each object appears whole or not at all."""
        if not objects:
            return
        # TensorStore follows the umask. Until a file's mode is set, its folder keeps it private.
        self._on_local_folder(_make_private_folder, seconds)
        try:
            _results([self._store.write(name, value) for name, value in objects.items()], seconds)
        finally:
            self._on_local_folder(lambda path: _make_private_files(path, objects), seconds)

    def delete(self, names: Iterable[str], seconds: float) -> None:
        _results([self._store.write(name, None) for name in names], seconds)

    def delete_abandoned_writes(self, is_ours: Callable[[str], object], seconds: float) -> None:
        """`is_ours` is given the name that a write was for."""
        self._on_local_folder(lambda path: _delete_abandoned_files(path, is_ours), seconds)

    def _on_local_folder(self, work: Callable[[Path], None], seconds: float) -> None:
        """A system call on a lost mount never returns, so it gets a thread that nobody joins."""
        path = self._path
        if path is None:
            return
        if self._stuck_call and not self._stuck_call.done():
            raise TimeoutError("the folder has not answered an earlier call")
        call = futures.Future[None]()

        def run() -> None:
            try:
                work(path)
            except OSError as error:
                call.set_exception(error)
            else:
                call.set_result(None)

        threading.Thread(target=run, name="storage-folder", daemon=True).start()
        if futures.wait([call], seconds).not_done:
            self._stuck_call = call
            raise TimeoutError("the folder did not answer in time")
        call.result()


def _as_they_end(
    calls: Sequence[ts.Future], seconds: float, patience: float | None = None
) -> Iterator[int]:
    """The index of each call. Those that have not ended when it stops are cancelled."""
    deadline = time.monotonic() + seconds
    ended = SimpleQueue[int]()

    def report(index: int) -> Callable[[ts.Future], None]:
        return lambda _: ended.put(index)

    for index, call in enumerate(calls):
        call.add_done_callback(report(index))
    try:
        for num_reported in range(len(calls)):
            seconds_left = max(deadline - time.monotonic(), 0)
            try:
                index = ended.get(timeout=min(seconds_left, patience or seconds))
            except Empty:
                if sum(call.done() for call in calls) == num_reported:
                    raise TimeoutError("the store did not answer in time") from None
                index = ended.get()  # The store has answered, and only its report awaits the GIL.
            yield index
    finally:
        for call in calls:
            call.cancel()


def _results(calls: Sequence[ts.Future], seconds: float) -> list[Any]:
    for _ in _as_they_end(calls, seconds):
        pass
    for call in calls:
        if error := call.exception():
            raise _as_os_error(error)
    return [call.result() for call in calls]


def _contents(read: ts.Future) -> Contents:
    if error := read.exception():
        is_too_short = str(error).startswith("OUT_OF_RANGE")
        return b"" if is_too_short else _as_os_error(error)
    result = read.result()
    return result.value if result.state == "value" else None


def _as_os_error(error: object) -> OSError:
    """TensorStore raises `ValueError`, and ends its messages with places in its own source."""
    return OSError(str(error).partition(" [source locations")[0])


def _local_path(location: str, folder: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(location)), ROOT, folder)


def _make_private_folder(path: Path) -> None:
    """The operator's own folders keep their modes, if they exist."""
    missing = [folder for folder in path.parents[1:] if not folder.exists()]
    for folder in (*reversed(missing), path.parent, path):
        folder.mkdir(0o700, exist_ok=True)
        if stat.S_IMODE(folder.stat().st_mode) & 0o077:
            folder.chmod(0o700)


def _make_private_files(path: Path, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):  # Its write failed, or it is evicted already.
            (path / name).chmod(0o600)


def _delete_abandoned_files(path: Path, is_ours: Callable[[str], object]) -> None:
    for file in path.glob(f"*{TEMPORARY_SUFFIX}"):
        name, _, _ = file.name.removesuffix(TEMPORARY_SUFFIX).rpartition("_")
        if not is_ours(name):
            continue
        with contextlib.suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                file.unlink()
