"""The `serving` commands as child processes."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from experiments.client import wait_until


class Process:
    """`python -m module --name=value ...`, with its output in `log`. Leaving the block kills it."""

    def __init__(self, module: str, log: Path, *, cwd: Path | None = None, **flags: Any) -> None:
        self.log = log
        self._cwd = cwd
        repeated = {
            name: value if isinstance(value, list) else [value] for name, value in flags.items()
        }
        self._command = [
            sys.executable,
            "-m",
            module,
            *(f"--{n}={v}" for n, values in repeated.items() for v in values),
        ]
        self.start()

    def start(self) -> None:
        with self.log.open("wb") as output:
            self.popen = subprocess.Popen(
                self._command, stdout=output, stderr=output, cwd=self._cwd, process_group=0
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def ready(self, seconds: float = 600) -> str:
        """Waits until it says that it is ready, and gives its URL, if it has one."""
        wait_until(lambda: " is ready" in self.output or self.popen.poll() is not None, seconds)
        if not (found := re.search(r" is ready(?: on (\S+))?", self.output)):
            raise RuntimeError(
                f"{' '.join(self._command)} ended with status {self.popen.returncode}:\n{self.output}"
            )
        return found[1]

    def signal(self, number: int) -> None:
        """To its whole group, as a terminal does."""
        os.killpg(self.popen.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.popen.poll() is None:
            self.signal(signal.SIGKILL)
        self.popen.wait()
