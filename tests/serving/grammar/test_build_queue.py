import threading

import pytest

from serving.errors import RequestError, invalid
from serving.grammar.build_queue import MAX_BUILDS, BuildQueue, StillBuilding, without_waiting

pytestmark = pytest.mark.timeout(60)


def start(queue, key, write):
    with pytest.raises(StillBuilding) as caught:
        without_waiting(lambda: queue.grammar(key, write))
    return caught.value.build


def unexpected():
    return "built again"


def test_a_full_queue_refuses_only_new_grammars():
    queue = BuildQueue()
    queue.grammar(b"cached", lambda: "first")
    release = threading.Event()
    builds = [start(queue, bytes([n]), lambda: str(release.wait())) for n in range(MAX_BUILDS)]
    try:
        assert start(queue, bytes([0]), unexpected) is builds[0]
        assert not builds[-1].cancel()
        assert queue.grammar(b"cached", unexpected) == "first"
        with pytest.raises(RequestError) as caught:
            without_waiting(lambda: queue.grammar(b"new", unexpected))
        assert caught.value.status == 503
    finally:
        release.set()
    assert {build.result().grammar() for build in builds} == {"True"}
    assert queue.grammar(b"new", lambda: "room") == "room"


def test_a_refusal_is_remembered():
    def refuse():
        raise invalid("no", "schema")

    queue = BuildQueue()
    for write in (refuse, unexpected):
        with pytest.raises(RequestError, match="no") as caught:
            queue.grammar(b"key", write)
        assert (caught.value.status, caught.value.param) == (400, "schema")


def test_a_crash_reaches_the_caller_and_is_not_remembered():
    queue = BuildQueue()
    with pytest.raises(RuntimeError, match="building a grammar failed"):
        queue.grammar(b"key", lambda: 1 / 0)
    assert queue.grammar(b"key", lambda: "second") == "second"


def test_the_least_recently_used_grammar_goes_when_the_bytes_run_out():
    queue = BuildQueue(cache_bytes=25_000)
    for key in (b"a", b"b", b"c"):
        queue.grammar(key, lambda: "x" * 10_000)
        queue.grammar(b"a", unexpected)
    assert [key for key in (b"a", b"b", b"c") if queue.grammar(key, unexpected)[0] == "b"] == [b"b"]
