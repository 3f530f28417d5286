"""Runs any command as a child, with each Python under it watched, and passes our signals on to it."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from gradwatch.config import switched_on
from gradwatch.launch.supervisor import Conclude, Supervisor
from gradwatch.launch.workers import crash_of_exit
from gradwatch.records import Ending
from gradwatch.support.wording import printable

# The signals with which people and schedulers stop a job, or ask it for a checkpoint.
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# As shells have it.
_CANNOT_EXECUTE = 126
_SIGNAL_OFFSET = 128


def run(command: Sequence[str], conclude: Conclude) -> int:
    """Runs the command, and returns what `conclude` makes of its watches and its exit status."""
    # A job with no watch is named after this.
    sys.argv[:] = command
    supervisor = None if switched_on("GRADWATCH_DISABLE") else Supervisor(conclude, profile_steps=None)
    try:
        status = _wait_for(command) if hasattr(signal, "sigwaitinfo") else _wait_with_handlers(command)
    except OSError as error:
        hint = "; does it begin with a line such as #!/bin/sh?" if error.strerror == "Exec format error" else ""
        print(printable(f"gradwatch run: cannot run {command[0]}: {error.strerror}{hint}"), file=sys.stderr)
        status = _CANNOT_EXECUTE
    own_status = _SIGNAL_OFFSET - status if status < 0 else status
    if supervisor:
        ending = Ending(crash_of_exit(status, f"`{os.path.basename(command[0])}`"))
        own_status = supervisor.conclude_command(own_status, ending)
    if status == -signal.SIGINT:
        # A calling shell stops its own script only if we end by the same signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return own_status


def _signals() -> set[int]:
    """Returns the signals to pass on. One that is ignored, as under nohup, stays so for the command."""
    numbers = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    return {number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN}


def _wait_for(command: Sequence[str]) -> int:
    awaited = {signal.SIGCHLD, *_signals()}
    # Were it ignored, the command's status would be thrown away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    restore_mask = functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
    try:
        process = subprocess.Popen(command, close_fds=False, preexec_fn=restore_mask)
        while process.poll() is None:
            received = signal.sigtimedwait(awaited, 1)
            # A terminal sends Ctrl-C to the command itself, and a second one would cut its last checkpoint short.
            is_from_terminal = received and received.si_signo != signal.SIGHUP and received.si_code > 0
            if received and received.si_signo != signal.SIGCHLD and not is_from_terminal:
                process.send_signal(received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass  # one that came as the command ended must not cost the summary
    finally:
        restore_mask()
    return process.returncode


def _wait_with_handlers(command: Sequence[str]) -> int:
    """macOS and Windows do not say who sent a signal. There Ctrl-C is taken to have reached the command itself."""
    process = subprocess.Popen(command, close_fds=False)
    for number in _signals():
        is_ctrl_c = number == signal.SIGINT
        signal.signal(number, signal.SIG_IGN if is_ctrl_c else lambda number, _: process.send_signal(number))
    return process.wait()
