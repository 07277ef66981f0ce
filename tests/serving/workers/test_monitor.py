"""Audits on the bundled model, whose drafts mean something."""

from dataclasses import replace

import pytest

from experiments.client import wait_until
from experiments.damage import damaging
from experiments.tiny.exams import Exams
from glm_jax.checkpoint.files import BUNDLED
from kvstore.lineage import Invalidation
from serving.scheduler.handoff import Purge
from serving.scheduler.monitor import MonitorRules
from tests.serving.workers.harness import (
    PAGE,
    as_case,
    cached_tokens,
    colocated_runner,
    decode_runner,
    deploy,
    evict_device_tiers,
    is_idle,
    prefill_runner,
)

slow = pytest.mark.slow
soak = pytest.mark.soak
ALWAYS = MonitorRules(min_accept_length=9)


@pytest.fixture(scope="module")
def exam():
    return Exams().make("copy", 1, 160)


def runners(rules, prefill_mesh=(1, 1), decode_mesh=(1, 1), colocate=False, **options):
    options |= {"model": BUNDLED, "dtype": "bfloat16"}
    chunk = {"chunked_prefill_size": 32}
    batch = {"max_running_requests": decode_mesh[0]}
    if colocate:
        decode = colocated_runner(mesh=decode_mesh, **chunk, **batch, **options)
        prefill = decode
    else:
        decode = decode_runner(mesh=decode_mesh, **batch, **options)
        prefill = prefill_runner(mesh=prefill_mesh, **chunk, **options)
    decode.config = replace(decode.config, monitor=rules)
    return prefill, decode


def ask(server, exam):
    return server.complete(exam.prompt, len(exam.reply) + 20, seed=0)


def says(response, exam):
    return as_case(response)["tokens"][: len(exam.reply)] == exam.reply


def verdicts(server):
    names = ("healthy", "damaged", "corrupt", "corrupt_drafts", "failed", "skipped")
    return {
        name: count
        for name in names
        if (count := server.metric("monitor_trips_total", "decode", verdict=name))
    }


ON_MESHES = {"decode_mesh": (2, 2), "kv_cache_dtype": "fp8"}
SETTINGS = [
    pytest.param({}, id="plain", marks=slow),
    pytest.param(ON_MESHES | {"colocate": True}, id="colocated with an fp8 cache", marks=soak),
    pytest.param(ON_MESHES | {"prefill_mesh": (2, 1)}, id="an fp8 cache on meshes", marks=soak),
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_an_audit_of_healthy_pages_changes_nothing_and_compiles_nothing(exam, settings):
    with deploy(*runners(ALWAYS, **settings)) as server:
        assert says(ask(server, exam), exam) and verdicts(server) == {"healthy": 1}
        assert server.metric("compilations_after_ready_total", "decode") == 0
        assert cached_tokens(ask(server, exam)) == (len(exam.prompt) - 1) // PAGE * PAGE


@slow
def test_unwatched_damage_gives_a_wrong_answer_and_stays_in_the_cache(exam):
    prefill, decode = runners(MonitorRules(audits_per_minute=0))
    with damaging(prefill, "zeroed", {0: range(3, 6)}), deploy(prefill, decode) as server:
        assert not says(ask(server, exam), exam)
        evict_device_tiers(server)
        assert not says(ask(server, exam), exam)


@slow
def test_damage_that_another_decode_worker_has_found_is_not_answered_from_again(exam):
    prefill, decode = runners(MonitorRules(audits_per_minute=0))
    with damaging(prefill, "zeroed", {0: range(3, 6)}), deploy(prefill, decode) as server:
        assert not says(ask(server, exam), exam)
        tree = server.prefill.scheduler.tree
        (computation,) = tree.lineage(next(iter(tree._shared))).spans
        purge = Purge(1, (Invalidation(computation, 3, corrupt=True),))
        server.on_loop(lambda: server.prefill.scheduler.receive(server.decode_url, purge))
        response = ask(server, exam)
        assert says(response, exam) and cached_tokens(response) == 3 * PAGE
        # The gateway had nothing to retry.
        assert server.metric("num_requests_total", "decode") == 2


@pytest.mark.parametrize("kind", ["zeroed", "stale"])
@pytest.mark.parametrize("settings", SETTINGS)
def test_corruption_is_retried_to_the_right_answer_and_its_pages_leave_every_tier(
    exam, settings, kind
):
    prefill, decode = runners(ALWAYS, **settings)
    with damaging(prefill, kind, {0: range(3, 6)}), deploy(prefill, decode) as server:
        response = ask(server, exam)
        assert says(response, exam) and verdicts(server) == {"corrupt": 1, "healthy": 1}
        wait_until(lambda: is_idle(server))
        assert says(ask(server, exam), exam)
        evict_device_tiers(server)
        assert says(ask(server, exam), exam) and verdicts(server) == {"corrupt": 1, "healthy": 3}


@slow
def test_a_stream_that_has_begun_ends_with_an_error_and_the_clients_retry_is_right(exam):
    prefill, decode = runners(ALWAYS)
    with damaging(prefill, "zeroed", {0: range(3, 6)}), deploy(prefill, decode) as server:
        *_, last = server.stream(exam.prompt, len(exam.reply), seed=0)
        assert "corrupt" in last["error"]["message"]
        response = ask(server, exam)
        assert says(response, exam) and cached_tokens(response) == 3 * PAGE


@slow
def test_wrong_mtp_rows_cost_the_pages_and_not_the_request(exam):
    prefill, decode = runners(ALWAYS)
    with (
        damaging(prefill, "zeroed", {0: range(3, 6)}, layers=slice(-1, None)),
        deploy(prefill, decode) as server,
    ):
        assert says(ask(server, exam), exam) and verdicts(server) == {"corrupt_drafts": 1}
        assert server.metric("num_requests_total", "decode") == 1
        assert says(ask(server, exam), exam) and verdicts(server) == {
            "corrupt_drafts": 1,
            "healthy": 1,
        }
