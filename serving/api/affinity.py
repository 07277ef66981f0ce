"""Where each conversation's cache is."""

from collections import OrderedDict

import numpy as np

from serving.api.job import Job

REMEMBERED = 8192  # Prompts, and as many sessions.
SHORTEST = 32  # A shorter prompt leaves too little in a cache to come back for.
OPENING = (
    2  # A prompt's last tokens open the reply, and the next prompt may have others in their place.
)


class Affinity[Place]:
    """A job belongs where the longest earlier prompt that it extends went, or else where its session last was.

    Only a whole prompt counts. Conversations that merely share a system prompt are free to spread.
    """

    def __init__(self) -> None:
        self._prompts = OrderedDict[tuple[int, int], Place]()  # By length and hash.
        self._sessions = OrderedDict[int, Place]()

    def find(self, job: Job, hashes: np.ndarray) -> Place | None:
        length = len(job.prompt)
        extended = [
            mark
            for mark in self._prompts
            if mark[0] <= length and hashes.item(mark[0] - 1) == mark[1]
        ]
        return self._prompts[max(extended)] if extended else self._sessions.get(_session(job))

    def remember(self, job: Job, hashes: np.ndarray, place: Place) -> None:
        if (length := len(job.prompt) - OPENING) >= SHORTEST:
            _put(self._prompts, (length, hashes.item(length - 1)), place)
        if job.session:
            _put(self._sessions, _session(job), place)


def prefix_hashes(job: Job) -> np.ndarray:
    """One for each prefix of the prompt. A collision can only send a job to a worker that lacks its cache."""
    weights = np.random.PCG64(abs(hash((job.key, job.cache_salt)))).random_raw(len(job.prompt))
    return np.cumsum((np.array(job.prompt, np.uint64) + 1) * weights)


def _session(job: Job) -> int:
    return hash((job.key, job.cache_salt, job.session))


def _put[Key, Place](recent: OrderedDict[Key, Place], key: Key, place: Place) -> None:
    recent[key] = place
    recent.move_to_end(key)
    if len(recent) > REMEMBERED:
        recent.popitem(last=False)
