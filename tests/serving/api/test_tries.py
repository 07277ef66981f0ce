"""The decisions between a job's tries, with no I/O."""

import pytest

from serving.errors import no_cache, unavailable
from serving.protocol.limits import MAX_SPARE_PREFILLS
from serving.protocol.messages import WorkerInfo
from serving.routing import retries
from serving.routing.job import Caller, Job
from serving.routing.link_errors import Unreachable, broke_off
from serving.routing.pool import WorkerPool
from serving.routing.retries import RetryBudget
from serving.routing.tries import PROGRESS_TOKENS, JobTries
from serving.routing.worker import SUSPECT_SECONDS, WorkerHandle
from tests.serving.api.scripted import Worker


def handle(role, name, **settings):
    worker = WorkerHandle(None, role, name, name, "")
    worker.info = WorkerInfo(**Worker(role).settings | settings)
    return worker


def handles(role, count):
    return [handle(role, f"{role}{number}") for number in range(count)]


class Running:
    """A job, and its present try."""

    def __init__(self, prefills, decodes, max_retries=2, max_tokens=200):
        job = Job(Caller("job"), [1, 2], max_tokens)
        self._tries = JobTries(job, WorkerPool(prefills, decodes), RetryBudget(max_retries))
        self.try_ = self._tries.first_try()
        self.sent = []

    def fail(self, error, new_tokens=0, role="decode"):
        """Returns whether the job goes on."""
        self.sent += [7] * new_tokens
        has_output = new_tokens > 0
        failure = getattr(self.try_.pair, role).note_error(error, has_output)
        self.try_ = self._tries.next_try(self.try_, failure, self.sent, has_output)
        return self.try_ is not None


def test_a_stream_that_makes_progress_has_its_retries_back():
    job = Running(handles("prefill", 1), handles("decode", 2))
    for _ in range(5):
        assert job.fail(broke_off("it"), PROGRESS_TOKENS)
    assert job.try_.request.max_tokens == 200 - 5 * PROGRESS_TOKENS


def test_a_stream_that_crashes_each_worker_after_one_token_is_given_up():
    job = Running(handles("prefill", 1), handles("decode", 8))
    assert [job.fail(broke_off("it"), 1) for _ in range(3)] == [True, True, False]


def test_dead_workers_that_no_poll_has_noticed_cost_no_retry_and_get_no_more_jobs():
    decodes = handles("decode", 4)
    job = Running(handles("prefill", 1), decodes, max_retries=0)
    for _ in range(3):
        assert job.fail(Unreachable("gone"))
    assert [decode for decode in decodes if decode.info] == [job.try_.pair.decode]


def test_a_worker_that_once_refused_the_job_may_take_it_after_a_try_that_ran():
    full, other = handles("decode", 2)
    job = Running(handles("prefill", 1), [full, other])
    assert job.fail(unavailable("full"))
    other.info = None
    assert job.fail(broke_off("it"), 1)
    assert job.try_.pair.decode is full


@pytest.mark.parametrize(("frozen", "reporter"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_silent_worker_is_blamed_for_what_its_partner_reports(monkeypatch, frozen, reporter):
    monkeypatch.setattr(retries, "RESERVE", 0)
    workers = {frozen: handles(frozen, 2), reporter: handles(reporter, 1)}
    job = Running(workers["prefill"], workers["decode"])
    workers[frozen][0]._silent_seconds = SUSPECT_SECONDS + 1
    error = no_cache("no answer") if reporter == "decode" else unavailable("no answer")
    assert job.fail(error, role=reporter)
    assert getattr(job.try_.pair, frozen) is workers[frozen][1]


def test_a_later_try_avoids_a_worker_that_has_fallen_silent():
    decodes = handles("decode", 3)
    job = Running(handles("prefill", 1), decodes)
    decodes[1]._silent_seconds = SUSPECT_SECONDS + 1
    assert job.fail(broke_off("it"), 1)
    assert job.try_.pair.decode is decodes[2]


@pytest.mark.parametrize("settings", [{"fingerprint": "other"}, {"context_length": 5}])
@pytest.mark.parametrize("num_sent", [0, 3])
def test_a_stream_resumes_only_on_the_same_model_and_where_it_fits(settings, num_sent):
    prefills = [handle("prefill", "first"), handle("prefill", "other", **settings)]
    decodes = [handle("decode", "first"), handle("decode", "other", **settings)]
    job = Running(prefills, decodes)
    decodes[0].info = None
    assert job.fail(broke_off("it"), num_sent) == (num_sent == 0)


def test_spare_prefills_are_the_others_that_could_compute_the_whole_reply():
    own, busy, idle, down = handles("prefill", 4)
    busy.dependents.add(print)
    down.info = None
    short = handle("prefill", "short", context_length=201)
    different = handle("prefill", "different", fingerprint="other")
    job = Running([own, busy, idle, down, short, different], handles("decode", 1))
    assert job.try_.request.spare_prefills == (idle.address, busy.address)
    job = Running(handles("prefill", 20), handles("decode", 1))
    assert len(job.try_.request.spare_prefills) == MAX_SPARE_PREFILLS


def test_a_stream_resumes_where_all_of_it_fits_if_it_can():
    decodes = [handle("decode", str(i), context_length=n) for i, n in enumerate([300, 50, 300])]
    job = Running([handle("prefill", "prefill", context_length=300)], decodes)
    assert job.try_.pair.decode is decodes[0]
    assert job.fail(broke_off("it"), 5)
    assert job.try_.request.max_tokens == 195
