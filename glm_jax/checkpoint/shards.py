"""Which safetensors files make up a checkpoint, and which copy of a tensor counts."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from glm_jax.checkpoint.files import INDEX, SINGLE_FILE, read_json
from glm_jax.checkpoint.safetensors import read_header
from glm_jax.checkpoint.tensor import StoredTensor
from glm_jax.errors import SetupError, list_briefly

# transformers never saves the MTP layer, so other tools add it in a file outside the index.
MTP_FILE = "mtp.safetensors"
logger = logging.getLogger(__name__)


def shard_names(folder: Path, available: Collection[str]) -> list[str]:
    """The files to read. `available` are the model's files, whether downloaded yet or not."""
    names = set(_weight_map(folder, available).values()) or {SINGLE_FILE}
    if MTP_FILE in available:
        names.add(MTP_FILE)
    return sorted(names)


def local_files(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*.safetensors")}


def has_all_shards(folder: Path) -> bool:
    return all((folder / shard).exists() for shard in shard_names(folder, local_files(folder)))


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of a folder that has all of its shards."""
    available = local_files(folder)
    if not (folder / INDEX).exists() and SINGLE_FILE not in available:
        raise SetupError(f"{folder} has neither {INDEX} nor {SINGLE_FILE}")
    headers = {shard: read_header(folder / shard) for shard in shard_names(folder, available)}
    return join_headers(headers, folder, available)


def join_headers(
    headers: Mapping[str, dict[str, StoredTensor]], folder: Path, available: Collection[str]
) -> dict[str, StoredTensor]:
    """Every tensor, from the shard that the index names for it. `headers` has each shard's.

    A tensor that the index leaves out is used if only one shard has it.
    """
    unread = set(available) - headers.keys()
    if unread:
        logger.warning(
            "Not reading files that are no shards of %s: %s", folder, list_briefly(unread)
        )

    weight_map = _weight_map(folder, available) or dict.fromkeys(headers[SINGLE_FILE], SINGLE_FILE)
    for name, shard in weight_map.items():
        if name not in headers[shard]:
            raise SetupError(
                f"tensor {name} is missing from {folder / shard}, where {INDEX} puts it"
            )
    return _choose_copies(headers, weight_map, folder)


def _choose_copies(
    headers: Mapping[str, dict[str, StoredTensor]], weight_map: dict[str, str], folder: Path
) -> dict[str, StoredTensor]:
    """One copy of each tensor."""
    holders = defaultdict[str, list[str]](list)
    for shard, header in headers.items():
        for name in header:
            holders[name].append(shard)

    tensors = {}
    stale = []
    for name, shards in holders.items():
        if name not in weight_map and len(shards) > 1:
            raise SetupError(
                f"tensor {name} is in {shards[0]} and {shards[1]}, and {INDEX} names neither"
            )
        chosen = weight_map.get(name, shards[0])
        tensors[name] = headers[chosen][name]
        stale += [f"{name} in {shard}" for shard in shards if shard != chosen]
    if stale:
        logger.warning("Ignoring second copies of tensors in %s: %s", folder, list_briefly(stale))
    return tensors


def _weight_map(folder: Path, available: Collection[str]) -> dict[str, str]:
    """Each tensor's shard. It is empty if the checkpoint is a single file."""
    index = folder / INDEX
    if not index.exists():
        return {}
    weight_map = read_json(index).get("weight_map")
    if not (weight_map and isinstance(weight_map, dict)):
        raise SetupError(f"{index} has no weight_map")
    for name, shard in weight_map.items():
        if not isinstance(shard, str):
            raise SetupError(f"{index} puts tensor {name} in {shard!r}, which is not a file name")
    paths = {shard: PurePosixPath(shard) for shard in set(weight_map.values())}
    for shard, path in paths.items():
        if path.is_absolute() or ".." in path.parts or not (path.name and shard.isprintable()):
            raise SetupError(
                f"{index} names the shard {shard!r}, which is not a file inside its folder"
            )

    # Saving a model as one file over a sharded one removes the shards, and can leave their index.
    has_shards = any(str(path) in available or (folder / path).exists() for path in paths.values())
    if SINGLE_FILE in available and not has_shards:
        return {}
    return {name: str(paths[shard]) for name, shard in weight_map.items()}
