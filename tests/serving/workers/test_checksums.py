"""Damaged pages on the real model: no reply is a wrong success, and each check is needed."""

import contextlib
import itertools
from dataclasses import replace

import pytest

from experiments.damage import WrongPages, overwrite
from experiments.page_edits import edited_parcel
from experiments.trials.bench import make_planner, open_bench
from experiments.trials.plans import FAULTS, TARGETS, Planner
from experiments.trials.questions import Question, Reply
from experiments.unsafe import without_checks
from serving.scheduler import checks
from serving.scheduler.commands import Compare
from serving.scheduler.monitor import MonitorRules
from sharding.layer_split import LayerSplit
from tests.experiments.commands import run
from tests.models import GLM52, cases, random_prompt
from tests.serving.workers.harness import PAGE, decode_runner, deploy, prefill_runner
from tests.serving.workers.test_monitor import runners, verdicts

slow = pytest.mark.slow
soak = pytest.mark.soak
CASE = cases(GLM52)[65]
QUESTION = Question(
    "/v1/completions",
    {"prompt": CASE["prompt"], "temperature": 0, "ignore_eos": True, "return_token_ids": True},
    CASE["prompt"],
    Reply(CASE["tokens"], finish_reason="length"),
    extra_tokens=0,
)
STALE = FAULTS.index("stale page")
TRIPS_ONCE = MonitorRules(window=16, min_accept_length=9)
COUNTED_AS = {
    "prefill's pool": "prefill device",
    "decode's pool": "decode device",
    "host tier": "prefill host",
    "storage": "prefill storage",
    "parcel": "decode transfer",
}


@pytest.fixture(scope="module")
def planner():
    """For the reference model, whose random weights make nearly any damage show."""
    prefill = prefill_runner()
    wrong_pages = WrongPages(prefill, donor=random_prompt(1, 7 * PAGE + 1))
    return Planner(prefill.pools["prefill"].layout, {"stop token": [QUESTION]}, wrong_pages)


def each_fault_and_target(planner, place):
    targets = itertools.cycle(TARGETS[place])
    return [planner.plan(place, number, next(targets)) for number in range(len(FAULTS))]


@pytest.mark.parametrize("place", TARGETS)
def test_damage_is_a_pause_unless_a_token_came_from_it(planner, place, tmp_path):
    store = tmp_path if place == "storage" else None
    with open_bench(prefill_runner(), decode_runner(), store) as bench:
        results = bench.run(each_fault_and_target(planner, place))
        # Prefill never reads a prompt's last page again, so only decode can find it damaged.
        num_partial = sum(1 for result in results if result.trial.target == "partial page")
        assert bench.server.checksum_failures()[COUNTED_AS[place]] >= len(results) - num_partial
    for result in results:
        trial = result.trial
        expected = "pause"
        if place == "decode's pool" and not trial.is_cached:
            expected = "error" if trial.is_streamed else "retry"
        assert result.outcome == expected and result.next_is_right, trial


def stale_page(planner, place, target, **changes):
    return replace(planner.plan(place, STALE, target), **{"is_streamed": False} | changes)


def with_and_without(check, trial, prepare=lambda server: None):
    results = []
    for setting in (contextlib.nullcontext(), without_checks(check)):
        with setting, open_bench(prefill_runner(), decode_runner()) as bench:
            prepare(bench.server)
            results += bench.run([trial])
    return results


def test_only_prefills_check_sees_a_page_that_decode_has_its_own_copy_of(planner):
    """Decode never reads that page. It reads the rows that prefill has computed from it."""

    def magnify(page):
        page["latent"] *= 100

    trial = stale_page(planner, "prefill's pool", "cached prompt", decode_has_copy=True)
    trial = replace(trial, edit=magnify, question=QUESTION.continued(PAGE - 2))
    assert [result.outcome for result in with_and_without("step", trial)] == ["pause", "wrong"]


@pytest.mark.parametrize(
    ("check", "place", "target"),
    [("hit", "decode's pool", "cached prompt"), ("arrival", "parcel", "running prompt")],
)
def test_without_the_checks_before_its_first_step_a_stream_gets_wrong_text(
    planner, check, place, target
):
    checked, unchecked = with_and_without(
        check, stale_page(planner, place, target, is_streamed=True)
    )
    assert checked.outcome == "pause"
    assert unchecked.outcome == "error" and unchecked.has_wrong_tokens


def early_in_the_reply(planner):
    rows = len(CASE["prompt"]) + 1
    return stale_page(planner, "decode's pool", "running prompt", rows_before_damage=rows)


def test_only_the_last_check_sees_damage_in_mid_reply(planner):
    results = with_and_without("end", early_in_the_reply(planner))
    assert [result.outcome for result in results] == ["retry", "wrong"]


@slow
def test_a_long_stream_is_stopped_soon_after_its_damage(planner, monkeypatch):
    monkeypatch.setattr(checks, "CHECK_INTERVAL", 8)
    trial = replace(early_in_the_reply(planner), is_streamed=True)
    checked, unchecked = with_and_without("running", trial)
    assert checked.outcome == unchecked.outcome == "error"
    assert len(checked.reply.tokens) < len(unchecked.reply.tokens) - 8


