"""Every feature of the engine with GLM-4.7-Flash, whose pages have no index keys.

Compiling is what costs, so the tests share one colocated mesh with LayerSplit.
"""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from experiments.damage import WrongPages, editing, overwrite
from experiments.deployment import recording
from glm_jax.config import LATENT
from kvstore.host_pool import LayerwiseLoad
from serving.scheduler.monitor import MonitorRules
from tests.models import FLASH, TOLERANCE, assert_matches, cases, random_prompt
from tests.serving.workers.harness import (
    PAGE,
    as_case,
    cached_tokens,
    colocated_runner,
    decode_runner,
    deploy,
    evict_device_tiers,
    limited,
    prefill_runner,
    together,
)
from tests.serving.workers.test_drafts import assert_plain_drafts
from tests.serving.workers.test_monitor import verdicts
from tests.serving.workers.test_races import race_2
from tests.serving.workers.test_storage import deploy_on

slow = pytest.mark.slow
CASE = cases(FLASH)[130]
CACHED = 128
TRIPS = MonitorRules(window=16, min_accept_length=9)


def runner(**options):
    """The same as one of `test_reference`'s."""
    return colocated_runner(
        FLASH, (2, 2), chunked_prefill_size=32, max_running_requests=4, **options
    )


def with_a_stale_page(runner, computed_wrongly):
    wrong_pages = WrongPages(runner, donor=random_prompt(1, 7 * PAGE + 1))
    edit = overwrite(wrong_pages.get("stale", 2), [LATENT])
    return editing(runner, {(0, 2): edit}, computed_wrongly)


@slow
def test_a_page_has_only_latent_rows_and_each_rank_of_prefill_holds_half_of_its_layers():
    both = runner()
    for role, local_layers in (("prefill", 2), ("decode", 4)):
        pool = both.pools[role]
        assert set(pool.arrays) == {"latent", "latent_checksums"}
        assert len(pool.arrays[LATENT].addressable_data(0)) == local_layers
        assert pool.bytes_per_device == both.sizes[role].pool_bytes


@slow
def test_every_draft_step_matches_the_plain_reference():
    with recording(both := runner()) as steps, deploy(both) as server:
        reply = server.complete(CASE["prompt"], 16, seed=0)
    assert len(steps[0][0][1].drafts) == 3
    assert_plain_drafts(FLASH, CASE["prompt"], reply, steps[0])


@slow
def test_a_layer_waits_for_its_load():
    assert_matches(race_2(LayerwiseLoad, LATENT, prefill=runner(), case=CASE), CASE)


@slow
def test_stored_pages_outlive_a_restart(tmp_path):
    for expected in (0, CACHED):
        with deploy_on(tmp_path, runner()) as server:
            assert_matches(response := server.complete(CASE["prompt"], 4), CASE)
            assert cached_tokens(response) == expected


@slow
def test_checksums_catch_a_page_that_changed():
    both = runner()
    with with_a_stale_page(both, computed_wrongly=False), deploy(both, has_damage=True) as server:
        assert_matches(server.complete(CASE["prompt"], 8, seed=0), CASE)
        assert server.checksum_failures()


@slow
def test_the_audit_catches_a_page_that_was_computed_wrongly():
    both = runner()
    both.config = replace(both.config, monitor=TRIPS)
    with with_a_stale_page(both, computed_wrongly=True), deploy(both) as server:
        assert_matches(server.complete(CASE["prompt"], 32, seed=0), CASE)
        assert verdicts(server) == {"corrupt": 1, "healthy": 1}


@slow
def test_a_full_pool_preempts_and_changes_no_token():
    def ask(index):
        return as_case(server.complete(random_prompt(index, 30), 24, temperature=1, seed=index))

    with deploy(runner()) as server:
        expected = together(ask, range(4))
    with deploy(limited(runner(), pages=6)) as server:
        replies = together(ask, range(4))
        assert server.metric("num_retracted_requests_total", "decode") > 0
    assert [reply["tokens"] for reply in replies] == [reply["tokens"] for reply in expected]


@slow
def test_a_reply_fits_its_schema():
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, None, "two"]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    with deploy(runner()) as server:
        response = server.complete(CASE["prompt"], 64, json_schema=schema, ignore_eos=False)
    jsonschema.validate(json.loads(response.json()["choices"][0]["text"]), schema)


@pytest.mark.soak
def test_rounding_in_bfloat16_with_an_fp8_cache_is_no_corruption():
    both = runner(dtype="bfloat16", kv_cache_dtype="fp8")
    both.config = replace(both.config, monitor=TRIPS)
    with deploy(both) as server:
        for case in cases(FLASH).values():
            server.complete(case["prompt"], 32).raise_for_status()
        assert verdicts(server).keys() == {"healthy"}


@pytest.mark.soak
def test_fp8_pages_give_one_answer_cold_and_from_both_tiers():
    runners = (
        prefill_runner(FLASH, (2, 1), chunked_prefill_size=32, kv_cache_dtype="fp8"),
        decode_runner(FLASH, (1, 2), max_running_requests=1, kv_cache_dtype="fp8"),
    )
    with deploy(*runners) as server:
        cold = as_case(server.complete(CASE["prompt"], 8))
        warm = server.complete(CASE["prompt"], 8)
        evict_device_tiers(server)
        loaded = server.complete(CASE["prompt"], 8)
        assert server.metric("load_back_tokens_total", "prefill") == CACHED
        scored = as_case(server.complete(CASE["prompt"] + CASE["tokens"], 0, echo=True))
    for response in (warm, loaded):
        assert cached_tokens(response) == CACHED
        assert_matches(response, cold)
    errors = np.abs(np.array(scored["logprobs"][-32:]) - CASE["logprobs"])
    assert TOLERANCE < np.median(errors) < 0.1
