"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from glm_jax.errors import SetupError

BUNDLED = str(Path(__file__).parents[1] / "bundled")
INDEX = "model.safetensors.index.json"
METADATA = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def metadata_folder(model_path: str) -> Path:
    """The folder with the config, tokenizer and template. For a Hub id, only these are downloaded."""
    if (folder := Path(model_path).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download  # A local model should not pay for this import.

    with _hub_errors(model_path):
        return Path(snapshot_download(model_path, allow_patterns=[*METADATA, INDEX]))


def fetch_weights(model_path: str, folder: Path) -> None:
    """Downloads the shards that a Hub model's `metadata_folder` lacks, if the disk has room for them."""
    if Path(model_path).expanduser().is_dir():
        return
    missing = [name for name in shard_names(folder) if not (folder / name).exists()]
    if not missing:
        return
    from huggingface_hub import HfApi, snapshot_download

    # The Hub's cache names a snapshot after its commit: the weights must come from the same one as the config.
    revision = folder.name
    with _hub_errors(model_path):
        files = HfApi().model_info(model_path, revision=revision, files_metadata=True).siblings or []
    needed, free = sum(f.size or 0 for f in files if f.rfilename in missing), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{model_path} needs {needed / 1e9:.1f} GB of disk, and {folder.parents[2]} has {free / 1e9:.1f} GB free; "
            "set HF_HOME to a folder on a larger disk"
        )
    with _hub_errors(model_path):
        snapshot_download(model_path, revision=revision, allow_patterns=missing)


@contextmanager
def _hub_errors(model_path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client raises its own errors, its HTTP library's and the file system's.
        cause = " ".join(str(error).split())
        raise SetupError(f"{model_path} is not a folder, and could not be fetched from the Hub: {cause}") from error


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise SetupError(f"{folder / INDEX} has no weight_map")
    return sorted({str(name) for name in weight_map.values()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        body = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise SetupError(f"{path} does not hold a JSON object")
    return body


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        return Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises a bare Exception.
        raise SetupError(f"cannot read {path}: {error}") from error


def read_stop_tokens(folder: Path) -> frozenset[int]:
    """The ids that end a generation: those of the config and of the generation config together."""
    paths = [folder / name for name in ("config.json", "generation_config.json") if (folder / name).exists()]
    listed = [read_json(path).get("eos_token_id") for path in paths]
    return frozenset(id for ids in listed if ids is not None for id in (ids if isinstance(ids, list) else [ids]))
