from pathlib import Path

import pytest

from glm_jax.checkpoint import files
from serving.text.vocabulary import Vocabulary


@pytest.fixture(scope="session")
def tokenizer():
    return files.read_tokenizer(Path(__file__).parents[1] / "reference/glm5-mini")


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer)
