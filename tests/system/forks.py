"""Runs commands as `python` would, in children of a server that has imported torch. That saves four seconds each.

Use `scripts.python` where it matters how the process starts: what it imports and when, a variable that torch or libc
reads as it loads, or the memory that the process shares with others.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gradwatch.report.reader import read_logs
from gradwatch.status import Status
from tests.support import ROOT
from tests.system.scripts import RUN, TIMEOUT_SECONDS, environment

# Read before any test has changed it, since one server outlives the test that starts it.
_SERVER_ENVIRONMENT = environment()


def new_server(imports=()):
    """Returns the socket of a new fork_server.py, which ends when the socket is closed."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, Path(__file__).with_name("fork_server.py"), *imports]
        subprocess.run(command, stdin=theirs, stdout=subprocess.DEVNULL, cwd=ROOT, env=_SERVER_ENVIRONMENT, check=True)
    return ours


_shared_server = functools.cache(new_server)


class Child:
    """A forked command, with those methods of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, streams, variables, folder=".", server=None):
        self.args = [str(argument) for argument in arguments]
        self.returncode = self.stdin = self.stdout = None
        self._channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(server or _shared_server(), [b"."], [theirs.fileno(), *streams])
        request = [os.path.abspath(folder), self.args, environment(**variables)]
        self._channel.sendall(json.dumps(request).encode() + b"\n")
        self.pid = self._read_number()

    def _read_number(self):
        with self._channel.makefile("rb", buffering=0) as lines:
            line = lines.readline()
        assert line, "the fork server has gone; its error is on stderr"
        return int(line)

    def _has_ended(self, within):
        if self.returncode is None and select.select([self._channel], [], [], within)[0]:
            with self._channel:
                self.returncode = self._read_number()
        return self.returncode is not None

    def poll(self):
        self._has_ended(within=0)
        return self.returncode

    def wait(self, timeout=TIMEOUT_SECONDS):
        if not self._has_ended(within=timeout):
            self.kill()
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, text=""):
        with self.stdin:
            self.stdin.write(text)
        printed = self.stdout.read()
        self.wait()
        return printed, None


@contextlib.contextmanager
def started(*arguments, **variables):
    """Yields a running command whose `stdin` and `stdout` are pipes for text. It is terminated afterwards."""
    (their_input, to_them), (from_them, their_output) = os.pipe(), os.pipe()
    with open(to_them, "w") as stdin, open(from_them) as stdout:
        try:
            child = Child(arguments, [their_input, their_output, 2], variables)
        finally:
            os.close(their_input)
            os.close(their_output)
        child.stdin, child.stdout = stdin, stdout
        try:
            yield child
        finally:
            child.send_signal(signal.SIGTERM)
            # A job that has been stopped would never act on the signal above.
            child.send_signal(signal.SIGCONT)
            child.wait()


def forked(*arguments, stdin="", **variables):
    """Runs a script, or `-m` and a module, to its end. It takes and returns the same as `scripts.python`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stdin").write_text(stdin)
        with _streams(Path(folder, "stdin"), Path(folder)) as streams:
            child = Child(arguments, streams, variables)
        child.wait()
        stdout, stderr = (Path(folder, name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)


@contextlib.contextmanager
def _streams(source, folder):
    with open(source) as stdin, open(folder / "stdout", "a") as stdout, open(folder / "stderr", "a") as stderr:
        yield [stdin.fileno(), stdout.fileno(), stderr.fileno()]


def run_forked(jobs, server=None):
    """Runs each job, which is a new folder, the arguments of `python`, and variables.

    The job runs in its folder, and leaves there the files `stdout`, `stderr` and `status`.
    """
    for name, arguments, variables in jobs:
        folder = Path(name)
        folder.mkdir()
        with _streams(os.devnull, folder) as streams:
            child = Child(arguments, streams, variables, folder, server)
        (folder / "status").write_text(str(child.wait()))


@dataclass
class Outcome:
    exit_status: int
    stdout: str
    stderr: str
    watches: list[Status]

    @property
    def alarms(self):
        return [finding for watch in self.watches for finding in watch.findings if finding.severity != "info"]


def run_many(commands, server=None):
    """Runs {name: [script, *arguments]} under `gradwatch run`, each in its own process; "unwatched" is left so."""
    jobs = []
    for name, command in commands.items():
        arguments = [*RUN, "--fail-on", "warning", "--log-dir", "logs", *command]
        jobs.append([name, arguments, {"GRADWATCH_DISABLE": "1"} if name == "unwatched" else {}])
    run_forked(jobs, server)
    return {name: _outcome(Path(name)) for name in commands}


def _outcome(folder):
    status, stdout, stderr = ((folder / name).read_text() for name in ("status", "stdout", "stderr"))
    recordings = read_logs(folder.glob("logs"), [])
    return Outcome(int(status), stdout, stderr, [recording.status for recording in recordings])
