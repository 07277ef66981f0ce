from pathlib import Path

import pytest

from glm_jax.checkpoint import files
from serving.text.vocabulary import Vocabulary
from tests.models import GLM5


@pytest.fixture(scope="session")
def tokenizer():
    return files.read_tokenizer(Path(GLM5))


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer)
