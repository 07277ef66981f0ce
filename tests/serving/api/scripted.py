"""Workers that say what a test tells them to, on loopback, and a gateway in front of them."""

import asyncio
import contextlib
import json
import math
from pathlib import Path

import httpx
from fastapi import Request

from glm_jax.checkpoint import files
from serving import http
from serving.api.app import Gateway, GatewayConfig
from serving.generate import GenerateRequest
from serving.intake import Intake
from serving.metrics import Metrics
from tests.models import SCRIPTED

TOKENIZER = files.read_tokenizer(Path(SCRIPTED))
EOS = TOKENIZER.token_to_id("<|user|>")
WORKER_KEY = "worker-key"
PATIENCE = 60  # Seconds. It only ends a test that hangs: no test passes by being quick.


def ids(text):
    return TOKENIZER.encode(text).ids


def text_of(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


def events_of(response):
    *lines, done = response.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


async def until(condition, seconds=PATIENCE):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Worker:
    """Emits `output`, `step` tokens an event. Token t has the log-probability -t / 100."""

    def __init__(self, role, context_length=256):
        self.role = role
        self.info = {
            "disaggregation_mode": role,
            "context_length": context_length,
            "fingerprint": "same",
        }
        self.info["tokenizer"] = files.tokenizer_digest(TOKENIZER)
        self.output = [*ids("Hello"), EOS]
        self.step = 1
        self.cached = 1
        self.hold_at = None
        self.release = asyncio.Event()
        self.error = None  # Waits, then fails, before that event.
        self.drafts = False
        self.stalls_for = None  # A prefill worker whose pages never come.
        self.health_delays = []
        self.frozen = False
        self.requests = []
        self.open = 0
        self.flushes = 0
        self.polls = 0
        self.port = 0
        self.intake = Intake()
        self.relied_on = False
        self.app = http.make_app([WORKER_KEY], Metrics(), self.intake)
        self.app.get("/health")(self._health)
        self.app.get("/server_info")(self._server_info)
        self.app.post("/flush_cache")(self._flush)
        self.app.post("/generate")(self._generate)

    def start(self):
        sock = http.listen("127.0.0.1", self.port, [], "")
        self.port = sock.getsockname()[1]
        self.task = asyncio.create_task(http.serve(self.app, sock))
        return http.url("127.0.0.1", self.port)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def say(self, text):
        self.output = [*ids(text), EOS]

    def fail_at(self, event, error, times=math.inf):
        self.hold_at = event
        self.error = error
        self.failures = times
        self.release.set()

    async def _health(self, request: Request):
        self.intake.check_open()
        await request.body()
        delay = 100 if self.frozen else self.health_delays.pop() if self.health_delays else 0
        await http.while_connected(request, asyncio.sleep(delay))

    async def _server_info(self, relied_on: bool = False):
        self.polls = self.polls + 1
        self.relied_on = relied_on
        return self.info

    async def _flush(self, namespace: str | None = None):
        self.flushes += 1
        self.flushed = namespace

    async def _generate(self, request: Request):
        self.requests.append(body := await http.parse(request, GenerateRequest))
        return await http.event_stream(request, self._events(body))

    async def _events(self, body):
        output = self.output[: body.sampling_params.max_new_tokens]
        stopped = output and output[-1] in (EOS, *body.sampling_params.stop_token_ids)
        finish = {"type": "stop", "matched": output[-1]} if stopped else {"type": "length"}
        starts = range(0, max(len(output), 1), self.step)
        self.open += 1
        try:
            if self.stalls_for and body.bootstrap_port == self.stalls_for.port:
                await asyncio.Event().wait()
            for number, start in enumerate(starts):
                if number == self.hold_at:
                    await self.release.wait()
                    if self.error and self.failures:
                        self.failures -= 1
                        raise self.error
                new = output[start : start + self.step]
                meta = {
                    "cached_tokens": self.cached,
                    "finish_reason": finish if start == starts[-1] else None,
                }
                if self.drafts:  # Every token of an event but its last.
                    drafted = [place < len(new) - 1 for place in range(len(new))]
                    meta |= {
                        "output_drafted": drafted,
                        "accepted_prediction_tokens": start + len(new) - number - 1,
                    }
                if body.return_logprob:
                    meta |= _scores("output", new, body.top_logprobs_num)
                    if body.logprob_start_len == 0 and number == 0:
                        meta |= _scores("input", body.input_ids, body.top_logprobs_num)
                yield {"output_ids": new, "meta_info": meta}
        finally:
            self.open -= 1


def _scores(side, tokens, top):
    scores = [[-token / 100, token, None] for token in tokens]
    tops = [[[-other / 100, other, None] for other in range(top)] for _ in tokens]
    if side == "input":
        scores[0][0] = tops[0] = None
    return {f"{side}_token_logprobs": scores} | ({f"{side}_top_logprobs": tops} if top else {})


def _has_answered(worker):
    return worker.info or "has not answered yet" not in worker.problem


class Deployment:
    def __init__(self, workers, client, gateway, stop):
        self.workers = workers
        self.client = client
        self.gateway = gateway
        self.stop = stop
        self.prefill = workers[0]
        self.decode = workers[-1]

    @property
    def prompt(self):
        """The latest that decode got."""
        return text_of(self.decode.requests[-1].input_ids)

    async def complete(self, **body):
        return await self.client.post("/v1/completions", json={"prompt": "Hi", **body})

    async def chat(self, **body):
        return await self.client.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], **body}
        )

    async def health(self, status, saying="", seconds=PATIENCE):
        """Waits for that reply from /health."""
        async with asyncio.timeout(seconds):
            while (
                reply := await self.client.get("/health")
            ).status_code != status or saying not in reply.text:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def first_token(self, jobs=1):
        """Waits until the gateway has read the first step of that many jobs."""
        async with asyncio.timeout(PATIENCE):
            while await self.metric("time_to_first_token_seconds_count") < jobs:  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def metric(self, name):
        lines = (await self.client.get("/metrics")).text.splitlines()
        return next(
            float(line.split()[1])
            for line in lines
            if line.startswith(f'glm_jax:{name}{{role="gateway"}}')
        )


@contextlib.asynccontextmanager
async def deploy(*workers, ready=True, port=0, **config):
    workers = workers or (Worker("prefill"), Worker("decode"))
    urls = [worker.start() for worker in workers]
    config = {"model_path": SCRIPTED, "worker_key": WORKER_KEY, **config}
    for role in ("prefill", "decode"):
        config[role] = tuple(
            url for url, worker in zip(urls, workers, strict=True) if worker.role == role
        )
    gateway = Gateway(GatewayConfig(**config), Metrics())
    sock = http.listen("127.0.0.1", port, [], "")
    task = asyncio.create_task(gateway.run(sock))
    await asyncio.sleep(0)
    options = {
        "trust_env": False,
        "verify": False,
        "timeout": PATIENCE,
        "limits": httpx.Limits(max_connections=None),
    }
    try:
        async with httpx.AsyncClient(base_url=http.url(*sock.getsockname()), **options) as client:
            deployment = Deployment(workers, client, gateway, task.cancel)
            if ready:
                await until(lambda: all(worker.polls for worker in workers))
                await until(lambda: all(map(_has_answered, gateway._service.pool.workers)))
                await deployment.health(200)
            yield deployment
    finally:
        task.cancel()
        await asyncio.gather(asyncio.wait([task]), *(worker.stop() for worker in workers))
