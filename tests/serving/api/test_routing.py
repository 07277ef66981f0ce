import random
from collections import Counter

import pytest

from serving.protocol.messages import WorkerInfo
from serving.routing import affinity
from serving.routing.job import Caller, Job
from serving.routing.pool import SLACK, WorkerPool
from serving.routing.worker import WorkerHandle
from tests.serving.api import scripted
from tests.serving.api.apis import APIS

SYSTEM = list(range(500))


def usable_worker(role):
    worker = WorkerHandle(None, role, name=role, address="", tokenizer="")
    worker.info = WorkerInfo(**scripted.Worker(role, context_length=10**6).settings)
    return worker


@pytest.fixture
def pool():
    prefill = [usable_worker("prefill") for _ in range(3)]
    decode = [usable_worker("decode") for _ in range(3)]
    return WorkerPool(prefill, decode)


def route(pool, prompt, key="", session="", **fields):
    job = Job(Caller("id", key, session), prompt, max_tokens=128, **fields)
    return pool.pick(job, pool.fitting(job))


def test_conversations_with_one_system_prompt_spread_and_each_stays_with_its_cache(pool):
    prompts = [[*SYSTEM, number, 1, 2] for number in range(12)]
    homes = [route(pool, prompt) for prompt in prompts]
    assert set(Counter(worker for home in homes for worker in home.workers).values()) == {4}
    for number in random.Random(0).choices(range(12), k=60):
        prompts[number][-1:] = [
            3,
            4,
            5,
            1,
            2,
        ]  # The token that opened the reply need not come back.
        assert route(pool, prompts[number]) == homes[number]


def test_a_session_holds_a_conversation_whose_history_was_rewritten_but_not_across_keys(pool):
    home = route(pool, SYSTEM, session="s")
    assert route(pool, SYSTEM[::-1], session="s") == home
    assert home not in (
        route(pool, SYSTEM, key="other"),
        route(pool, [1], key="other", session="s"),
    )


def test_a_conversation_under_another_salt_has_no_cache_to_return_to(pool):
    home = route(pool, SYSTEM, session="s", cache_salt="a")
    assert route(pool, SYSTEM, session="s", cache_salt="b") != home
    assert route(pool, SYSTEM, cache_salt="a") == home


def test_a_conversation_leaves_only_the_worker_that_is_overloaded_or_lost_and_stays_where_it_went(
    pool,
):
    home = route(pool, SYSTEM)
    home.decode.dependents = set(range(SLACK))
    assert route(pool, SYSTEM) == home
    home.decode.dependents.add(SLACK)
    moved = route(pool, [*SYSTEM, 1])
    assert moved.prefill == home.prefill and moved.decode != home.decode
    home.decode.dependents.clear()
    assert route(pool, [*SYSTEM, 1, 2]) == moved
    moved.prefill.info = None
    last = route(pool, [*SYSTEM, 1, 2])
    assert last.prefill != moved.prefill and last.decode == moved.decode


def test_only_the_latest_conversations_are_remembered(pool, monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED", 1)
    home = route(pool, SYSTEM, session="a")
    route(pool, SYSTEM[::-1], session="b")
    assert route(pool, SYSTEM, session="a") != home


@pytest.mark.anyio
async def test_each_agents_name_for_its_conversation_is_read():
    prefill, *decodes = (scripted.Worker(role) for role in ("prefill", "decode", "decode"))
    names = [
        {"headers": {name: name}}
        for name in ("X-Claude-Code-Session-Id", "session-id", "x-session-affinity")
    ]
    async with scripted.deploy(prefill, *decodes) as served:
        for api, name in [
            *zip(APIS[::-1], names, strict=True),
            (APIS[1], {"prompt_cache_key": "k"}),
            (APIS[0], {}),
        ]:
            for text in "ab":
                body = api.body([{"role": "user", "content": text}]) | name
                await served.client.post(api.path, json=body, headers=name.get("headers"))
            assert sorted(len(decode.requests) for decode in decodes) == (
                [0, 2] if name else [1, 1]
            )
            for decode in decodes:
                decode.requests.clear()
