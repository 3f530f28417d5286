"""`gradwatch profile`: a few steps of an unchanged script, and where their memory and time went."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from gradwatch.commands.gate import NOT_SEEN, give_verdict
from gradwatch.commands.output import fail, html_problem, show, tell, write_html
from gradwatch.commands.scripts import add_script_arguments, script_command
from gradwatch.config import switched_on
from gradwatch.records import Ending, Status, verdict_of

_STEPS = 5
_STEPS_TO_SHOW_A_LEAK = 100


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "profile",
        help="show where a script's memory and time go, and what would lower its peak",
        usage="gradwatch profile [--steps N] [--log-dir DIR] [--html FILE] [--json] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script for a few steps, and show the step with the highest peak. The script is then "
        "ended as by os._exit(0), so that it saves nothing on its way out. Everything after the script or module is "
        "the script's own.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=_STEPS,
        metavar="N",
        help=f"steps to run (default: {_STEPS}); 0 lets the script run to its own end",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the charts, as one self-contained file")
    parser.add_argument("--json", action="store_true", help="print JSON; what the script prints goes to stderr")
    add_script_arguments(parser, log_help="keep the run log here, for `gradwatch compare`")
    parser.set_defaults(handle=functools.partial(_profile, parser))


def _profile(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from gradwatch.launch import runner

    if options.steps < 0:
        parser.error(f"argument --steps: must be 0 or more, not {options.steps}")
    if options.html and (problem := html_problem(options.html)):
        parser.error(problem)
    if options.html and not options.html.parent.is_dir():
        parser.error(f"cannot write {options.html}: there is no folder {options.html.parent}")
    if switched_on("GRADWATCH_DISABLE"):
        parser.error("GRADWATCH_DISABLE is set, so nothing would be profiled")
    command = script_command(parser, options)
    # A page that is gone after a few steps is of no use.
    os.environ.setdefault("GRADWATCH_METRICS_PORT", "off")
    # The script may replace the stream, or change its working directory.
    with open(os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding) as stream:
        if options.json:
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        html = options.html.absolute() if options.html else None
        conclude = functools.partial(_conclude, stream, options.json, html)
        return runner.run(command, options.is_module, conclude, options.steps)


def _conclude(
    stream: TextIO, as_json: bool, html: Path | None, statuses: Sequence[Status], exit_status: int, ending: Ending
) -> int:
    from gradwatch.report import summary

    shown = summary.profiled(statuses)
    exit_status = give_verdict(statuses, exit_status, ending, fail_on=None, min_steps=None, with_checks=False)
    if not shown:
        note = "no optimizer step was seen, so there is no profile"
        if any(finding.kind == "out_of_memory" for status in statuses for finding in status.findings):
            note += "; profile it with a batch that fits, to learn the largest and what would save memory"
        tell("profile", note)
        return exit_status or NOT_SEEN
    if not exit_status and verdict_of(statuses) == "clean" and summary.steps_watched(statuses) < _STEPS_TO_SHOW_A_LEAK:
        tell("profile", "so few steps may not show a leak; `gradwatch run` watches the whole script")
    # Under torchrun all ranks share the terminal and the file, so only rank 0 writes. Each has its own log.
    if all(status.identity.rank for status in statuses):
        return exit_status
    if as_json:
        first, *others = map(_as_data, shown)
        show(json.dumps({**first, "others": others}, indent=2), stream)
    else:
        with_ranks = any(status.identity.world_size > 1 for status in statuses)
        show("\n" + "\n\n".join(summary.profile_text(status, with_ranks) for status in shown), stream)
    if html:
        if problem := write_html(html, _page([*shown, *statuses])):
            return exit_status or fail("profile", problem)
        tell("profile", f"wrote {html}")
    return exit_status


def _page(statuses: Sequence[Status]) -> str:
    """Returns the page of these watches. One that is listed twice keeps its first place."""
    from gradwatch.report import page
    from gradwatch.report.recording import Recording

    distinct = {id(status): status for status in statuses}
    return page.render([Recording(status, (), (), time.time()) for status in distinct.values()])


def _as_data(status: Status) -> dict[str, Any]:
    assert status.best_profile
    return {"model": status.identity.model, "rank": status.identity.rank, **dataclasses.asdict(status.best_profile)}
