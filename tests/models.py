"""The checkpoints that tests use, and what they must give."""

import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest

from experiments import random_checkpoint

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
GLM5, GLM52, ODD = (str(REFERENCE / name) for name in ("glm5-mini", "glm52-mini-fp8", "odd"))
FLASH = str(REFERENCE / "glm47-flash-mini")
NVFP4 = str(REFERENCE / "glm52-mini-nvfp4")
# No weights: a tokenizer and a template, for workers that follow a script.
SCRIPTED = str(REFERENCE / "scripted")
TOLERANCE = 1e-3


def shared(path):
    """A third-party file from the folder beside the repository. The test is skipped without it."""
    if not (found := ROOT.parent / "shared" / path).exists():
        pytest.skip(f"needs the third-party file {path}")
    return found


@functools.cache
def cases(model, longest=math.inf):
    """Prompts by their length, each with its 32 greedy tokens."""
    recorded = json.loads(Path(model, "expected.json").read_text())["cases"]
    return {len(case["prompt"]): case for case in recorded if len(case["prompt"]) <= longest}


def assert_matches(response, case):
    assert response.status_code == 200, response.text
    choice = response.json()["choices"][0]
    count = len(choice["token_ids"])
    assert count and choice["token_ids"] == case["tokens"][:count]
    np.testing.assert_allclose(
        choice["logprobs"]["token_logprobs"], case["logprobs"][:count], rtol=0, atol=TOLERANCE
    )


def random_prompt(seed, length):
    return np.random.default_rng(seed).integers(367, size=length).tolist()


def write_variant(folder, base="glm5-mini", **config):
    """A random checkpoint like a reference one, with other settings."""
    spec = json.loads((REFERENCE / "specs" / f"{base}.json").read_text())
    random_checkpoint.write(spec | {"config": spec["config"] | config}, folder)
    return str(folder)
