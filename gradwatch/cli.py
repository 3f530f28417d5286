"""The command line. Each command is a module with `add_parser(commands)`, which sets `handle`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from gradwatch.commands import compare, demo, drill, explain, grafana, init, profile, report, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gradwatch", description="Name the cause of leaks and pruning desyncs in PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"gradwatch {version('gradwatch')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, run, profile, report, compare, explain, init, drill, grafana):
        command.add_parser(commands)
    options = parser.parse_args(argv)
    status: int = options.handle(options)
    return status
