"""Runs any command as a child, with each Python under it watched, and passes our signals on to it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from gradwatch.config import switched_on
from gradwatch.launch.supervisor import Conclude, Supervisor
from gradwatch.launch.workers import crash_of_exit
from gradwatch.status import Ending
from gradwatch.support.wording import printable

# The signals with which people and schedulers stop a job, or ask it for a checkpoint.
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# A terminal, a scheduler or `pkill` signals the command too, and a second signal would cut its last checkpoint short.
# So an idle process stands beside the command, with the same words in its arguments, and says if it had the signal.
_WITNESS = """import os, signal
while asked := os.read(0, 1): os.write(1, b"1" if signal.sigtimedwait(asked, 0.2) else b"0")"""
_PR_SET_PDEATHSIG = 1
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
    set_process_option = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def prepare_command() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # SIGKILL cannot be passed on, and the command must not train on unseen.
        if set_process_option:
            set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)

    witness_command = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
    try:
        with subprocess.Popen(witness_command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as witness:
            process = subprocess.Popen(command, close_fds=False, preexec_fn=prepare_command)
            while process.poll() is None:
                received = signal.sigtimedwait(awaited, 1)
                if received and received.si_signo != signal.SIGCHLD and not _has_had(witness, received.si_signo):
                    process.send_signal(received.si_signo)
        while signal.sigtimedwait(awaited, 0):
            pass  # one that came as the command ended must not cost the summary
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process.returncode


def _has_had(witness: subprocess.Popen[bytes], number: int) -> bool:
    assert witness.stdin and witness.stdout
    with contextlib.suppress(OSError):
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"1"
    return False


def _wait_with_handlers(command: Sequence[str]) -> int:
    """macOS and Windows cannot wait for a signal. There Ctrl-C is taken to have reached the command itself."""
    process = subprocess.Popen(command, close_fds=False)
    for number in _signals():
        is_ctrl_c = number == signal.SIGINT
        signal.signal(number, signal.SIG_IGN if is_ctrl_c else lambda number, _: process.send_signal(number))
    return process.wait()
