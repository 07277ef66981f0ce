"""A reply that is ended early has its pages checked, as one that ends by itself does."""

import itertools

import jax
import numpy as np
import pytest

from serving.scheduler.commands import DecodeStep
from serving.scheduler.decode import STEPS_AT_ONCE
from tests.models import GLM52, cases
from tests.serving.workers.harness import decode_runner, deploy
from tests.serving.workers.test_operations import before_each

PROMPT = cases(GLM52)[65]["prompt"]


def flip_lowest_bits(decode):
    """It changes the pages too little to change a token."""
    pool = decode.pools["decode"]
    name = pool.layout.parts[0].name
    array = pool.arrays[name]
    flipped = (np.asarray(array).view(np.int32) ^ 1).view(array.dtype)
    pool.arrays[name] = jax.device_put(flipped, array.sharding)


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("ending", ["stop string", "drain"])
def test_a_stream_that_is_ended_early_is_told_of_damage(ending, is_damaged):
    decode = decode_runner()
    steps = None

    def before_step():
        # This is the first step that must wait for another's tokens to be sent.
        if steps is None or next(steps) != STEPS_AT_ONCE:
            return
        if is_damaged:
            flip_lowest_bits(decode)
        if ending == "drain":
            server.on_loop(server.decode.cut_off_requests)

    before_each(decode, DecodeStep, before_step)
    with deploy(decode=decode, has_damage=is_damaged) as server:
        text = server.complete(PROMPT, 32).json()["choices"][0]["text"]
        steps = itertools.count()
        stop = [text[-8:-2]] if ending == "stop string" else []
        *_, last = server.stream(PROMPT, 1000, stop=stop, stream_options={})
        if is_damaged:
            assert last["error"]["code"] == "corrupt_cache"
        elif ending == "drain":
            assert last["error"]["code"] == "draining"  # It has no other worker to resume on.
        else:
            assert last["choices"][0]["matched_stop"] == stop[0]
        assert server.metric("generation_tokens_total", "decode") < 1000
