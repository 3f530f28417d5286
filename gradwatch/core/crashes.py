"""The error that ended a job, as plain data with no secret in it."""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterable

from gradwatch.read import frames, last_statement
from gradwatch.records import Crash
from gradwatch.support import masking
from gradwatch.support.exit_hooks import Line
from gradwatch.support.guard import Guard
from gradwatch.support.wording import printable

# A long message keeps this many characters of each end: a loader's error ends with its cause, and most begin with it.
_KEPT_START = 250
_KEPT_END = 350
# Masking reads at most this many characters of each end.
_LONGEST_READ = 20_000
# What gloo, NCCL and the store raise on a rank whose peer has died, or does not come.
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|Broken pipe|NCCL.* abort"
    r"|Timed out waiting \d+ms for (send|recv)|collective operation timeout"
)

# The id of the error that the parent was handling when it forked this process.
_inherited_error = 0


def crash_of(error: BaseException | None, exit_line: Line | None = None) -> Crash | None:
    """Describes an error. Returns None for what is no failure: an exit with status 0, or a generator's closing."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and (error.code is None or (isinstance(error.code, int) and not error.code)):
        # An exit with 0 from a `finally` block hides the failure that was passing through it.
        earlier = error.__context__
        return crash_of(earlier) if earlier and last_statement.is_passing_through(earlier) else None
    return Guard().run("crash", _describe, error, exit_line) or Crash(printable(type(error).__name__), "")


def handled_error() -> BaseException | None:
    """Returns the error that this thread is handling, unless it is the parent's: a fork in `except` inherits that."""
    error = sys.exc_info()[1]
    return None if id(error) == _inherited_error else error


def preemption(models: Iterable[object]) -> Crash | None:
    """Returns a crash if one of these models' Lightning trainers got SIGTERM, which it answers by exiting with 0."""
    for model in models:
        connector = getattr(vars(model).get("_trainer"), "__dict__", {}).get("_signal_connector")
        if getattr(connector, "__dict__", {}).get("received_sigterm") is True:
            return Crash("SIGTERM", "Lightning stopped the training, as it does when a job is preempted")
    return None


def _describe(error: BaseException, exit_line: Line | None) -> Crash:
    # A launcher's worker, and many a script, catches the error and exits with 1.
    if isinstance(error, SystemExit) and not isinstance(error.code, str) and error.__context__:
        error = error.__context__
        exit_line = None
    # Unlike str(error), this gives a placeholder where the error's own `__str__` raises.
    text = str(traceback.TracebackException(type(error), error, None, lookup_lines=False, compact=True))
    site = frames.site(*exit_line) if exit_line else frames.raising_site(error)
    return Crash(
        printable(type(error).__name__),
        printable(_message(text)),
        is_echo=isinstance(error, RuntimeError) and bool(_PEER_IS_GONE.search(text)),
        location=printable(str(site)) if site else None,
        function=printable(site.function) if site else None,
        source=printable(site.source) if site else None,
        time=time.time(),
    )


def _message(text: str) -> str:
    """Returns an error's text on one short line. It is masked before it is cut, since a cut can hide a secret."""
    if len(text) > 2 * _LONGEST_READ:
        text = f"{text[:_LONGEST_READ]} ... {text[-_LONGEST_READ:]}"
    masking.learn()
    # A worker's error quotes its traceback, with the ^ and ~ that underline each line.
    message = " ".join(word for word in masking.mask(text).split() if word.strip("^~"))
    if len(message) <= _KEPT_START + _KEPT_END:
        return message
    return f"{message[:_KEPT_START]} ... {message[-_KEPT_END:]}"


def _note_inherited_error() -> None:
    global _inherited_error
    _inherited_error = id(sys.exc_info()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited_error)
