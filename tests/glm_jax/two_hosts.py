"""Runs `load_on_one_host` as two processes."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.models import ROOT


def load_on_two_hosts(*models, environments=(None, None)):
    """Each host's reports, one for each model."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def host(rank):
        command = [sys.executable, "-m", "tests.glm_jax.load_on_one_host", str(port), str(rank)]
        done = subprocess.run(
            [*command, *models], cwd=ROOT, env=environments[rank], capture_output=True, timeout=240
        )
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout.splitlines()[-1])

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(host, range(2)))
