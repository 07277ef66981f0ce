"""The model as a library, against transformers."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from experiments import random_checkpoint
from glm_jax.checkpoint.load import load
from glm_jax.forward import logits
from sharding.mesh import make_mesh
from tests.models import GLM5, GLM52, ODD, REFERENCE, ROOT, TOLERANCE, cases, write_variant


def assert_logits_match(model, case):
    all_logits = logits(model, case["prompt"] + case["tokens"][:-1])
    logprobs = np.asarray(jax.nn.log_softmax(all_logits))[-32:]
    assert logprobs.argmax(-1).tolist() == case["tokens"]
    np.testing.assert_allclose(logprobs.max(-1), case["logprobs"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("path", "mesh", "lengths"),
    [
        pytest.param(ODD, (2, 3), (10, 11, 12), id="odd sizes, expert groups and no MTP layer"),
        pytest.param(GLM5, (1, 1), (63, 64, 65), id="glm5-mini", marks=pytest.mark.slow),
        pytest.param(GLM52, (1, 4), (300,), id="glm52-mini-fp8", marks=pytest.mark.slow),
    ],
)
def test_logits_need_no_server(path, mesh, lengths):
    model = load(path, dtype="float32", mesh=make_mesh(*mesh))
    for length in lengths:
        assert_logits_match(model, cases(path)[length])


@pytest.mark.slow
@pytest.mark.parametrize("dense_layers", [0, 9])
def test_a_model_may_have_only_one_kind_of_layer(tmp_path, dense_layers):
    path = write_variant(
        tmp_path,
        num_hidden_layers=1,
        first_k_dense_replace=dense_layers,
        num_nextn_predict_layers=0,
    )
    model = load(path, dtype="float32")
    assert (model.decoder_layer.mlp is None) == (dense_layers == 0)
    assert (model.decoder_layer.experts is None) == (dense_layers > 0)
    whole = np.asarray(logits(model, list(range(60))))
    np.testing.assert_allclose(logits(model, list(range(40))), whole[:40], atol=1e-5)
    assert np.isfinite(whole).all() and np.ptp(whole) > 1


def test_the_example_in_the_docs_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs" / "library.md").read_text()
    example = re.search(r"```python\n(.*?)```", page.partition("## Logits")[2], re.DOTALL)[1]
    scope = {}
    exec(example, scope)
    assert scope["scores"].shape == (3, 384)


@pytest.mark.parametrize("tokens", [[], [291], [-1], [[1, 2]], [0.5]])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="ids from 0 to 290"):
        logits(load(ODD), tokens)


@pytest.mark.parametrize("path", [GLM5, GLM52, ODD], ids=lambda path: Path(path).name)
def test_the_generator_remakes_the_reference_checkpoints(tmp_path, path):
    spec = json.loads((REFERENCE / "specs" / f"{Path(path).name}.json").read_text())
    random_checkpoint.write(spec, tmp_path)
    for file in tmp_path.iterdir():
        assert file.read_bytes() == Path(path, file.name).read_bytes(), file.name
