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
    names = set()

    def watched(name, stored):
        return replace(stored, read=lambda index: names.add(name) or stored.read(index))

    loader.Checkpoint = lambda tensors, *rest: Checkpoint(
        {n: watched(n, t) for n, t in tensors.items()}, *rest
    )
    try:
        name = digest(loader.load(model_path, mesh=make_mesh(4, 1)))
    except SetupError as error:
        return {"error": str(error)}
    return {
        "digest": name,
        "experts": sorted(set(map(int, re.findall(r"\.experts\.(\d+)", " ".join(names))))),
    }


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    rank = int(sys.argv[2])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update(
        "jax_enable_compilation_cache", False
    )  # CPU hosts hang if only one finds a program there.
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print(json.dumps([report(model_path.format(rank=rank)) for model_path in sys.argv[3:]]))
