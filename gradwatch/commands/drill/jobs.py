"""Starts the drill's jobs, and tells them when to begin and when to go wrong."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from gradwatch.commands.drill.config import DrillError
from gradwatch.commands.drill.scenarios import Job, Scenario
from gradwatch.commands.drill.stack import Stack

_PACKAGE = Path(__file__).resolve().parents[2]


class Process:
    """One job. It loads torch at once and then waits, so that a restart takes no longer than on a fast machine."""

    def __init__(self, stack: Stack, scenario: Scenario, job: Job, port: int) -> None:
        self.scenario = scenario
        self.job = job
        folder = Path(tempfile.mkdtemp(dir=stack.folder))
        # Inside the package, its lines would not count as the user's.
        shutil.copyfile(_PACKAGE / "demos/drill.py", folder / "drill.py")
        # The caller's own settings would send these faults to a real gateway, or hide them.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GRADWATCH_")}
        environment |= {
            "GRADWATCH_RUN": scenario.run,
            "GRADWATCH_METRICS_PORT": str(port),
            "RANK": str(job.rank),
            "WORLD_SIZE": str(1 + max(peer.rank for peer in scenario.jobs)),
            "LOCAL_RANK": "0",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), str(_PACKAGE.parent)]),
        }
        if job.pushes:
            environment["GRADWATCH_PUSHGATEWAY"] = stack.addresses["pushgateway"]
        self._log = folder / "output"
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "drill.py", job.fate, str(Path(stack.folder, f"store-{scenario.name}"))],
                cwd=folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def wait_until_loaded(self) -> None:
        assert self._process.stdout
        if b"ready\n" not in self._process.stdout:
            self._process.wait()
        self.check()

    def check(self) -> None:
        if self.has_ended():
            last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise DrillError(f"the job for {self.scenario.name} ended early, with status {self.status()}: {last}")

    def advance(self) -> None:
        """The first call starts training, and the second brings on the job's fate."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def status(self) -> int | None:
        return self._process.poll()

    def has_ended(self) -> bool:
        return self.status() is not None
