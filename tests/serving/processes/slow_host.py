"""A prefill host whose copies to and from the host tier take random, long times."""

import random
import time

from kvstore.arena import Arena
from serving.worker import launch
from serving.worker.prefill import PrefillWorker


def slowed(copy):
    def slow(*arguments):
        time.sleep(random.uniform(0, 0.05))
        return copy(*arguments)

    return slow


if __name__ == "__main__":
    Arena.fetch, Arena.store = slowed(Arena.fetch), slowed(Arena.store)
    launch.start(lambda: launch.serve_worker(PrefillWorker, launch.CP_SIZE.value))
