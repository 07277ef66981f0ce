"""Clients that keep a deployment busy, and judge every reply."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.models import GLM52, cases
from tests.serving.processes.conftest import LONGEST


class Load:
    """Every request must give the reference's tokens, or some of them and a retryable error."""

    def __init__(self, client, clients=4):
        self.client = client
        self.right = 0
        self.failed = 0
        self.slowest = 0
        self._stop = threading.Event()
        self._threads = ThreadPoolExecutor(clients)
        self._clients = clients

    def __enter__(self):
        self._runs = [
            self._threads.submit(self._run, random.Random(seed)) for seed in range(self._clients)
        ]
        return self

    def __exit__(self, *_):
        self._stop.set()
        for run in self._runs:
            run.result()

    def _run(self, choice):
        while not self._stop.is_set():
            case = choice.choice(list(cases(GLM52, LONGEST).values()))
            began = time.monotonic()
            events = list(self.client.stream(case["prompt"], 32))
            tokens = [
                token
                for event in events
                for c in event.get("choices", [])
                for token in c["token_ids"]
            ]
            self.slowest = max(self.slowest, time.monotonic() - began)
            if error := events[-1].get("error"):
                assert error["type"] == "server_error" and tokens == case["tokens"][: len(tokens)]
                self.failed += 1
                time.sleep(0.2)
            else:
                assert tokens == case["tokens"]
                self.right += 1
