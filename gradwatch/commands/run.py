"""`gradwatch run`: a script or any command, watched with no change to its code."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from gradwatch.commands.gate import give_verdict
from gradwatch.commands.scripts import add_script_arguments, other_program, script_command
from gradwatch.records import SEVERITIES


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script or any command, and watch its models",
        usage="gradwatch run [--fail-on SEVERITY] [--min-steps N] [--log-dir DIR] "
        "(SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]",
        description="Run a script as Python would, or any command, and watch the models that it trains and those of "
        "every Python that it starts. Everything after the script, module or command is its own.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        metavar="SEVERITY",
        help="exit with 3 if the script succeeds but had a finding this severe (info, warning or critical), or lost a "
        "thread or worker to an error; and with 4 if it was not watched, or only in part",
    )
    parser.add_argument(
        "--min-steps",
        type=int,
        metavar="N",
        help="exit with 4 if the script succeeds but fewer steps were watched; with 0, --fail-on passes an unseen run",
    )
    add_script_arguments(parser, log_help="keep the run log here, even if the run is healthy")
    parser.set_defaults(handle=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from gradwatch.launch import command, runner

    if options.min_steps is not None and options.min_steps < 0:
        parser.error(f"argument --min-steps: must be 0 or more, not {options.min_steps}")
    conclude = functools.partial(give_verdict, fail_on=options.fail_on, min_steps=options.min_steps)
    if program := other_program(parser, options):
        return command.run(program, conclude)
    return runner.run(script_command(parser, options), options.is_module, conclude)
