"""Downloads from the Hugging Face Hub, into its usual cache."""

import glob
import shutil
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from glm_jax.checkpoint.shards import local_files, shard_names
from glm_jax.errors import SetupError, one_line

LISTING_TIMEOUT = 30  # Seconds.
# One download at a time. A second worker in this process would otherwise count the first one's
# download twice: as still needed, and as disk already in use.
_DOWNLOADING = threading.Lock()


def fetch_small_files(model_id: str, names: Sequence[str]) -> Path:
    """The snapshot's folder, with those of `names` that the model has."""
    with _errors(f"{model_id} is not a folder, and could not be fetched from the Hub"):
        return Path(snapshot_download(model_id, allow_patterns=list(names)))


def fetch_shards(model_id: str, folder: Path) -> None:
    """Downloads the shards that a snapshot lacks, if the Hub has them all and they fit on disk."""
    # The weights must come from the config's commit, after which the cache names the folder.
    revision = folder.name
    failure = f"the weights of {model_id} could not be fetched from the Hub"
    with _DOWNLOADING:
        try:
            with _errors(failure):
                info = HfApi().model_info(
                    model_id, revision=revision, files_metadata=True, timeout=LISTING_TIMEOUT
                )
        except SetupError:
            if _missing_shards(folder, local_files(folder)):
                raise
            return  # A full cache needs no network.
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        missing = _missing_shards(folder, sizes)
        if not missing:
            return
        absent = [name for name in missing if name not in sizes]
        if absent:
            raise SetupError(f"shard {absent[0]} is missing from {model_id}")

        patterns = [glob.escape(name) for name in missing]
        with _errors(failure):
            # A shard that another commit's snapshot has is only linked, and takes no more disk.
            files = snapshot_download(
                model_id, revision=revision, allow_patterns=patterns, dry_run=True
            )
        needed = sum(sizes[file.filename] for file in files if file.will_download)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise SetupError(
                f"{model_id} needs {needed / 1e9:.1f} GB of disk, and {folder.parents[2]} "
                f"has {free / 1e9:.1f} GB free; set HF_HOME to a folder on a larger disk"
            )
        with _errors(failure):
            snapshot_download(model_id, revision=revision, allow_patterns=patterns)


def _missing_shards(folder: Path, available: Collection[str]) -> list[str]:
    return [name for name in shard_names(folder, available) if not (folder / name).exists()]


@contextmanager
def _errors(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The Hub client raises its own errors, its HTTP library's and the file system's.
        raise SetupError(f"{failure}: {one_line(error)}") from error
