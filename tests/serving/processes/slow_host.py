"""A prefill host whose copies to and from the host tier take random, long times."""

import random
import time

from kvstore.host_pool import HostPool
from serving import launch
from serving.worker.command import serve_worker
from serving.engine.runner import ModelRunner


def slowed(copy):
    def slow(*arguments):
        time.sleep(random.uniform(0, 0.05))
        return copy(*arguments)

    return slow


if __name__ == "__main__":
    HostPool.fetch = slowed(HostPool.fetch)
    HostPool.store = slowed(HostPool.store)
    launch.start(lambda: serve_worker("prefill"))
