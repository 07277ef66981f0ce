import itertools
from types import SimpleNamespace

import pytest

from serving.connections import IDLE_SECONDS, UNREAD_SECONDS, Activity

RUNNING = SimpleNamespace(response_complete=False)
ENDED = SimpleNamespace(response_complete=True)


def seconds_until_closed(states):
    """`states` has the connection's request and its unsent bytes, at each second."""
    activity = Activity()
    for second, (request, unsent) in enumerate(itertools.islice(states, 1000), 1):
        transport = SimpleNamespace(get_write_buffer_size=lambda unsent=unsent: unsent)
        activity.observe(SimpleNamespace(cycle=request, transport=transport))
        if activity.has_stalled:
            return second
    return None


@pytest.mark.parametrize(
    ("states", "seconds"),
    [
        pytest.param(itertools.repeat((None, 0)), IDLE_SECONDS, id="never sends"),
        pytest.param(itertools.repeat((RUNNING, 9)), UNREAD_SECONDS, id="never reads"),
        pytest.param(
            ((RUNNING, n) for n in itertools.count(1)),
            UNREAD_SECONDS,
            id="never reads a growing stream",
        ),
        pytest.param(itertools.repeat((RUNNING, 0)), None, id="waits for a long prefill"),
        pytest.param(((ENDED, 100 - n // 30) for n in itertools.count()), None, id="reads slowly"),
        pytest.param(
            ((SimpleNamespace(**vars(ENDED)), 0) for _ in itertools.count()),
            None,
            id="many quick requests",
        ),
    ],
)
def test_only_a_client_that_has_stopped_is_cut_off(states, seconds):
    assert seconds_until_closed(states) == seconds
