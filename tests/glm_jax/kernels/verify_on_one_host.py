"""One of two hosts that make the start-up comparison. Only host 1 has a kernel that fails."""

import itertools
import sys

import jax

from glm_jax.errors import SetupError
from glm_jax.kernels import choice
from sharding.mesh import make_mesh
from tests.glm_jax.kernels.test_choice import MINI, Faulty

if __name__ == "__main__":
    address = sys.argv[1]
    rank = int(sys.argv[2])
    all_trials = choice.small_trials
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    choice.small_trials = lambda *arguments: itertools.islice(all_trials(*arguments), 1)
    kernels = Faulty("compile" if rank == 1 else "")
    try:
        choice.verify(kernels, MINI, MINI.page_layout(64), make_mesh(2))
    except SetupError as error:
        print(error)
