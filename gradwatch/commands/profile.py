"""`gradwatch profile`: a few steps of an unchanged script, and where their memory and time went."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from gradwatch.commands.gate import NOT_SEEN, give_verdict
from gradwatch.commands.output import fail, html_problem, show, tell, write_html
from gradwatch.commands.scripts import add_script_arguments, script_command
from gradwatch.config import parse_size, switched_on
from gradwatch.plans import Plan
from gradwatch.profiles import Profile, plan_for
from gradwatch.status import Ending, Status, verdict_of
from gradwatch.support.wording import printable, wrapped

OVER_BUDGET = 3
_STEPS = 5
_LEAST_BUDGET_BYTES = 100_000
_STEPS_TO_SHOW_A_LEAK = 100


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "profile",
        help="show where a script's memory and time go, and what would lower its peak",
        usage="gradwatch profile [--steps N] [--budget SIZE] [--log-dir DIR] [--html FILE] [--json] "
        "(SCRIPT | -m MODULE) [ARGS ...]",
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
    parser.add_argument(
        "--budget",
        type=_budget,
        metavar="SIZE",
        help=f"such as 24GB, or 0.9 of the device: plan the changes that fit it, and exit with {OVER_BUDGET} if over",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the charts, as one self-contained file")
    parser.add_argument("--json", action="store_true", help="print JSON; what the script prints goes to stderr")
    add_script_arguments(parser, log_help="keep the run log here, for `gradwatch compare`")
    parser.set_defaults(handle=functools.partial(_profile, parser))


def _budget(text: str) -> int | float:
    """Returns bytes as an int, or a share of the device as a float."""
    with contextlib.suppress(ValueError):
        number = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
        if 0 < number <= 1:
            return number
    with contextlib.suppress(ValueError, OverflowError):
        # A small number with no unit was surely not meant as bytes.
        if (amount := parse_size(text.strip())) >= _LEAST_BUDGET_BYTES:
            return amount
    problem = f"must be a size with its unit, such as 24GB or 24 GiB, or a share such as 0.9, not {text!r}"
    raise argparse.ArgumentTypeError(problem)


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
        conclude = functools.partial(_conclude, stream, options.json, html, options.budget, options.steps)
        return runner.run(command, options.is_module, conclude, options.steps)


def _conclude(
    stream: TextIO,
    as_json: bool,
    html: Path | None,
    budget: float | None,
    steps: int,
    statuses: Sequence[Status],
    exit_status: int,
    ending: Ending,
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
    profiles = filter(None, (status.best_profile for status in shown))
    if steps and not exit_status and not any(profile.has_evaluation for profile in profiles):
        tell("profile", "to include the script's evaluation, pass --steps 0, which runs it to its end")
    # A job that failed may need more than it had taken by then.
    plans = [_plan(status, budget) if budget and not exit_status else None for status in shown]
    if budget and not any(plans):
        exit_status = exit_status or fail("profile", "--budget cannot be judged, as no peak or no limit was measured")
    elif any(plan and plan.peak_bytes > plan.budget_bytes for plan in plans):
        exit_status = exit_status or OVER_BUDGET
    # Under torchrun all ranks share the terminal and the file, so only rank 0 writes. Each has its own log.
    if all(status.identity.rank for status in statuses):
        return exit_status
    if as_json:
        first, *others = map(_as_data, shown, plans)
        show(json.dumps({**first, "others": others}, indent=2), stream)
    else:
        with_ranks = any(status.identity.world_size > 1 for status in statuses)
        for status, plan in zip(shown, plans, strict=True):
            show("\n" + summary.profile_text(status, with_ranks, has_budget=plan is not None), stream)
            if plan and status.best_profile:
                show("\n".join(["", str(plan), *_caveats(plan, status.best_profile)]), stream)
    if html:
        if problem := write_html(html, _page([*shown, *statuses])):
            return exit_status or fail("profile", problem)
        tell("profile", f"wrote {html}")
    return exit_status


def _caveats(plan: Plan, profile: Profile) -> Iterator[str]:
    """Yields what a reader of the plan alone would miss."""
    if not plan.fits:
        for tip in profile.advice:
            if tip.saves_bytes is None and tip.kind not in ("largest_batch", "data"):
                yield from wrapped("  also try: ", printable(tip.text))
    elif not profile.has_evaluation:
        yield "  this is for training only: no evaluation was measured"


def _page(statuses: Sequence[Status]) -> str:
    """Returns the page of these watches. One that is listed twice keeps its first place."""
    from gradwatch.report import page
    from gradwatch.report.recording import Recording

    distinct = {id(status): status for status in statuses}
    return page.render([Recording(status, (), (), time.time()) for status in distinct.values()])


def _plan(status: Status, budget: float) -> Plan | None:
    profile = status.best_profile
    assert profile
    budget_bytes = budget if isinstance(budget, int) else int(budget * (profile.limit_bytes or 0))
    return plan_for(profile, budget_bytes) if budget_bytes and profile.peak_bytes else None


def _as_data(status: Status, plan: Plan | None) -> dict[str, Any]:
    from gradwatch.report.summary import profile_data

    assert status.best_profile
    planned = {**dataclasses.asdict(plan), "fits": plan.fits} if plan else None
    whose = {"model": status.identity.model, "rank": status.identity.rank}
    return {**whose, **profile_data(status.best_profile), "plan": planned}
