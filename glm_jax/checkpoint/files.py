"""Finds a checkpoint's files: in a folder, in a bucket or on the Hugging Face Hub.

The gateway uses this module too, so it must not import JAX.
"""

import hashlib
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import platformdirs
from tokenizers import Tokenizer

from glm_jax.errors import SetupError, one_line

BUNDLED = str(Path(__file__).parents[1] / "bundled")
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
METADATA = [
    "config.json",
    MODELOPT_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
]
# Files of a converted checkpoint. A conversion writes `UNFINISHED` first, and removes it last.
MANIFEST = "glm_jax.json"
UNFINISHED = "UNFINISHED"
FORMAT_VERSION = 1
SCHEMES = ("gs://", "file://")


def metadata_folder(model_path: str) -> Path:
    """A local folder with the config, tokenizer and template.

    For a Hub id or a URL, only these files are downloaded.
    """
    if is_hub_id(model_path):
        from glm_jax.checkpoint import hub  # A local model should not pay for this import.

        return hub.fetch_small_files(model_path, [*METADATA, INDEX])
    if model_path.startswith(SCHEMES):
        folder = _copy_metadata(model_path)
    else:
        folder = Path(model_path).expanduser()
        if not model_path or not folder.is_dir():
            raise SetupError(
                f"model path {model_path!r} is not a folder, a gs:// URL or a Hub id (owner/name)"
            )
        refuse_gguf([path.name for path in folder.glob("*")], model_path)
    _check_conversion(model_path, folder)
    return folder


def refuse_gguf(files: Collection[str], model_path: str) -> None:
    """GGUF has no settings beside its weights by which it could be refused."""
    has_gguf = any(name.endswith(".gguf") for name in files)
    has_weights = any(name.endswith(".safetensors") or name == MANIFEST for name in files)
    if has_gguf and not has_weights:
        raise SetupError(f"{model_path} is in GGUF, and only safetensors checkpoints are served")


def _check_conversion(model_path: str, folder: Path) -> None:
    """Refuses a converted checkpoint that cannot be read, and a URL that names anything else."""
    if (folder / UNFINISHED).exists():
        raise SetupError(
            f"{model_path} is a conversion that has not finished; "
            "run python -m glm_jax.convert again"
        )
    if (folder / MANIFEST).exists():
        version = read_json(folder / MANIFEST).get("format_version")
        if version != FORMAT_VERSION:
            raise SetupError(
                f"{model_path} has format version {version!r}, "
                f"and this release reads {FORMAT_VERSION}"
            )
    elif model_path.startswith(SCHEMES):
        raise SetupError(
            f"{model_path} has no {MANIFEST}: a URL must name what python -m glm_jax.convert wrote"
        )


def is_hub_id(model_path: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model_path)) and not Path(model_path).exists()


def store_of(model_path: str, subfolder: str = "") -> str | dict[str, str]:
    """TensorStore's spec for a folder or a URL."""
    if model_path.startswith(SCHEMES):
        return f"{model_path.rstrip('/')}/{subfolder}".rstrip("/") + "/"
    return {"driver": "file", "path": f"{Path(model_path).expanduser().resolve() / subfolder}/"}


def _copy_metadata(url: str) -> Path:
    """Copies a URL's small files into the user's cache folder.

    The copy is named after its contents, so it is never stale, and any number of workers can make
    it at once.
    """
    import tensorstore

    try:
        store = tensorstore.KvStore.open(store_of(url)).result()
        reads = {name: store.read(name).result() for name in (*METADATA, MANIFEST, UNFINISHED)}
        files = {name: read.value for name, read in reads.items() if read.state == "value"}
        hashes = {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}
        copy_name = hashlib.sha256(repr(hashes).encode()).hexdigest()
        folder = platformdirs.user_cache_path("glm-jax") / "models" / copy_name
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
            for name, contents in files.items():
                staged = Path(staging, "file")
                staged.write_bytes(contents)
                (folder / name).parent.mkdir(exist_ok=True)
                staged.replace(folder / name)
    except (ValueError, OSError) as error:
        raise SetupError(f"cannot fetch {url}: {one_line(error)}") from error
    return folder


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


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """A hash of what each id means, which does not depend on how the file is laid out."""
    vocabulary = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(vocabulary.encode()).hexdigest()[:32]


def read_stop_tokens(folder: Path) -> frozenset[int]:
    """The ids that end a generation: those of the config and of the generation config together."""
    stop_tokens: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        if not (folder / name).exists():
            continue
        eos = read_json(folder / name).get("eos_token_id")
        if isinstance(eos, list):
            stop_tokens.update(eos)
        elif eos is not None:
            stop_tokens.add(eos)
    return frozenset(stop_tokens)
