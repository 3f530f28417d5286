"""What pytest says of the test that it is running. It is never imported from here."""

import multiprocessing
import os
import re
import sys
import traceback

from gradwatch.support.masking import mask
from gradwatch.support.wording import printable

_LONGEST_NAME = 300

# The id of the process in which pytest was seen to run a test. A forked worker has another.
_runner_pid = 0


def current_test() -> str | None:
    """Returns the id of the test under way, in a process that has imported pytest."""
    global _runner_pid
    stage = os.environ.get("PYTEST_CURRENT_TEST") if "_pytest" in sys.modules else None
    if not stage:
        return None
    # A program that a test has started inherits the variable.
    if not _runner_pid and multiprocessing.parent_process() is None and _is_called_by_pytest():
        _runner_pid = os.getpid()
    return re.sub(r" \((setup|call|teardown)\)$", "", stage)


def shown(test: str | None) -> str | None:
    """Returns a test's id as it may be printed. Its parameters can hold anything."""
    return test and printable(mask(test))[:_LONGEST_NAME]


def is_test_runner() -> bool:
    """Whether this process runs tests. Its exit status then tells of those, and not of any training."""
    return _runner_pid == os.getpid()


def _is_called_by_pytest() -> bool:
    return any(frame.f_globals.get("__name__") == "_pytest.runner" for frame, _ in traceback.walk_stack(None))
