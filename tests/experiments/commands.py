import json
import os
import subprocess
import sys

import jax

from tests.models import ROOT


def run(module, folder, *flags, status=0):
    """`python -m experiments.MODULE`, and what it wrote. Its programs go to the tests' own cache."""
    cache = jax.config.jax_compilation_cache_dir
    env = {
        "XDG_CACHE_HOME": cache,
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", f"experiments.{module}", f"--output_dir={folder}", *flags]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | env).returncode == status
    assert (folder / f"{module}.png").stat().st_size
    return json.loads((folder / f"{module}.json").read_text())
