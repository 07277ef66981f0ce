"""A host whose copies to and from the host tier take random, long times."""

import random
import time

from absl.flags import FLAGS

from kvstore.host_pool import HostPool
from serving import launch
from serving.__main__ import serve_colocated
from serving.worker.command import serve_worker


def slowed(copy):
    def slow(*arguments):
        time.sleep(random.uniform(0, 0.05))
        return copy(*arguments)

    return slow


def main():
    if FLAGS.colocate:
        serve_colocated()
    else:
        serve_worker("prefill")


if __name__ == "__main__":
    HostPool.fetch = slowed(HostPool.fetch)
    HostPool.store = slowed(HostPool.store)
    launch.start(main)
