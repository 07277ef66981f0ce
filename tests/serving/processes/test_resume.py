"""A stream on real processes outlives its decode workers."""

import re
import signal

import pytest

from experiments.client import Client, wait_until
from tests.models import GLM52
from tests.serving.processes.conftest import PATIENCE


def tokens_of(events):
    return [token for event in events for c in event["choices"] for token in c["token_ids"]]


@pytest.mark.soak
def test_a_sampled_stream_is_the_same_after_a_kill_and_after_a_drains_deadline(launch):
    prefill = launch.worker("serving.prefill")
    decodes = [launch.worker("serving.decode", drain_timeout=0)]
    decodes[0].ready()  # So that the others find their programs compiled.
    decodes += [launch.worker("serving.decode", drain_timeout=0) for _ in range(2)]
    direct = {decode: Client(decode.ready()) for decode in decodes}
    urls = [client.url for client in direct.values()]
    gateway = launch("serving.gateway", model_path=GLM52, prefill=prefill.ready(), decode=urls)
    client = Client(gateway.ready())
    wait_until(lambda: client.metric("num_usable_workers", "gateway") == 4, PATIENCE)

    def stream():
        steering = {"regex": "(.{5}, )+", "frequency_penalty": 0.3, "repetition_penalty": 1.2}
        return client.stream([1, 2, 3], 500, temperature=1, seed=5, **steering)

    *expected, _ = stream()
    for number in (signal.SIGKILL, signal.SIGTERM):
        events = stream()
        first = next(events)
        [busy] = [one for one in direct if direct[one].metric("num_running_reqs", "decode")]
        busy.signal(number)
        del direct[busy]
        *rest, last = events
        assert tokens_of([first, *rest]) == tokens_of(expected)
        assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (3, 500)
    assert busy.popen.wait(PATIENCE) == 0
    causes = re.findall(r"resumes after \d+ tokens: the decode worker at \S+ (.*)", gateway.output)
    assert (causes[0], causes[-1]) == ("broke off its reply", "is draining")
