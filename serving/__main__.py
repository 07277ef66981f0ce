"""The gateway and both workers on this machine, in one process: python -m serving.

One process, because a TPU belongs to the first process that opens it. The workers still have a mesh each, and talk
over the same HTTP and the same transfer as they do on separate slices.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

from absl.flags import adopt_module_key_flags

from glm_jax.errors import SetupError
from serving import flags, http
from serving.api import launch as gateway_flags
from serving.api.app import Gateway
from serving.metrics import Metrics
from serving.worker import launch
from serving.worker.decode import DecodeWorker
from serving.worker.prefill import PrefillWorker

LOOPBACK = "127.0.0.1"
adopt_module_key_flags(gateway_flags)


def main() -> None:
    if (launch.NNODES.value or 1) > 1:
        raise SetupError(
            "this command runs on one machine; on several, run serving.prefill and serving.decode"
        )
    keys = flags.api_keys()
    key = secrets.token_urlsafe()
    metrics = Metrics()
    public = http.listen(flags.HOST.value, flags.PORT.value, keys, "--api_key")
    sockets = [http.listen(LOOPBACK, 0, [key], "") for _ in range(2)]

    cp = launch.CP_SIZE.value
    dp = launch.DP_SIZE.value
    tp = launch.TP_SIZE.value
    devices = launch.devices(cp, dp)
    config = launch.worker_config([key], LOOPBACK)
    if len(devices) == 1:
        devices = devices * 2
        config = replace(config, memory_share=0.5)
    cut = cp * tp if cp else max(len(devices) - dp * tp, 0) if dp else len(devices) // 2
    meshes = launch.mesh_on(devices[:cut], cp), launch.mesh_on(devices[cut:], dp)

    threads = ThreadPoolExecutor(2)
    workers = [
        threads.submit(kind, config, mesh, metrics)
        for kind, mesh in zip((PrefillWorker, DecodeWorker), meshes, strict=True)
    ]
    for worker in as_completed(workers):
        worker.result()
    prefill, decode = ((http.url(*sock.getsockname()),) for sock in sockets)
    gateway = Gateway(gateway_flags.gateway_config(prefill, decode, key), metrics)
    parts = [worker.result().run(sock) for worker, sock in zip(workers, sockets, strict=True)]
    http.run(*parts, gateway.run(public), drain=gateway.drain)


if __name__ == "__main__":
    launch.start(main)