def test_a_preemption_does_not_hide_the_pages_that_earlier_tokens_came_from(planner):
    def preempt_in_mid_reply(server):
        scheduler = server.decode.scheduler
        select = scheduler._select_requests

        def preempt_and_select(rank):
            for request in list(scheduler.running[rank]):
                if len(request.tokens) > len(CASE["prompt"]) + 16 and not request.preempted:
                    scheduler._preempt(request)
            return select(rank)

        scheduler._select_requests = preempt_and_select

    results = with_and_without("preemption", early_in_the_reply(planner), preempt_in_mid_reply)
    assert [result.outcome for result in results] == ["retry", "wrong"]


def auditing_decode_runner():
    decode = decode_runner()
    decode.config = replace(decode.config, monitor=TRIPS_ONCE)
    return decode


@slow
@pytest.mark.parametrize(("checks_out", "verdict"), [((), "damaged"), (("trip",), "corrupt")])
def test_a_trip_blames_one_copy_for_its_damage_and_not_the_computation(
    planner, checks_out, verdict
):
    with (
        without_checks(*checks_out),
        open_bench(prefill_runner(), auditing_decode_runner()) as bench,
    ):
        (result,) = bench.run([early_in_the_reply(planner)])
        assert result.outcome == "retry" and result.next_is_right
        assert verdicts(bench.server) == {verdict: 1, "healthy": 2}


@slow
@pytest.mark.parametrize(
    ("checks_out", "expected"),
    [((), {"healthy": 1}), (("audit",), {"corrupt": 1, "healthy": 1})],
)
def test_an_audits_damaged_parcel_does_not_condemn_a_healthy_request(planner, checks_out, expected):
    decode = auditing_decode_runner()
    edits = [stale_page(planner, "parcel", "running prompt").edit]
    staged = decode.decode_executor._parcels._importer._staged
    run = decode.run

    def damage_and_run(command):
        if isinstance(command, Compare) and edits:
            staged[command.parcel] = edited_parcel(
                staged[command.parcel], planner.layout, LayerSplit(), 0, 0, edits.pop()
            )
        return run(command)

    decode.run = damage_and_run
    with without_checks(*checks_out), deploy(decode=decode, has_damage=True) as server:
        assert QUESTION.ask(server) == QUESTION.answer
        assert verdicts(server) == expected
        assert server.checksum_failures() == ({} if checks_out else {"decode transfer": 1})


@slow
@pytest.mark.parametrize("ending", ["stop string", "tool call"])
def test_a_reply_that_the_gateway_ends_or_parses_waits_for_the_last_check(ending):
    pair = runners(MonitorRules())
    planner = make_planner(*pair, num_questions=1)
    planned = planner.plan("decode's pool", STALE, "running prompt", ending)
    trials = []
    for page in range(len(planned.question.prompt) // PAGE):
        stale = planner.wrong_pages.get("stale", page)
        trial = replace(planned, number=page, page=page, edit=overwrite(stale, list(stale)))
        trials.append(replace(trial, rows_before_damage=0, is_streamed=page % 2 == 0))
    with open_bench(*pair) as bench:
        assert {result.outcome for result in bench.run(trials)} == {"retry", "error"}
    with without_checks("end"), open_bench(*pair) as bench:
        wrong_replies = [result.reply for result in bench.run(trials) if result.outcome == "wrong"]
    finish_reason = "stop" if ending == "stop string" else "tool_calls"
    assert any(reply.finish_reason == finish_reason for reply in wrong_replies)


ON_MESHES = {"decode_mesh": (2, 2), "kv_cache_dtype": "fp8"}
SHAPES = [
    pytest.param({}, id="bfloat16", marks=slow),
    pytest.param(ON_MESHES | {"colocate": True}, id="colocated, 2 x 2, fp8 cache", marks=soak),
    pytest.param(ON_MESHES | {"prefill_mesh": (2, 1)}, id="cp 2, dp 2, tp 2, fp8", marks=soak),
    pytest.param({"prefill_mesh": (2, 2), "layer_split": False}, id="no LayerSplit", marks=soak),
]


@pytest.mark.parametrize("settings", SHAPES)
def test_damage_on_any_one_device_is_caught_and_healthy_pages_raise_no_alarm(settings, tmp_path):
    pair = runners(MonitorRules(), **settings)
    planner = make_planner(*pair, num_questions=1)
    with deploy(*pair) as server:
        for (question,) in [*planner.questions.values()] * 2:
            assert question.ask(server) == question.answer
    with open_bench(*pair, tmp_path) as bench:
        results = []
        for place in TARGETS:
            # One at a time, or a request might go to the rank that does not have its damaged page.
            for trial in each_fault_and_target(planner, place):
                results += bench.run([trial])
        assert set(bench.server.checksum_failures()) == set(COUNTED_AS.values())
    for result in results:
        trial = result.trial
        allowed = {"pause", "retry", "error", "harmless"}
        if trial.place == "prefill's pool" and not trial.is_cached:
            allowed.add("unnoticed")  # The parcel may come from a device with a good copy.
        assert result.outcome in allowed and result.next_is_right, trial


@soak
def test_a_thousand_trials_in_each_place_give_no_wrong_reply(tmp_path):
    results = run("checksum_trials", tmp_path)
    for summary in results["with checksums"].values():
        assert sum(summary["outcomes"].values()) == 1000
        assert set(summary["outcomes"]) <= {"pause", "retry", "error", "harmless"}
        assert not summary["next_request_not_right"]
    assert all(summary["outcomes"]["wrong"] for summary in results["without checksums"].values())
