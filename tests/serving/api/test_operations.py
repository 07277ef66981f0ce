import asyncio
import json
import logging
import socket
import threading

import pytest

from glm_jax.checkpoint.files import BUNDLED
from serving import bodies
from serving.routing import retries
from serving.text import vocabulary
from serving.text.vocabulary import Vocabulary
from tests.serving.api.apis import APIS, Messages
from tests.serving.api.scripted import PATIENCE, Worker, deploy, events_of, ids, until

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(120)]
HI = [{"role": "user", "content": "Hi"}]
ANTHROPIC = {
    400: "invalid_request_error",
    401: "authentication_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def assert_refused(response, api, status, saying=""):
    body = response.json()
    assert response.status_code == status and saying in body["error"]["message"], body
    if api is Messages:
        assert (body["type"], body["error"]["type"]) == ("error", ANTHROPIC[status])
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    assert ("retry-after" in response.headers) == (status == 503)


def nested(depth):
    return {"properties": json.loads("[" * depth + "]" * depth)}


async def test_bad_bodies_are_refused_in_each_apis_shape_while_a_stream_goes_on(roomy):
    async def endless():
        for _ in range(40):
            yield b" " * 2**20

    roomy.decode.hold_at = 1
    stream = asyncio.create_task(roomy.complete(stream=True))
    await until(lambda: roomy.decode.open)
    roomy.decode.hold_at = None
    for api in APIS:
        cases = [
            *(
                (400, "", body)
                for body in (b"", b"{", b"[]", b"{}", b"\xff", b'{"messages": 1, "input": 1}')
            ),
            (400, "recursion limit", b"[" * 10**6),
            (
                400,
                "recursion limit",
                json.dumps(api.body(HI, [{"name": "f", "parameters": nested(201)}])),
            ),
            (413, "commas", b"[" + b"[]," * bodies.BODY_VALUES + b"1]"),
            (413, "32 MiB", endless()),
        ]
        for status, saying, body in cases:
            assert_refused(await roomy.client.post(api.path, content=body), api, status, saying)
        deep = await roomy.client.post(
            api.path, json=api.body(HI, [{"name": "f", "parameters": nested(190)}])
        )
        assert deep.status_code == 200
    assert "at most 65536 items" in (await roomy.chat(messages=[{"role": "user"}] * 65_537)).text
    roomy.decode.release.set()
    assert "".join(chunk["choices"][0]["text"] for chunk in events_of(await stream)) == "Hello"


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("cut \ud83d", "cut \ufffd"),
        ("\ude00\ud83d😀", "\ufffd\ufffd😀"),
        ("\\ud83d \\\\ud83d \\\ud83d \\\\\ud83d", "\\ud83d \\\\ud83d \\\ufffd \\\\\ufffd"),
    ],
    ids=["at the end", "beside a whole pair", "after backslashes"],
)
async def test_half_an_emoji_is_read_as_the_replacement_character(served, sent, read):
    for api in APIS:
        body = json.dumps(api.body([{"role": "user", "content": sent}]))
        assert (await served.client.post(api.path, content=body)).status_code == 200
        assert f"<|user|>{read}<|assistant|>" in served.prompt


async def test_requests_are_counted_while_no_worker_can_serve(served):
    await served.decode.stop()
    await served.health(503)
    assert (await served.complete(prompt=["a", "b"])).status_code == 503
    assert await served.metric("num_requests_total") == 2
    assert await served.metric("num_aborted_requests_total") == 2


async def test_workers_with_another_tokenizer_get_no_jobs():
    async with deploy(ready=False, model_path=BUNDLED) as served:
        await served.health(503, "has another tokenizer than the gateway's --model_path")
        assert (await served.complete()).status_code == 503
        assert not served.decode.requests


async def test_a_worker_of_another_version_gets_no_jobs(served):
    """It could ignore an option that it does not know."""
    served.decode.settings["protocol_version"] -= 1
    await served.health(503, "is not a glm-jax worker of the gateway's version")
    assert (await served.complete()).status_code == 503
    assert not served.decode.requests


@pytest.mark.parametrize(("length", "status"), [(bodies.BODY_BYTES + 1, b"413"), (10, b"408")])
async def test_a_body_that_is_too_large_or_late_is_not_waited_for(
    served, monkeypatch, length, status
):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", served.client.base_url.port)
    writer.write(b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % length)
    assert status in await reader.readline()
    writer.close()


async def test_a_text_beyond_every_context_is_refused_without_tokenizing_all_of_it(
    served, monkeypatch
):
    monkeypatch.setattr(vocabulary, "MOST_TOKENS", 100)
    monkeypatch.setattr(vocabulary, "SLICE", 60)
    text = "x" * 120 + "改" * 880  # Its start has a token a character, and the rest three.
    assert (
        "prompt is too long: 1000 tokens > 255 maximum" in (await served.complete(prompt=text)).text
    )
    assert "1000 tokens" in (await served.chat(messages=[{"role": "user", "content": text}])).text
    assert (await served.complete(prompt=["<|user|>" * 30, "x" * 100])).status_code == 200


async def test_only_the_first_bad_item_of_a_list_is_looked_at(served):
    for api in APIS:
        response = await served.client.post(api.path, json=api.body([1, 2, 3]))
        assert response.json()["error"]["message"].count("Input should be") == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages/count_tokens", "/tokenize"])
