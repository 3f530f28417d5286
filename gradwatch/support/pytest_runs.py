"""What pytest says of the test that it is running. It is never imported from here."""

import os
import re
import sys

from gradwatch.support.masking import mask
from gradwatch.support.wording import printable

_LONGEST_NAME = 300

_has_run_a_test = False


def current_test() -> str | None:
    """Returns the id of the test under way. A program that a test has started inherits the variable, and is no test."""
    global _has_run_a_test
    stage = os.environ.get("PYTEST_CURRENT_TEST") if "_pytest" in sys.modules else None
    if not stage:
        return None
    _has_run_a_test = True
    return re.sub(r" \((setup|call|teardown)\)$", "", stage)


def shown(test: str | None) -> str | None:
    """Returns a test's id as it may be printed. Its parameters can hold anything."""
    return test and printable(mask(test))[:_LONGEST_NAME]


def is_test_runner() -> bool:
    return bool(current_test() or _has_run_a_test)
