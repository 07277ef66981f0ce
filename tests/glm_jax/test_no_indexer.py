"""Checkpoints of GLM-4.7-Flash's architecture."""

import numpy as np
import pytest

from glm_jax.checkpoint.load import load
from tests.glm_jax.checkpoints import assert_same, copy_of, refusal, tensors_of
from tests.glm_jax.test_model import assert_logits_match
from tests.models import FLASH, cases


def test_the_mtp_layer_may_carry_copies_of_the_embedding_and_the_head(tmp_path):
    tensors = tensors_of(FLASH)
    tensors["model.layers.3.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    tensors["model.layers.3.shared_head.head.weight"] = tensors["lm_head.weight"]
    assert_same(load(copy_of(FLASH, tmp_path / "copy", tensors)), load(FLASH))


def test_an_indexers_tensor_is_refused_by_name(tmp_path):
    """Such a model was trained with sparse attention, so its `model_type` is wrong."""
    name = "model.layers.1.self_attn.indexer.wk.weight"
    tensors = tensors_of(FLASH) | {name: np.ones((16, 96), np.float32)}
    assert name in refusal(copy_of(FLASH, tmp_path / "copy", tensors))


@pytest.mark.soak
def test_logits_need_no_server():
    assert_logits_match(load(FLASH, dtype="float32"), cases(FLASH)[700])
