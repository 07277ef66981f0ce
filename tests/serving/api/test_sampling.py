"""The sampling options reach the workers, from a request or from the checkpoint."""

import json
import shutil
from dataclasses import replace

import pytest

from serving.protocol.sampling import Penalties
from tests.models import SCRIPTED
from tests.serving.api.apis import APIS
from tests.serving.api.scripted import deploy
from tests.serving.api.test_worker_routes import SGLANG, call

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
OPTIONS = {
    "presence_penalty": 0.5,
    "frequency_penalty": -0.25,
    "repetition_penalty": 1.5,
    "min_p": 0.125,
    "logit_bias": {"7": -100, "8": 0, "9": 2.5},
}
PENALTIES = Penalties(0.5, -0.25, 1.5, min_tokens=3, logit_bias=((7, -100), (9, 2.5)))


async def test_every_api_takes_the_penalties(served):
    await served.complete(**OPTIONS, min_tokens=3)
    for kind in APIS:
        await kind(served.client.base_url).ask("Hi", **OPTIONS, min_tokens=3)
    params = OPTIONS | {"min_new_tokens": 3}
    await call(served.decode, "/generate", SGLANG | {"sampling_params": params})
    seen = [(request.penalties, request.sampling.min_p) for request in served.decode.requests]
    assert seen == [(PENALTIES, 0.125)] * 5

    await served.complete(logit_bias=[], presence_penalty=None)
    assert served.decode.requests[-1].penalties == Penalties()


async def test_the_checkpoint_has_defaults_that_a_request_may_turn_off(tmp_path):
    shutil.copy(f"{SCRIPTED}/tokenizer.json", tmp_path)
    config = {"repetition_penalty": 1.05, "min_p": 0.25, "min_new_tokens": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    defaults = Penalties(repetition=1.05, min_tokens=20)
    async with deploy(model_path=str(tmp_path)) as served:
        for options, penalties, min_p in [
            ({"min_p": None}, defaults, 0.25),
            ({"presence_penalty": 1}, replace(defaults, presence=1), 0.25),
            ({"repetition_penalty": 1, "min_tokens": 0, "min_p": 0}, Penalties(), 0),
        ]:
            await served.complete(**options)
            request = served.decode.requests[-1]
            assert (request.penalties, request.sampling.min_p) == (penalties, min_p)
