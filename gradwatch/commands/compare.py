"""`gradwatch compare`: what a change did to a job's memory, as a table or as a gate for CI."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradwatch.commands.output import default_logs, fail, show, tell
from gradwatch.module_tree import FIGURES
from gradwatch.status import verdict_of
from gradwatch.support.wording import names, printable

if TYPE_CHECKING:
    from gradwatch.report.comparison import Comparison
    from gradwatch.report.recording import Recording

GREW = 3


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="compare the memory of two saved runs",
        description="Show two runs side by side, with the modules that changed most. Each is a folder of run logs, "
        "whose latest run counts; a log file; or the name of a run in $GRADWATCH_LOG_DIR or gradwatch-logs.",
    )
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--max-growth",
        type=_percent,
        metavar="PERCENT",
        help=f"exit with {GREW} if any stage's peak or the saved bytes grew by more than this; time never counts",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(handle=_compare)


def _percent(text: str) -> Fraction:
    try:
        # Through float, which is quick on any exponent, and back through text, so that 0.1 is a tenth exactly.
        percent = Fraction(repr(float(text.strip().removesuffix("%"))))
    except ValueError:
        percent = Fraction(-1)
    if percent < 0:
        raise argparse.ArgumentTypeError(f"must be a percentage from 0 up, such as 5 or 2.5, not {text!r}")
    return percent


def _compare(options: argparse.Namespace) -> int:
    from gradwatch.report.comparison import GATED, compare
    from gradwatch.report.reader import LogError

    try:
        old = _read(options.old)
        new = _read(options.new)
    except LogError as error:
        return fail("compare", str(error))
    comparisons, unpaired = compare(old, new)
    limit = options.max_growth
    excesses = [] if limit is None else _excesses(comparisons, limit)
    doubts = [f"only one of the runs has {names(unpaired)}"] if unpaired else []
    if doubt := _doubt_about(new, old):
        doubts.append(doubt)
    if all(comparison.figures[name].change is None for comparison in comparisons for name in GATED):
        doubts.append("the runs have no peak and no saved bytes in common")
    runs = {"old": old[0].status.identity.run, "new": new[0].status.identity.run}
    if options.json:
        show(json.dumps({**runs, "grew": bool(excesses), "models": list(map(_as_data, comparisons))}, indent=2))
    else:
        lines = [f"{side}: run {run}" for side, run in runs.items()]
        for comparison in comparisons:
            lines += ["", *comparison.lines()]
        show("\n".join(map(printable, lines)))
    for excess in excesses:
        tell("compare", f"exiting with {GREW}, as {excess}")
    if doubts and limit is not None and not excesses:
        return fail("compare", f"--max-growth cannot pass, as {'; and '.join(doubts)}")
    for doubt in doubts:
        tell("compare", doubt)
    return GREW if excesses else 0


def _excesses(comparisons: Sequence[Comparison], percent: Fraction) -> list[str]:
    """Returns a clause for each gated figure that grew by more than this."""
    from gradwatch.report.comparison import GATED

    excesses = []
    for comparison in comparisons:
        for name in GATED:
            pair = comparison.figures[name]
            if pair.grew_past(percent):
                growth = f"{pair.change:,} bytes, more than {float(percent):g}%"
                excesses.append(f"{GATED[name]} of {comparison.model} grew by {growth}")
    return excesses


def _doubt_about(new: Sequence[Recording], old: Sequence[Recording]) -> str | None:
    """Returns why the new run's figures may not be those of a whole job."""
    from gradwatch.report.merge import NO_LOG

    statuses = [recording.status for recording in new]
    if verdict_of(statuses) == "failed":
        return "the new run failed"
    if any(status.state == "running" for status in statuses):
        return "the new run was killed, or is still running"
    # Two runs of which the same ranks were watched still compare.
    ranks_unseen_before = {note for recording in old for note in recording.status.unseen if note.startswith(NO_LOG)}
    for status in statuses:
        for note in status.unseen:
            if note not in ranks_unseen_before:
                return f"the new run is partial: {note}"
    return None


def _read(argument: str) -> Sequence[Recording]:
    """Returns the job that an argument names: a folder, a file, or a run in the default folder."""
    from gradwatch.report.choice import choose_job
    from gradwatch.report.reader import LogError, read_logs

    path = Path(os.path.expanduser(argument))
    problems: list[str] = []
    is_run_name = not os.path.lexists(path) and os.sep not in argument and default_logs().is_dir()
    if is_run_name:
        try:
            job = choose_job(read_logs([default_logs()], problems), run=argument).job
        except LogError as error:
            raise LogError(f"there is no {path}, and in {default_logs()} {error}") from None
    else:
        job = choose_job(read_logs([path], problems), run=None).job
    for problem in problems:
        tell("compare", problem)
    if not any(recording.steps for recording in job):
        raise LogError(f"the run {job[0].status.identity.run} in {argument} has no step to compare")
    return job


def _as_data(comparison: Comparison) -> dict[str, Any]:
    return {
        "model": comparison.model,
        **{name: {**asdict(pair), "change": pair.change} for name, pair in comparison.figures.items()},
        "modules": [{key: getattr(module, key) for key in ("name", *FIGURES)} for module in comparison.modules],
        "notes": comparison.notes,
    }
