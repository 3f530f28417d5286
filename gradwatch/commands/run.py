"""`gradwatch run`: a script, watched with no change to its code."""

from __future__ import annotations

import argparse
import functools
import os
from typing import Any

from gradwatch.config import read_settings
from gradwatch.records import SEVERITIES


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a script and watch its models",
        usage="gradwatch run [--fail-on SEVERITY] [--min-steps N] [--log-dir DIR] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script as Python would, and watch the models that it trains. "
        "Everything after the script or module is the script's own.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        metavar="SEVERITY",
        help="exit with 3 if the script succeeds but had a finding this severe: info, warning or critical",
    )
    parser.add_argument(
        "--min-steps",
        type=int,
        default=0,
        metavar="N",
        help="exit with 4 if the script succeeds but fewer steps were watched, so that a check cannot pass unseen",
    )
    parser.add_argument("--log-dir", metavar="DIR", help="keep the run log here, even if the run is healthy")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handle=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from gradwatch.launch import runner

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if options.min_steps < 0:
        parser.error(f"argument --min-steps: must be 0 or more, not {options.min_steps}")
    if not command:
        parser.error("name a script, or a module after -m")
    if not options.is_module and not os.path.exists(command[0]):
        hint = "; leave out `python`" if command[0].startswith("python") else ""
        if command[0] == "torchrun":
            hint = "; write `torchrun [OPTIONS] -m gradwatch run SCRIPT`"
        parser.error(f"can't open file {command[0]!r}: No such file or directory{hint}")
    if options.log_dir is not None:
        try:
            os.environ["GRADWATCH_LOG_DIR"] = str(read_settings(log_dir=options.log_dir).log_dir)
        except ValueError as error:
            parser.error(str(error).replace("log_dir", "--log-dir", 1))
    return runner.run(command, options.is_module, options.fail_on, options.min_steps)
