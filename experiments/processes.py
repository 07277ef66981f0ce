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
    """`python -m module --name=value ...`, with its output in `log`.

    A flag whose value is a list is repeated. Leaving the `with` block kills the process.
    """

    def __init__(
        self, module: str, log: Path, *, cwd: Path | None = None, niceness: int = 0, **flags: Any
    ) -> None:
        self.log = log
        self._cwd = cwd
        self._command = [sys.executable, "-m", module]
        if niceness:
            self._command = ["nice", f"-n{niceness}", *self._command]
        for name, setting in flags.items():
            values = setting if isinstance(setting, list) else [setting]
            self._command += [f"--{name}={value}" for value in values]
        log.write_bytes(b"")
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as output:
            self._output_start = output.tell()
            self.popen = subprocess.Popen(
                self._command, stdout=output, stderr=output, cwd=self._cwd, process_group=0
            )

    @property
    def output(self) -> str:
        """Since the latest start. The log has that of earlier ones too."""
        return self.log.read_bytes()[self._output_start :].decode(errors="replace")

    def ready(self, seconds: float = 600) -> str:
        """Waits until the process logs that it is ready, and returns its URL, if it has one."""
        wait_until(lambda: " is ready" in self.output or self.popen.poll() is not None, seconds)
        match = re.search(r" is ready(?: on (\S+))?", self.output)
        if match is None:
            command = " ".join(self._command)
            status = self.popen.returncode
            raise RuntimeError(f"{command} ended with status {status}:\n{self.output}")
        return match[1]

    def signal(self, number: int) -> None:
        """Signals the whole process group, as a terminal does."""
        os.killpg(self.popen.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.popen.poll() is None:
            self.signal(signal.SIGKILL)
        self.popen.wait()
