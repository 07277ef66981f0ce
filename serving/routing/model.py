"""What the gateway knows of the model: its name, tokenizer, template and sampling defaults."""

import os
from dataclasses import dataclass
from pathlib import Path

from glm_jax.checkpoint import files
from serving.grammar.build import GrammarBuilder
from serving.routing.generation_config import read_sampling_defaults
from serving.sampling_options import SamplingOptions
from serving.text.template import ChatTemplate, read_template
from serving.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ServedModel:
    name: str
    is_bundled: bool
    tokenizer: str  # The tokenizer's digest.
    vocabulary: Vocabulary
    grammars: GrammarBuilder
    template: ChatTemplate | None
    sampling_defaults: SamplingOptions


def read_model(model_path: str) -> ServedModel:
    folder = files.metadata_folder(model_path)
    is_bundled = folder.resolve() == Path(files.BUNDLED).resolve()
    tokenizer = files.read_tokenizer(folder)
    digest = files.tokenizer_digest(tokenizer)
    vocabulary = Vocabulary(tokenizer)
    return ServedModel(
        name="glm5-tiny" if is_bundled else _name(model_path, folder),
        is_bundled=is_bundled,
        tokenizer=digest,
        vocabulary=vocabulary,
        grammars=GrammarBuilder(vocabulary),
        template=read_template(folder, vocabulary),
        sampling_defaults=read_sampling_defaults(folder),
    )


def _name(model_path: str, folder: Path) -> str:
    """A local folder goes by its last component, and a Hub id or a URL by all of it."""
    is_local = folder == Path(model_path).expanduser()
    if is_local:
        return Path(os.path.abspath(folder)).name
    return model_path
