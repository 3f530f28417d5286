"""`gradwatch report`: a saved run as text, JSON or one HTML file."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from gradwatch.commands.output import default_logs, fail, html_problem, show, tell, write_html


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show a saved run",
        description="Show the latest run in a folder of run logs, with its ranks merged. Needs no torch.",
    )
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        default=[default_logs()],
        metavar="DIR",
        help="a folder of run logs, or log files (default: $GRADWATCH_LOG_DIR, else gradwatch-logs)",
    )
    parser.add_argument("--run", metavar="NAME", help="show this run instead of the latest")
    parser.add_argument("--list", action="store_true", help="list the runs, with their dates, steps and verdicts")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the page, as one self-contained file")
    parser.set_defaults(handle=_report)


def _report(options: argparse.Namespace) -> int:
    from gradwatch.report import page, summary
    from gradwatch.report.choice import choose_job, listing, listing_text
    from gradwatch.report.reader import LogError, read_logs

    notes: list[str] = []
    if options.list and (options.html or options.run):
        return fail("report", "--list shows every run, so it takes neither --run nor --html")
    try:
        recordings = read_logs(options.paths, notes)
        job, remarks, hints = ([], [], []) if options.list else choose_job(recordings, options.run)
    except LogError as error:
        return fail("report", str(error))
    notes += remarks
    if options.html:
        if problem := html_problem(options.html) or write_html(options.html, page.render(job, others=notes)):
            return fail("report", problem)
        hints.append(f"wrote {options.html}")
    if options.list:
        runs = listing(recordings)
        show(json.dumps(runs, indent=2) if options.json else listing_text(runs))
    else:
        show(json.dumps(summary.as_data(job), indent=2) if options.json else summary.as_text(job))
    for note in (*notes, *hints):
        tell("report", note)
    return 0
