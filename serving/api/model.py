"""What the gateway knows of the model: its name, tokenizer, template and sampling defaults."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glm_jax.checkpoint import files
from serving.api.generation_config import read_sampling_defaults
from serving.text.template import ChatTemplate, read_template
from serving.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Model:
    name: str
    bundled: bool
    tokenizer: str  # Its digest.
    vocabulary: Vocabulary
    template: ChatTemplate | None
    sampling_defaults: dict[str, Any]


def read_model(model_path: str) -> Model:
    folder = files.metadata_folder(model_path)
    bundled = folder.resolve() == Path(files.BUNDLED).resolve()
    local = folder == Path(model_path).expanduser()
    name = "glm5-tiny" if bundled else Path(os.path.abspath(folder)).name if local else model_path
    tokenizer = files.read_tokenizer(folder)
    digest = files.tokenizer_digest(tokenizer)
    vocabulary = Vocabulary(tokenizer)
    return Model(
        name,
        bundled,
        digest,
        vocabulary,
        read_template(folder, vocabulary),
        read_sampling_defaults(folder),
    )
