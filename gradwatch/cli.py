"""The command line. Each command is a module with `add_parser(commands)`, which sets `handle`."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version

from gradwatch.commands import compare, demo, drill, explain, grafana, init, inspect, profile, report, run

# DeepSpeed and `torch.distributed.launch` put this before all other arguments. It is meant for the script.
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gradwatch", description="Name the cause of leaks and pruning desyncs in PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"gradwatch {version('gradwatch')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, run, profile, inspect, report, compare, explain, init, drill, grafana):
        command.add_parser(commands)
    arguments = list(sys.argv[1:] if argv is None else argv)
    launcher_arguments = list(itertools.takewhile(_LOCAL_RANK.fullmatch, arguments))
    options = parser.parse_args(arguments[len(launcher_arguments) :])
    options.launcher_arguments = launcher_arguments
    status: int = options.handle(options)
    return status
