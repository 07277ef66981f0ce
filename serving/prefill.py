"""One prefill worker: python -m serving.prefill."""

from absl import flags

from serving.flags import PORT
from serving.worker import launch
from serving.worker.prefill import PrefillWorker

if __name__ == "__main__":
    flags.set_default(PORT, 30001)
    launch.start(lambda: launch.serve_worker(PrefillWorker, launch.CP_SIZE.value))
