"""Workers that say what a test tells them to, on loopback, and a gateway in front of them."""

import asyncio
import contextlib
import json
from pathlib import Path

import httpx
from fastapi import Request

from glm_jax.checkpoint import files
from serving import http
from serving.api.app import Gateway, GatewayConfig
from serving.generate import GenerateRequest
from serving.metrics import Metrics

TOKENIZER = files.read_tokenizer(Path(files.BUNDLED))
EOS = TOKENIZER.token_to_id("<|user|>")
WORKER_KEY = "worker-key"


def ids(text):
    return TOKENIZER.encode(text).ids


def events_of(response):
    *lines, done = response.text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


async def until(condition, seconds=5):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Worker:
    """Emits `output`, `step` tokens an event. Token t has the log-probability -t / 100."""

    def __init__(self, role):
        self.info = {"disaggregation_mode": role, "context_length": 256, "fingerprint": "same"}
        self.output, self.step = [*ids("Hello"), EOS], 1
        self.hold_at, self.release, self.error = None, asyncio.Event(), None  # Waits, then fails, before that event.
        self.health_delays, self.frozen = [], False
        self.requests, self.open, self.flushes, self.port = [], 0, 0, 0
        self.app = http.make_app([WORKER_KEY], Metrics())
        self.app.get("/health")(self._health)
        self.app.get("/server_info")(self._server_info)
        self.app.post("/flush_cache")(self._flush)
        self.app.post("/generate")(self._generate)

    def start(self):
        sock = http.listen("127.0.0.1", self.port, [], "")
        self.port, self.task = sock.getsockname()[1], asyncio.create_task(http.serve(self.app, sock))
        return http.url("127.0.0.1", self.port)

    async def stop(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def fail_at(self, event, error):
        self.hold_at, self.error = event, error
        self.release.set()

    async def _health(self, request: Request):
        await request.body()
        delay = 100 if self.frozen else self.health_delays.pop() if self.health_delays else 0
        await http.while_connected(request, asyncio.sleep(delay))

    async def _server_info(self):
        return self.info

    async def _flush(self):
        self.flushes += 1

    async def _generate(self, request: Request):
        self.requests.append(body := await http.parse(request, GenerateRequest))
        return await http.event_stream(request, self._events(body))

    async def _events(self, body):
        output = self.output[: body.sampling_params.max_new_tokens]
        finish = {"type": "stop", "matched": EOS} if output[-1:] == [EOS] else {"type": "length"}
        starts = range(0, max(len(output), 1), self.step)
        self.open += 1
        try:
            for number, start in enumerate(starts):
                if number == self.hold_at:
                    await self.release.wait()
                    if self.error:
                        raise self.error
                new = output[start : start + self.step]
                meta = {"cached_tokens": 1, "finish_reason": finish if start == starts[-1] else None}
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


class Deployment:
    def __init__(self, workers, client):
        self.workers, self.client = workers, client
        self.prefill, self.decode = workers[0], workers[-1]

    async def complete(self, **body):
        return await self.client.post("/v1/completions", json={"prompt": "Hi", **body})

    async def chat(self, **body):
        return await self.client.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], **body}
        )

    async def health(self, status, saying="", seconds=5):
        """Waits for that reply from /health."""
        async with asyncio.timeout(seconds):
            while (reply := await self.client.get("/health")).status_code != status or saying not in reply.text:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def metric(self, name):
        lines = (await self.client.get("/metrics")).text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f'glm_jax:{name}{{role="gateway"}}'))


@contextlib.asynccontextmanager
async def deploy(*workers, ready=True, **config):
    workers = workers or (Worker("prefill"), Worker("decode"))
    urls = [worker.start() for worker in workers]
    config = {"model_path": files.BUNDLED, "worker_key": WORKER_KEY, **config}
    gateway = Gateway(GatewayConfig(prefill=tuple(urls[:1]), decode=tuple(urls[1:]), **config), Metrics())
    sock = http.listen("127.0.0.1", 0, [], "")
    task = asyncio.create_task(gateway.run(sock))
    await asyncio.sleep(0)
    options = {"trust_env": False, "verify": False, "timeout": 20, "limits": httpx.Limits(max_connections=None)}
    try:
        async with httpx.AsyncClient(base_url=http.url(*sock.getsockname()), **options) as client:
            deployment = Deployment(workers, client)
            if ready:
                await deployment.health(200)
            yield deployment
    finally:
        task.cancel()
        await asyncio.gather(asyncio.wait([task]), *(worker.stop() for worker in workers))
