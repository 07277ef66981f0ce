"""One decode worker: python -m serving.decode."""

from absl import flags

from serving.flags import PORT
from serving.worker import launch
from serving.worker.decode import DecodeWorker

if __name__ == "__main__":
    flags.set_default(PORT, 30002)
    launch.start(lambda: launch.serve_worker(DecodeWorker, launch.DP_SIZE.value))
