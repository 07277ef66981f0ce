import json
import subprocess
import sys

from tests.models import ROOT


def run(module, folder, *flags, status=0):
    """`python -m experiments.MODULE`, and what it wrote."""
    command = [sys.executable, "-m", f"experiments.{module}", f"--output_dir={folder}", *flags]
    assert subprocess.run(command, cwd=ROOT).returncode == status
    assert (folder / f"{module}.png").stat().st_size
    return json.loads((folder / f"{module}.json").read_text())