async def test_tokenizing_never_stalls_another_request(served, monkeypatch, path):
    began = threading.Event()
    others_done = threading.Event()
    encode = Vocabulary.encode_plain

    def slow(self, texts):
        began.set()
        assert others_done.wait(PATIENCE)
        return encode(self, texts)

    monkeypatch.setattr(Vocabulary, "encode_plain", slow)
    long = asyncio.create_task(served.client.post(path, json={"messages": HI}))
    await until(began.is_set)
    assert (await served.complete()).status_code == 200
    others_done.set()
    assert (await long).status_code == 200


async def test_no_api_serves_without_a_key_and_keys_share_no_salt():
    async with deploy(api_keys=("key-a", "key-b")) as served:
        assert (await served.client.get("/nowhere")).status_code == 401
        for api in APIS:
            assert_refused(await served.client.post(api.path, json=api.body(HI)), api, 401)
            for key in ("key-a", "key-b"):
                await api(served.client.base_url, key).ask(HI, cache_salt="chosen")
        salts = [request.salt for request in served.decode.requests]
        assert salts == salts[:2] * 3
        assert len({*salts, "chosen"}) == 3


async def test_requests_beyond_the_limit_are_refused_at_once():
    async with deploy(max_concurrent_requests=2) as served:
        served.decode.hold_at = 0
        waiting = [asyncio.create_task(served.complete()) for _ in range(2)]
        await until(lambda: served.decode.open == 2)
        for api in APIS:
            assert_refused(
                await served.client.post(api.path, json=api.body(HI)), api, 503, "overloaded"
            )
        await served.health(200)
        assert await served.metric("num_refused_requests_total") == 3
        served.decode.release.set()
        assert {
            response.status_code
            for response in [*await asyncio.gather(*waiting), await served.complete()]
        } == {200}


async def test_one_id_runs_through_every_log_and_prompts_stay_out(served, caplog):
    caplog.set_level(logging.INFO, "serving")
    body = {"messages": [{"role": "user", "content": "a secret"}]}
    response = await served.client.post("/v1/messages", json=body, headers={"x-request-id": "mine"})
    await until(lambda: sum("/engine/" in line for line in caplog.messages) == 2)
    assert response.headers["request-id"] == served.decode.requests[0].id == "mine"
    assert len(caplog.messages) == 4
    assert all(line.startswith("[mine] ") for line in caplog.messages)
    body["chat_template_kwargs"] = {"a secret": 1}
    refused = await served.client.post(
        "/v1/messages", json=body, headers={"x-request-id": "] forged"}
    )
    assert "secret" in refused.text
    assert "secret" not in caplog.text
    assert "forged" not in caplog.text
    assert f"[{refused.headers['x-request-id']}] " in caplog.messages[-1]


async def test_a_drain_finishes_every_request_that_was_taken_and_refuses_the_rest(served):
    served.decode.hold_at = 2
    taken = [asyncio.create_task(served.chat(stream=number % 2 == 0)) for number in range(20)]
    await until(lambda: served.decode.open == 20)
    drain = asyncio.create_task(served.gateway.drain())
    await served.health(503, "draining")
    for api in APIS:
        assert_refused(await served.client.post(api.path, json=api.body(HI)), api, 503, "draining")
    assert not drain.done()
    served.decode.release.set()
    await drain
    served.stop()
    assert all("Hello" in response.text for response in await asyncio.gather(*taken))


async def test_a_drain_waits_until_a_slow_reader_has_its_reply(served):
    body = json.dumps({"tokens": ids("<|observation|>") * 400_000}).encode()
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.connect(("127.0.0.1", served.client.base_url.port))
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write(
            b"POST /detokenize HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s"
            % (len(body), body)
        )
        await reader.readline()
        asyncio.create_task(served.gateway.drain()).add_done_callback(lambda _: served.stop())
        await served.health(503, "draining")
        assert (await reader.read()).endswith(b'<|observation|>"}')
        writer.close()


async def test_a_stream_that_outlasts_the_drain_gets_an_error_event():
    async with deploy(drain_timeout=0.05) as served:
        served.decode.hold_at = 1
        stream = asyncio.create_task(served.complete(stream=True))
        await until(lambda: served.decode.open)
        await served.gateway.drain()
        served.stop()
        assert events_of(await stream)[-1]["error"]["message"] == "the gateway is stopping"


async def test_a_draining_worker_keeps_its_jobs_and_new_ones_go_elsewhere_for_free(monkeypatch):
    monkeypatch.setattr(retries, "RESERVE", 0)
    prefill = Worker("prefill")
    leaving = Worker("decode")
    staying = Worker("decode")
    async with deploy(prefill, leaving, staying, worker_timeout=2) as served:
        leaving.hold_at = 1
        old = asyncio.create_task(served.complete(prompt=[1] * 64))
        await until(lambda: leaving.open)
        # Hides the drain from the polls, so that the gateway learns of it from a refused job.
        leaving.intake.check_open = lambda: None
        drain = asyncio.create_task(leaving.intake.drain(60))
        assert (await served.complete(prompt=[1] * 65)).status_code == 200
        assert (leaving.intake.refused, len(staying.requests)) == (1, 1)
        del leaving.intake.check_open
        polled = prefill.polls
        # Ten polls take as long as the worker's timeout.
        await until(lambda: prefill.polls > polled + 11)
        assert (
            'usable_workers{role="gateway",worker_role="decode"} 1.0'
            in (await served.client.get("/metrics")).text
        )
        assert prefill.relied_on
        assert not drain.done()
        leaving.release.set()
        assert (await old).json()["choices"][0]["text"] == "Hello"
        assert await drain
        assert len(staying.requests) == 1
        await until(lambda: not prefill.relied_on)
