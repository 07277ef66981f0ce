"""The ways to get the product, from a clone, a wheel or git. Each takes the committed files."""

import re
import subprocess
import sys

import pytest

from experiments.client import Client, wait_until
from tests.models import ROOT
from tests.serving.processes.examples import check_examples

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True
    )


def installed_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if ".dist-info" not in str(path)}


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def test_the_readmes_first_command_serves_the_docs_examples_in_a_fresh_clone(
    clone, tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_COMPILE", "false")  # Most modules are never imported.
    command = re.search(r"```sh\n(.*)\n", (clone / "README.md").read_text())[1].split()
    log = tmp_path / "log"
    with log.open("wb") as output:
        server = subprocess.Popen([*command, "--port=0"], cwd=clone, stdout=output, stderr=output)
    try:
        wait_until(lambda: " is ready" in log.read_text() or server.poll() is not None, 1800)
        ready = re.search(r" is ready on (\S+)", log.read_text())
        assert ready, log.read_text()
        check_examples(Client(ready[1]))
    finally:
        server.kill()
        server.wait()


def test_a_wheel_serves_from_outside_the_checkout_and_git_installs_the_same_files(
    launch, clone, tmp_path, monkeypatch
):
    pip("install", f"git+{clone.as_uri()}", "--target", tmp_path / "from-git")
    pip("wheel", clone, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    pip("install", wheel, "--target", tmp_path / "site")
    assert installed_files(tmp_path / "from-git") == installed_files(tmp_path / "site")

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    where = [sys.executable, "-c", "from glm_jax.checkpoint import files; print(files.BUNDLED)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).startswith(
        str(tmp_path / "site")
    )
    check_examples(Client(launch("serving", cwd=tmp_path).ready()))
