"""One prefill worker: python -m serving.prefill."""

from absl import flags

from serving import launch
from serving.flags import PORT
from serving.worker.command import serve_worker

if __name__ == "__main__":
    flags.set_default(PORT, 30001)
    launch.start(lambda: serve_worker("prefill"))
