"""One of two hosts of a 4 x 1 mesh: python -m tests.glm_jax.load_on_one_host PORT RANK MODEL...

A model's path may hold {rank}, for hosts that have different copies.
"""

import json
import re
import sys
from dataclasses import replace

import jax

from glm_jax.checkpoint import load as loader
from glm_jax.checkpoint.digest import digest
from glm_jax.checkpoint.stacks import Checkpoint
from glm_jax.errors import SetupError
from sharding.mesh import make_mesh


def report(model_path):
    names_read = set()

    def watched(name, tensor):
        def read(index):
            names_read.add(name)
            return tensor.read(index)

        return replace(tensor, read=read)

    def watched_checkpoint(tensors, *arguments):
        tensors = {name: watched(name, tensor) for name, tensor in tensors.items()}
        return Checkpoint(tensors, *arguments)

    loader.Checkpoint = watched_checkpoint
    try:
        model_digest = digest(loader.load(model_path, mesh=make_mesh(4, 1)))
    except SetupError as error:
        return {"error": str(error)}
    experts = re.findall(r"\.experts\.(\d+)", " ".join(names_read))
    return {"digest": model_digest, "experts": sorted({int(expert) for expert in experts})}


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    rank = int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    # CPU hosts hang if only one of them finds a program in the compilation cache.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print(json.dumps([report(model_path.format(rank=rank)) for model_path in sys.argv[3:]]))
