"""Downloads from the Hugging Face Hub, into its usual cache.

A host needs every shard's header, but only the shards that its own devices read. So the headers
are fetched by themselves, and kept beside the model's snapshots with the list of its shards. A
commit never changes, so neither is ever stale.
"""

import glob
import json
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, hf_hub_url, snapshot_download
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from glm_jax.checkpoint.files import read_json, refuse_gguf
from glm_jax.checkpoint.safetensors import read_header, read_header_with
from glm_jax.checkpoint.shards import has_all_shards, join_headers, local_files, shard_names
from glm_jax.checkpoint.tensor import StoredTensor
from glm_jax.errors import SetupError, one_line

TIMEOUT = 30  # Seconds.
HEADERS_AT_ONCE = 8
HEADER_TRIES = 3
# It holds the header of 7,000 tensors, so one request is enough. The Hub limits their rate.
FIRST_REQUEST_BYTES = 1 << 20
# One download at a time. A second worker in this process would otherwise count the first one's
# download twice: as still needed, and as disk already in use.
_DOWNLOADING = threading.Lock()


def fetch_small_files(model_id: str, names: Sequence[str]) -> Path:
    """The snapshot's folder, with those of `names` that the model has."""
    with _errors(f"{model_id} is not a folder, and could not be fetched from the Hub"):
        folder = Path(snapshot_download(model_id, allow_patterns=list(names)))
    if not (folder / "config.json").exists():
        with _errors(f"{model_id} has no config.json, and its files could not be listed"):
            files = _file_sizes(model_id, commit=folder.name)
        refuse_gguf(files, model_id)
    return folder


def _file_sizes(model_id: str, commit: str) -> dict[str, int]:
    """The model's info comes first, because without a network it fails at once."""
    api = HfApi()
    info = api.model_info(model_id, revision=commit, files_metadata=True, timeout=TIMEOUT)
    files = info.siblings or []
    sizes = {file.rfilename: file.size for file in files if file.size is not None}
    if len(sizes) == len(files):
        return sizes
    # A mirror may leave the sizes out there.
    entries = api.list_repo_tree(model_id, revision=commit, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


class HubShards:
    """The shards of the commit whose small files are in `folder`, whether downloaded yet or not."""

    def __init__(self, model_id: str, folder: Path) -> None:
        self._model_id = model_id
        self._folder = folder
        self._commit = folder.name  # The cache names a snapshot's folder after it.
        self._kept = folder.parents[1] / "glm-jax" / self._commit
        self._failure = f"the weights of {model_id} could not be fetched from the Hub"
        self._sizes = self._list()

    def read_headers(self) -> dict[str, StoredTensor]:
        """Every tensor. One can be read only after `download` has been given its file."""
        shards = shard_names(self._folder, self._sizes)
        for shard in shards:
            if shard not in self._sizes:
                raise SetupError(f"shard {shard} is missing from {self._model_id}")
        with ThreadPoolExecutor(HEADERS_AT_ONCE) as threads:
            headers = dict(zip(shards, threads.map(self._read_header, shards), strict=True))
        return join_headers(headers, self._folder, self._sizes)

    def download(self, files: Collection[Path]) -> None:
        """Downloads those of the snapshot's `files` that it lacks, if they fit on the disk."""
        with _DOWNLOADING:
            missing = [file.relative_to(self._folder) for file in files if not file.exists()]
            if not missing:
                return
            patterns = sorted(glob.escape(shard.as_posix()) for shard in missing)
            self._check_disk(patterns)
            with _errors(self._failure):
                snapshot_download(self._model_id, revision=self._commit, allow_patterns=patterns)

    def _check_disk(self, patterns: list[str]) -> None:
        with _errors(self._failure):
            # A shard that another commit's snapshot has is only linked, and takes no more disk.
            files = snapshot_download(
                self._model_id, revision=self._commit, allow_patterns=patterns, dry_run=True
            )
        needed = sum(self._sizes[file.filename] for file in files if file.will_download)
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise SetupError(
                f"{self._model_id} needs {needed / 1e9:.1f} GB of disk, and "
                f"{self._folder.parents[2]} has {free / 1e9:.1f} GB free; "
                "set HF_HOME to a folder on a larger disk"
            )

    def _list(self) -> dict[str, int]:
        """The size of each of the commit's safetensors files."""
        listing = self._kept / "shards.json"
        with suppress(SetupError):
            return read_json(listing)
        try:
            with _errors(self._failure):
                files = _file_sizes(self._model_id, self._commit)
        except SetupError:
            # A cache that another program has filled needs no network either.
            if not has_all_shards(self._folder):
                raise
            shards = shard_names(self._folder, local_files(self._folder))
            return {shard: (self._folder / shard).stat().st_size for shard in shards}
        refuse_gguf(files, self._model_id)
        sizes = {name: size for name, size in files.items() if name.endswith(".safetensors")}
        _keep(listing, json.dumps(sizes).encode())
        return sizes

    def _read_header(self, shard: str) -> dict[str, StoredTensor]:
        path = self._folder / shard
        if path.exists():
            return read_header(path)
        copy = self._kept / f"{shard}.start"
        kept = copy.read_bytes() if copy.exists() else b""
        start = kept

        def first_bytes(count: int) -> bytes:
            nonlocal start
            if len(start) < count:
                start = self._fetch_start(shard, max(count, FIRST_REQUEST_BYTES))
            return start[:count]

        tensors = read_header_with(first_bytes, path, self._sizes[shard])
        if start != kept:
            _keep(copy, start)
        return tensors

    def _fetch_start(self, shard: str, count: int) -> bytes:
        """A shard's first `count` bytes."""
        url = hf_hub_url(self._model_id, shard, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
        tries_left = HEADER_TRIES
        with _errors(self._failure):
            while True:
                with http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT) as response:
                    hf_raise_for_status(response)
                    try:
                        return _at_most(count, response.iter_bytes())
                    except Exception:  # The client retries a request, but not a body that breaks.
                        tries_left -= 1
                        if not tries_left:
                            raise


def _at_most(count: int, chunks: Iterator[bytes]) -> bytes:
    """A mirror may ignore the range, and send the whole shard."""
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) > count:
            break
    return bytes(start[:count])


def _keep(path: Path, contents: bytes) -> None:
    """Any number of workers may write it at once. A cache that is read-only goes without it."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            staged = Path(staging, path.name)
            staged.write_bytes(contents)
            staged.replace(path)


@contextmanager
def _errors(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The Hub client raises its own errors, its HTTP library's and the file system's.
        raise SetupError(f"{failure}: {one_line(error)}") from error
