"""What the agent lends to every monitor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gradwatch.config import Settings
from gradwatch.guard import Guard
from gradwatch.records import Finding, Identity


@dataclass(frozen=True)
class Context:
    settings: Settings
    identity: Identity
    guard: Guard
    # report(scope, {cause: finding}) states all that is wrong in a scope now: new causes open,
    # known ones are updated, and those left out resolve.
    report: Callable[[str, Mapping[str, Finding]], None]
    # The step under way, counted from 1.
    step: Callable[[], int]
