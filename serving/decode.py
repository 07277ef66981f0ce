"""One decode worker: python -m serving.decode."""

from absl import flags

from serving import launch
from serving.flags import PORT
from serving.worker.command import serve_worker

if __name__ == "__main__":
    flags.set_default(PORT, 30002)
    launch.start(lambda: serve_worker("decode"))
