"""Remembers where each conversation went, because its cache is there."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from serving.routing.job import Job

REMEMBERED = 8192  # How many prompts are remembered, and as many sessions.
MIN_PROMPT_TOKENS = 32  # A shorter prompt leaves too little in a cache to come back for.
# A prompt's last tokens open the reply. The conversation's next prompt may have others there.
REPLY_OPENING_TOKENS = 2


class _Prefix(NamedTuple):
    length: int
    hash: int


class Affinity[Place]:
    """A job belongs where the longest earlier prompt that it extends went, else with its session.

    Only a whole earlier prompt counts, so conversations that share just a system prompt can spread.
    """

    def __init__(self) -> None:
        self._prompts = OrderedDict[_Prefix, Place]()
        self._sessions = OrderedDict[int, Place]()

    def find(self, job: Job, hashes: np.ndarray) -> Place | None:
        """`hashes` is the job's `prefix_hashes`."""
        prompt_length = len(job.prompt)
        extended = [
            prefix
            for prefix in self._prompts
            if prefix.length <= prompt_length and hashes.item(prefix.length - 1) == prefix.hash
        ]
        if extended:
            return self._prompts[max(extended)]
        return self._sessions.get(_session_hash(job))

    def remember(self, job: Job, hashes: np.ndarray, place: Place) -> None:
        length = len(job.prompt) - max(REPLY_OPENING_TOKENS, job.num_hint_tokens)
        if length >= MIN_PROMPT_TOKENS:
            _put(self._prompts, _Prefix(length, hashes.item(length - 1)), place)
        if job.caller.session:
            _put(self._sessions, _session_hash(job), place)


def prefix_hashes(job: Job) -> np.ndarray:
    """A hash of each prefix of the prompt: a sum of its tokens, with pseudo-random weights.

    A collision is harmless. It can only send a job to a worker that lacks its cache.
    """
    seed = abs(hash((job.caller.key, job.cache_salt)))
    weights = np.random.PCG64(seed).random_raw(len(job.prompt))
    tokens = np.array(job.prompt, np.uint64)
    return np.cumsum((tokens + 1) * weights)


def _session_hash(job: Job) -> int:
    return hash((job.caller.key, job.cache_salt, job.caller.session))


def _put[Key, Place](recent: OrderedDict[Key, Place], key: Key, place: Place) -> None:
    """Adds an entry, and forgets the least recent one if there are too many."""
    recent[key] = place
    recent.move_to_end(key)
    if len(recent) > REMEMBERED:
        recent.popitem(last=False)
