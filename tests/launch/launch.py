"""Starts scripts as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from gradwatch.records import Status
from gradwatch.report.reader import read_logs
from tests.support import ROOT

RUN = ("-m", "gradwatch", "run")


def write(name, *parts):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, parts)))
    return path


def environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT), **variables}


def python(*arguments, stdin="", **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=environment(**variables), timeout=600
    )


@dataclass
class Outcome:
    exit_status: int
    stdout: str
    stderr: str
    watches: list[Status]

    @property
    def alarms(self):
        return [finding for watch in self.watches for finding in watch.findings if finding.severity != "info"]


def run_many(commands, imports=()):
    """Runs {name: [script, *arguments]} under `gradwatch run`, each in its own process; "unwatched" is left so."""
    jobs = []
    for name, command in commands.items():
        Path(name).mkdir()
        arguments = ["run", "--fail-on", "warning", "--log-dir", "logs", *map(str, command)]
        jobs.append([name, arguments, {"GRADWATCH_DISABLE": "1"} if name == "unwatched" else {}])
    # Optimizers import torch._dynamo on first use, which takes seconds.
    result = python(Path(__file__).with_name("forks.py"), stdin=json.dumps([["torch._dynamo", *imports], jobs]))
    assert result.returncode == 0, result.stderr
    return {name: _outcome(Path(name)) for name in commands}


def _outcome(folder):
    status, stdout, stderr = ((folder / name).read_text() for name in ("status", "stdout", "stderr"))
    recordings = read_logs(folder.glob("logs"), [])
    return Outcome(int(status), stdout, stderr, [recording.status for recording in recordings])
