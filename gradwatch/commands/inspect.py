"""`gradwatch inspect`: asks a running job where it stands, and what is alive in it."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gradwatch.commands.output import fail, html_problem, show, tell, write_html
from gradwatch.config import read_variable
from gradwatch.snapshots import Snapshot, ThreadStack
from gradwatch.support import job_files, markup
from gradwatch.support.job_files import JobFile
from gradwatch.support.wording import count, printable, table

_REQUEST_SECONDS = 15.0
_POLL_SECONDS = 0.1
_SECONDS_BEFORE_HINT = 10.0
_LONGEST_ANSWER_BYTES = 64 * 2**20


class InspectError(Exception):
    """The message says why the job cannot be asked."""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="ask a running job for its stacks, and for who holds its memory",
        description="Show where a running job's threads stand, and which variables hold its tensors.",
    )
    parser.add_argument(
        "target",
        nargs="?",
        metavar="PID|URL",
        help="the job's process or its page (default: your one job on this machine)",
    )
    parser.add_argument("--steps", type=int, default=0, metavar="N", help="show what grows in the next N steps instead")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the answer as a page")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(handle=_inspect)


def _inspect(options: argparse.Namespace) -> int:
    from gradwatch.report.logformat import decode

    if options.steps < 0:
        return fail("inspect", f"--steps must be 0 or more, not {options.steps}")
    if options.html and (problem := html_problem(options.html)):
        return fail("inspect", problem)
    try:
        target = _find(options.target)
        answer = (
            _visit(target, options.steps)
            if isinstance(target, int)
            else _post(target, f"inspect?steps={options.steps}")
        )
        stacks = [decode(ThreadStack, stack) for stack in answer["stacks"]]
        if not options.json:
            show("\n\n".join([*_heading(answer), *map(str, stacks)]) + "\n")
        if isinstance(target, str):
            answer |= _wait_for_snapshot(target, answer["id"], options.steps)
        snapshot = decode(Snapshot, answer["snapshot"]) if "snapshot" in answer else None
    except InspectError as error:
        return fail("inspect", str(error))
    except (KeyError, TypeError, ValueError):
        return fail("inspect", "the answer is not that of a gradwatch job")
    except KeyboardInterrupt:
        return 130
    why_not = None if snapshot else printable(f"there is no snapshot: {answer.get('why_not')}")
    if options.json:
        figures = snapshot.as_json() if snapshot else {"holders": None, "note": why_not}
        show(json.dumps({"stacks": list(map(dataclasses.asdict, stacks)), **figures}, indent=2))
    else:
        show(str(snapshot or why_not))
    if options.html and (problem := write_html(options.html, _page(stacks, snapshot, why_not))):
        return fail("inspect", problem)
    return 0


def _heading(answer: dict[str, Any]) -> list[str]:
    rank = "" if answer.get("rank") is None else f", rank {answer['rank']}"
    return [printable(f"run {answer['run']}{rank}")] if "run" in answer else []


def _find(target: str | None) -> str | int:
    """Returns the URL of the job's page, or the id of a process that has none."""
    target = target and target.strip()
    if not target:
        jobs = job_files.read(job_files.folder())
        if not jobs:
            raise InspectError("none of your processes on this machine is being watched; name a process id or a URL")
        return _only(jobs)
    if target.isascii() and target.isdecimal():
        jobs = _jobs_under(int(target))
        return _only(jobs) if jobs else int(target)
    return target if "://" in target else f"http://{target}"


