"""What transformers computes for the reference checkpoints, through the HTTP API."""

import functools
import itertools
import math

import numpy as np
import pytest

from experiments.deployment import recording
from glm_jax.convert import convert
from tests.models import FLASH, GLM5, GLM52, NVFP4, ODD, cases
from tests.serving.workers.harness import (
    assert_drafts_match,
    check_reference,
    colocated_runner,
    decode_runner,
    deploy,
    evict_device_tiers,
    make_room_for_programs,
    prefill_runner,
    together,
)

slow = pytest.mark.slow
soak = pytest.mark.soak


def setting(
    model, prefill, decode, page, chunk, marks=(), longest=math.inf, is_converted=False, **options
):
    """`prefill` and `decode` are mesh shapes. With no `decode`, both roles share the first mesh."""
    meshes = ["{}x{}".format(*prefill), "{}x{}".format(*decode) if decode else "colocated"]
    name = [model.rpartition("/")[2], *meshes, f"page{page}", f"chunk{chunk}"]
    if options:
        name.append("replicated")
    if is_converted:
        name.append("converted")
    values = (model, is_converted, prefill, decode, page, chunk, longest, options)
    return pytest.param(*values, marks=marks, id="-".join(name))


def every_way_to_serve(model, in_ci):
    """One device or four, separate or colocated, and from the original or the converted files."""
    for way in itertools.product([(1, 1), (2, 2)], [False, True], [False, True]):
        mesh, is_colocated, is_converted = way
        decode = None if is_colocated else mesh
        marks = slow if way == in_ci else soak
        yield setting(model, mesh, decode, 16, 32, marks, is_converted=is_converted)


@pytest.fixture(autouse=True)
def room_for_each_setting():
    make_room_for_programs()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def folder_of(model):
        convert(model, folder := str(tmp_path_factory.mktemp("converted")))
        return folder

    return folder_of


# Each setting compiles its own runners, so CI has only a few, and the soak has the rest.
@pytest.mark.parametrize(
    ("model", "is_converted", "prefill", "decode", "page", "chunk", "longest", "options"),
    [
        setting(GLM52, (1, 1), (1, 1), 16, 128),
        setting(GLM52, (8, 1), (1, 1), 16, 128, soak, longest=300),
        setting(GLM52, (2, 1), (1, 1), 16, 32, soak, longest=300, layer_split=False),
        setting(GLM52, (1, 1), (1, 1), 1, 16, soak, longest=65),
        setting(GLM52, (1, 1), None, 16, 128, slow),
        setting(GLM52, (4, 1), None, 16, 64, soak, longest=300),
        setting(GLM5, (2, 2), None, 64, 30, slow, longest=300),
        setting(GLM5, (1, 1), None, 64, 128, soak),
        setting(GLM5, (4, 1), None, 16, 128, soak),
        setting(GLM52, (2, 2), None, 64, 256, soak),
        setting(GLM52, (2, 1), None, 16, 32, soak, layer_split=False),
        setting(ODD, (2, 3), None, 7, 23, soak),
        setting(GLM5, (4, 1), (2, 2), 64, 50, soak),
        setting(ODD, (2, 3), (3, 1), 7, 23, soak),
        setting(GLM5, (1, 1), (1, 1), 5, 13, soak),
        setting(GLM5, (1, 1), (1, 1), 64, 2048, soak),
        setting(GLM5, (8, 1), (1, 1), 16, 128, soak),
        setting(GLM52, (4, 1), (2, 2), 64, 256, soak),
        setting(GLM52, (2, 4), (4, 1), 16, 32, soak),
        *(setting(GLM52, (cp, 1), (1, 1), 16, 16 * cp, soak) for cp in (2, 4)),
        *(setting(GLM52, (cp, 1), (1, 1), 16, 16 * cp, soak, layer_split=False) for cp in (4, 8)),
        *every_way_to_serve(FLASH, in_ci=((2, 2), True, False)),
        *every_way_to_serve(NVFP4, in_ci=((1, 1), False, True)),
        setting(FLASH, (4, 1), None, 64, 256, soak),
        setting(FLASH, (8, 1), (4, 2), 7, 128, soak),
    ],
)
def test_every_expected_token_and_draft_alone_batched_and_from_both_tiers(
    model, is_converted, prefill, decode, page, chunk, longest, options, converted
):
    path = converted(model) if is_converted else model
    # Every size of batch is one more program. The runners that other tests share have them all.
    decode_mesh = decode or prefill
    is_shared = (model, decode_mesh, page) == (GLM52, (1, 1), 16)
    batch = {} if is_shared else {"max_running_requests": 2 * decode_mesh[0]}
    options = options | {"page_size": page, "chunked_prefill_size": chunk}
    if decode:
        runners = (
            prefill_runner(path, prefill, **options),
            decode_runner(path, decode, page_size=page, **batch),
        )
    else:
        runners = (colocated_runner(path, prefill, **options, **batch),) * 2
    reusable = [(length - 1) // page * page for length in cases(model, longest)]

    def check(batched):
        steps.clear()
        cached = check_reference(server, model, batched, longest)
        for length, case in cases(model, longest).items():
            if "drafts" in case:
                assert_drafts_match(steps[length], case)
        return cached

    with recording(runners[1]) as steps, deploy(*runners) as server:
        assert not any(check(batched=False))
        server.http.post("/flush_cache").raise_for_status()
        assert not any(check(batched=True))

        for tree in server.decode.scheduler.trees:
            server.on_loop(tree.flush)
        assert check(batched=True) == reusable
        assert server.metric("load_back_tokens_total", "prefill") == 0

        evict_device_tiers(server)
        assert check(batched=True) == reusable
        assert server.metric("load_back_tokens_total", "prefill") == sum(reusable)
        assert server.metric("compilations_after_ready_total", "decode") == 0


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(GLM5, marks=soak),
        pytest.param(GLM52, marks=slow),
        pytest.param(FLASH, marks=soak),
    ],
    ids=["glm5-mini", "glm52-mini-fp8", "glm47-flash-mini"],
)
def test_bfloat16_is_within_twice_the_error_of_transformers(model):
    def errors(case):
        """Scored on the expected tokens, so that one that flips does not change the rest."""
        reply = server.complete(case["prompt"] + case["tokens"], 0, echo=True).json()["choices"][0]
        return np.abs(np.array(reply["logprobs"]["token_logprobs"][-32:]) - case["logprobs"])

    def decoded_errors(case):
        reply = server.complete(case["prompt"], 32).json()["choices"][0]
        same = np.cumprod(np.equal(reply["token_ids"], case["tokens"])) == 1
        return np.abs(np.array(reply["logprobs"]["token_logprobs"]) - case["logprobs"])[same]

    runners = (
        prefill_runner(model, dtype="bfloat16", chunked_prefill_size=16),
        decode_runner(model, dtype="bfloat16", max_running_requests=2),
    )
    with deploy(*runners) as server:
        for measure in (errors, decoded_errors):
            median = np.median(np.concatenate(together(measure, list(cases(model).values()))))
            assert median <= 2 * 0.03
