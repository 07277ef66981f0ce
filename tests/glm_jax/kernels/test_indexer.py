import jax
import numpy as np
import pytest

from glm_jax.checkpoint.load import load
from glm_jax.kernels import trials
from tests.glm_jax.kernels.versions import GLM, TWO_CORES, in_order, slow, versions
from tests.models import GLM5

K = GLM.index_topk


def expected(queries, weights, keys, batch, k):
    chosen = np.full((len(queries), k), -1)
    tile_queries = batch.positions.shape[1]
    for token, position in enumerate(np.ravel(batch.positions)):
        visible_keys = in_order(keys, batch, token // tile_queries)[: position + 1]
        products = np.asarray(queries[token], np.float64) @ visible_keys.T
        scores = np.asarray(weights[token]) @ np.maximum(products, 0)
        chosen[token, : position + 1] = np.argsort(-scores, kind="stable")[:k]
    return np.sort(chosen)


def check(kernels, lengths, tile_queries, page_size=64, config=GLM, weight_changes=(np.asarray,)):
    trial = trials.selection(config, config.page_layout(page_size), lengths, tile_queries)
    queries, weights, keys, batch = trial.arguments
    program = trial.program(kernels)
    for change in weight_changes:
        arguments = queries, change(weights), keys, batch
        np.testing.assert_array_equal(
            np.sort(program(*arguments)), expected(*arguments, config.index_topk)
        )


@versions()
def test_exactly_the_best_positions_are_chosen_on_both_sides_of_k(kernels):
    """The first tile's queries have k - 1, k and k + 1 tokens.

    The last two tiles are part padding and all padding.
    """
    check(kernels, [K + 1, 2 * K + 1, K, 1, 0], 3)


@pytest.mark.slow
@versions()
def test_negative_scores_beat_the_future_and_equal_scores_go_to_the_lower_position(kernels):
    changes = [lambda weights: -np.abs(weights) - 1, np.zeros_like]
    check(kernels, [700], 2, 256, GLM.replace(index_topk=128), changes)


def test_the_models_indexer_rotates_interleaved_pairs_of_its_first_dimensions():
    """Up to k tokens every position is chosen, so another rotation shows only past that."""
    model = load(GLM5, dtype="float32")
    rng = np.random.default_rng(0)
    config = model.config
    length = 4 * config.index_topk
    x = rng.standard_normal((length, config.hidden_size), np.float32)
    latent = rng.standard_normal((length, config.q_lora_rank), np.float32)
    layout = config.page_layout(16)
    batch = trials.batch_of([length], length, 16)

    @jax.jit
    def choose(indexer):
        keys = trials.stored(layout, layout.parts[1], batch, indexer.rows(x, 0, batch)[None])
        return indexer(x, latent, 0, keys, batch)

    def rotated(vectors):
        half = config.qk_rope_head_dim // 2
        frequencies = config.rope_theta ** (-np.arange(half) / half)
        turns = np.exp(1j * np.arange(length)[:, None, None] * frequencies)
        pairs = np.ascontiguousarray(vectors[..., : 2 * half]).view(np.complex128) * turns
        return np.concatenate([pairs.view(np.float64), vectors[..., 2 * half :]], -1)

    def weight(name):
        return np.asarray(getattr(model.decoder_layer.indexer, name).arrays[0], np.float64)[0]

    keys = x @ weight("key").T
    keys = (keys - keys.mean(1, keepdims=True)) / np.sqrt(keys.var(1, keepdims=True) + 1e-6)
    keys = rotated((keys * weight("key_gain") + weight("key_bias"))[:, None])[:, 0]
    queries = rotated((latent @ weight("query").T).reshape(length, config.index_n_heads, -1))
    scores = np.einsum("th,ths->ts", x @ weight("head_weights").T, np.maximum(queries @ keys.T, 0))
    for position, chosen in enumerate(np.asarray(choose(model.decoder_layer.indexer))):
        best = np.argsort(-scores[position, : position + 1])[: config.index_topk]
        assert set(chosen) - {-1} == set(best)


@slow
@versions(two_cores=TWO_CORES)
@pytest.mark.parametrize(
    ("lengths", "tile_queries", "page_size", "dtype"),
    [
        (
            [K - 1, K, K + 1, K + 63, K + 64, K + 65, 2 * K - 1, 2 * K, 2 * K + 1, 4 * K, 0],
            1,
            64,
            "bfloat16",
        ),
        # Across a span of the XLA version, and a chunk of the TPU's.
        ([8 * K + 3, K + 2], 6, 512, "bfloat16"),
        ([K + 8, 5], 16, 16, "float32"),
    ],
)
def test_every_edge_of_a_page_or_a_block(kernels, lengths, tile_queries, page_size, dtype):
    check(kernels, lengths, tile_queries, page_size, GLM.replace(dtype=dtype))
