"""What a running job serves to a browser."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gradwatch.report import page
from gradwatch.report.recording import Recording

_PROCESS = os.urandom(8).hex()


def html(recordings: Sequence[Recording]) -> bytes:
    return page.render(recordings, job=_job()).encode()


def view(recordings: Sequence[Recording]) -> bytes:
    return page.view(recordings, job=_job()).encode()


def locked() -> bytes:
    return page.render([], job="").encode()


def _job() -> str:
    """By this, a page tells its own job from a later one on the same port."""
    return f"{_PROCESS}-{os.getpid()}"