def _jobs_under(pid: int) -> list[JobFile]:
    """Returns the process's own job or, as for a launcher, those of its descendants."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)
        family = {child.pid for child in process.children(recursive=True)}
        folders = {job_files.folder(), job_files.folder(process.environ())}
    except psutil.AccessDenied:
        raise InspectError(f"process {pid} is not yours; name the URL of its page") from None
    except (psutil.Error, OverflowError):
        raise InspectError(
            f"there is no process {pid}; if the job has ended, `gradwatch report` shows its log"
        ) from None
    jobs = sorted({job for folder in folders for job in job_files.read(folder)})
    return [job for job in jobs if job.pid == pid] or [job for job in jobs if job.pid in family]


def _only(jobs: Sequence[JobFile]) -> str:
    if len(jobs) > 1:
        rows = table([("PID", "run", "page"), *((str(job.pid), job.run, job.url) for job in jobs)], words=(0, 1, 2))
        raise InspectError("\n".join([f"{len(jobs)} processes are being watched; name one:", *rows]))
    return jobs[0].url


def _visit(pid: int, steps: int) -> dict[str, Any]:
    from gradwatch.launch.visitor import VisitError, visit

    problem = f"process {pid} is not watched, or serves no page"
    if steps:
        raise InspectError(f"{problem}, so its steps are unknown; leave out --steps, or start it with `gradwatch run`")
    try:
        return visit(pid)
    except VisitError as error:
        raise InspectError(f"{problem}, and {error}. `gradwatch run` starts a job that can be asked") from None


def _wait_for_snapshot(url: str, question: str, steps: int) -> dict[str, Any]:
    if steps:
        tell("inspect", f"waiting for {count(steps, 'step')}")
    first_step = None
    hint_at = time.monotonic() + _SECONDS_BEFORE_HINT if steps else math.inf
    try:
        while (answer := _post(url, f"inspect/answer?id={question}")).get("is_pending"):
            first_step = answer.get("step") if first_step is None else first_step
            if answer.get("step") == first_step and time.monotonic() > hint_at:
                hint_at = math.inf
                tell("inspect", "the job runs but has taken no step, as in an evaluation; leave out --steps to ask now")
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        # The job takes one question at a time, so this one would be in the way of the next.
        with suppress(InspectError):
            _post(url, f"inspect/withdraw?id={question}")
        raise
    return answer


def _post(url: str, path: str) -> dict[str, Any]:
    """It follows no redirect and uses no proxy, either of which would be given the token."""
    import http.client

    headers = {"X-Gradwatch": b"1"}
    if token := read_variable("GRADWATCH_METRICS_TOKEN"):
        headers["Authorization"] = f"Bearer {token}".encode(errors="surrogateescape")
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = connect(parts.hostname, parts.port, timeout=_REQUEST_SECONDS)
    except (ValueError, http.client.InvalidURL):
        raise InspectError("name a process id, or a URL such as http://127.0.0.1:19400") from None
    place = parts.netloc.rpartition("@")[2]
    try:
        connection.request("POST", f"{parts.path.removesuffix('/metrics').rstrip('/')}/{path}", headers=headers)
        response = connection.getresponse()
        body = response.read(_LONGEST_ANSWER_BYTES)
    except TimeoutError:
        raise InspectError(f"{place} does not answer: the job is stopped, or one call has held the GIL since") from None
    except (OSError, http.client.HTTPException) as error:
        raise InspectError(f"{place} cannot be reached ({error}); the job may have ended") from None
    finally:
        connection.close()
    if response.status == http.HTTPStatus.UNAUTHORIZED:
        raise InspectError("the job asks for its token; set GRADWATCH_METRICS_TOKEN to the job's value")
    if response.status != http.HTTPStatus.OK:
        raise InspectError(
            f"{place} answers {response.status}: {printable(body[:300].decode(errors='replace').strip())}"
        )
    answer: dict[str, Any] = json.loads(body)
    return answer


def _page(stacks: Sequence[ThreadStack], snapshot: Snapshot | None, why_not: str | None) -> str:
    style = "body{font:15px system-ui,sans-serif;margin:24px;color-scheme:light dark}td,th{padding:2px 10px}"
    head = f'<!doctype html><meta charset="utf-8"><title>gradwatch inspect</title><style>{style}</style>'
    holders = snapshot._repr_html_() if snapshot else markup.line(why_not or "")
    return head + holders + "".join(markup.card(str(stack), "info") for stack in stacks)
