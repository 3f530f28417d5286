"""Finds deploy/, dashboards/ and the runbook's docs/: bundled in a wheel, at the top of a checkout."""

from __future__ import annotations

from pathlib import Path
from typing import Literal


def folder(name: Literal["deploy", "dashboards", "docs"]) -> Path:
    package = Path(__file__).resolve().parent.parent
    for candidate in (package / "_bundled" / name, package.parent / name):
        if candidate.is_dir():
            return candidate
    raise FileNotFoundError(f"this installation of gradwatch has no {name}/ folder; reinstall it")
