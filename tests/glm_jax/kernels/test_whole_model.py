"""A reference checkpoint on the Pallas kernels alone, interpreted, against transformers."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from glm_jax.checkpoint.load import load
from kvstore.host_tier import PageCopy
from kvstore.pool import DevicePool
from serving.executor.decode import DecodeExecutor
from serving.executor.prefill import PrefillExecutor
from serving.executor.sizing import Machine, SizeOptions, size
from serving.protocol.sampling import Sampling
from serving.scheduler.commands import Chunk, DecodeRow, DecodeStart, DecodeStep, PrefillStep
from sharding.mesh import make_mesh
from tests.glm_jax.kernels.versions import PALLAS
from tests.models import GLM52, TOLERANCE, cases


@pytest.mark.slow
def test_prefill_in_two_chunks_and_then_decode_give_the_expected_tokens():
    case = cases(GLM52)[65]
    mesh = make_mesh()
    kernels = replace(PALLAS, masked_limit=48)  # So both kinds of attention run.
    model = load(GLM52, dtype="float32").using(kernels)
    options = SizeOptions(16, 128, 128, 48, 1, 0, speculative_num_steps=2)
    pages = (5, 1, 7, 0, 3)
    prompt = tuple(case["prompt"])

    def executor(kind, role):
        sizes = size(role, model.config, 1, 1, options, Machine(1 << 34, needs_packed_rows=True))
        pool = DevicePool(sizes.layout, sizes.split, mesh, sizes.pages)
        return kind(model, pool, sizes, 384, None)

    prefill = executor(PrefillExecutor, "prefill")
    decode = executor(DecodeExecutor, "decode")
    first_chunk = Chunk(prompt[:40], 0, pages[:3], Sampling(), prompt[40])
    last_chunk = Chunk(prompt[40:], 40, pages, Sampling())
    prefill.run(PrefillStep((first_chunk,), PageCopy())).result()
    (tokens,) = prefill.run(PrefillStep((last_chunk,), PageCopy())).result()
    decode.pool.arrays = jax.block_until_ready(prefill.pool.arrays)
    start = DecodeStart(tokens[0].id, 65, tokens[0].state)
    drafts = {}
    while len(tokens) < 3:
        ((step,),) = decode.run(
            DecodeStep(((DecodeRow(0, 80, Sampling(), pages, 0, start),),))
        ).result()
        drafts[len(tokens) - 1] = step.drafts[0]
        tokens = [*tokens, *step.tokens]
        start = None
    for found, expected in (
        (dict(enumerate(tokens)), ("tokens", "logprobs")),
        (drafts, ("drafts", "draft_logprobs")),
    ):
        ids, logprobs = ([case[name][i] for i in found] for name in expected)
        assert [token.id for token in found.values()] == ids
        np.testing.assert_allclose(
            [token.logprob for token in found.values()], logprobs, rtol=0, atol=TOLERANCE
        )
