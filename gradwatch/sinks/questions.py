"""The requests that make a job do work: its stacks, a snapshot, and the next step's peak.

The server has one thread, so no request waits for the training. A snapshot is asked for, and fetched later.
"""

from __future__ import annotations

import dataclasses
import ipaddress
import json
import os
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import parse_qs, urlsplit

from gradwatch.sinks.listener import Request, Response, refusal
from gradwatch.snapshots import Snapshot, ThreadStack
from gradwatch.status import Source

# A browser lets another site's page send a header of this kind only if the server agrees, which ours never does.
HEADER = "x-gradwatch"
PATHS_OF_QUESTIONS = "/inspect", "/inspect/answer", "/inspect/withdraw", "/inspect/peak"
MOST_STEPS = 100_000
# A question whose answer has not been asked for in this long is dropped.
_ABANDONED_SECONDS = 10.0
# The training thread is given up on once it has had no event for this long, and for as long as so many steps take.
_PATIENCE_SECONDS = 5.0
_PATIENCE_STEPS = 4
_SECONDS_BETWEEN_PEAKS = 10.0


class Answerer(Protocol):
    """A watch, as the server's thread may ask it. None of these waits."""

    def has_budget(self) -> bool: ...

    def stacks(self) -> list[ThreadStack]: ...

    def ask_for_snapshot(self, steps: int, answer: Callable[[Snapshot | None], None]) -> None:
        """With steps, the answer is what grew in so many. It is None after an error of ours."""

    def ask_for_peak(self) -> None: ...

    def remind(self) -> None: ...

    def forget(self) -> None: ...


@dataclasses.dataclass
class _Question:
    source: Source
    answerer: Answerer
    id: str = dataclasses.field(default_factory=lambda: os.urandom(8).hex())
    asked_at: float = dataclasses.field(default_factory=time.time)
    fetched_at: float = dataclasses.field(default_factory=time.monotonic)
    answers: list[Snapshot | None] = dataclasses.field(default_factory=list)


class Desk:
    """Takes one question at a time."""

    def __init__(self) -> None:
        self._question: _Question | None = None
        self._peak_asked_at: float | None = None

    def answer(self, request: Request, watches: Sequence[tuple[Source, Answerer]]) -> Response:
        address = urlsplit(request.path)
        query = {name: values[-1] for name, values in parse_qs(address.query).items()}
        self._drop_abandoned()
        if address.path == "/inspect/answer":
            return self._fetch(query.get("id"))
        if address.path == "/inspect/withdraw":
            if self._question and self._question.id == query.get("id"):
                self._drop(self._question)
            return _json({})
        if not watches:
            return refusal(HTTPStatus.SERVICE_UNAVAILABLE, "no model is being watched")
        source, answerer = max(watches, key=lambda watch: watch[0].status().last_activity or 0)
        if not answerer.has_budget():
            return refusal(
                HTTPStatus.TOO_MANY_REQUESTS, "questions have used up their share of this job's time; ask again later"
            )
        if address.path == "/inspect/peak":
            return self._ask_for_peak(answerer)
        steps = query.get("steps", "0")
        if not (steps.isascii() and steps.isdecimal() and len(steps) < 10 and int(steps) <= MOST_STEPS):
            return refusal(HTTPStatus.BAD_REQUEST, f"steps must be a whole number from 0 to {MOST_STEPS:,}")
        return self._ask(source, answerer, int(steps))

    def _drop_abandoned(self) -> None:
        if self._question and time.monotonic() - self._question.fetched_at > _ABANDONED_SECONDS:
            self._drop(self._question)

    def _ask(self, source: Source, answerer: Answerer, steps: int) -> Response:
        if self._question:
            return refusal(
                HTTPStatus.CONFLICT, "the job is busy with another question; ask again once that is answered"
            )
        question = self._question = _Question(source, answerer)
        stacks = list(map(dataclasses.asdict, answerer.stacks()))
        answerer.ask_for_snapshot(steps, question.answers.append)
        identity = source.status().identity
        return _json({"id": question.id, "run": identity.run, "rank": identity.rank_among_several, "stacks": stacks})

    def _ask_for_peak(self, answerer: Answerer) -> Response:
        if self._peak_asked_at and time.monotonic() - self._peak_asked_at < _SECONDS_BETWEEN_PEAKS:
            return refusal(HTTPStatus.TOO_MANY_REQUESTS, "a peak was asked for a moment ago, and each slows one step")
        self._peak_asked_at = time.monotonic()
        answerer.ask_for_peak()
        return _json({})

    def _fetch(self, question_id: str | None) -> Response:
        question = self._question
        if question is None or question.id != question_id:
            return refusal(HTTPStatus.NOT_FOUND, "there is no such question; it may have been dropped, so ask again")
        question.fetched_at = time.monotonic()
        if not question.answers and (silence := _silence(question)) is None:
            question.answerer.remind()
            return _json({"is_pending": True, "step": question.source.status().steps})
        self._drop(question)
        if snapshot := next(iter(question.answers), None):
            shown = {"title": snapshot.title, "rows": snapshot.rows(), "notes": snapshot.notes()}
            return _json({"snapshot": snapshot.as_json(), **shown})
        return _json({"why_not": "gradwatch had an internal error" if question.answers else silence})

    def _drop(self, question: _Question) -> None:
        question.answerer.forget()
        self._question = None


def refusal_of(request: Request, has_token: bool, is_local_name: bool) -> Response | None:
    """Returns the answer to a question that must not be served. The token, where one is set, has been checked."""
    if request.method != "POST":
        return refusal(HTTPStatus.METHOD_NOT_ALLOWED, "this makes the job work, so it takes a POST", "Allow: POST")
    if not has_token and not (is_local_name and _is_loopback(request.client)):
        return refusal(
            HTTPStatus.FORBIDDEN, "from beyond loopback, this needs GRADWATCH_METRICS_TOKEN to be set for the job"
        )
    is_from_another_page = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if HEADER not in request.headers or is_from_another_page:
        return refusal(HTTPStatus.FORBIDDEN, "this needs the header X-Gradwatch, and no other site's page may ask")
    return None


def _is_loopback(client: str) -> bool:
    address = ipaddress.ip_address(client)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _silence(question: _Question) -> str | None:
    """Returns why no answer is to be expected, or None if one is."""
    status = question.source.status()
    if status.state != "running":
        return "the watch has ended"
    patience = max(_PATIENCE_SECONDS, _PATIENCE_STEPS * status.step_seconds_total / max(status.steps, 1))
    if time.time() - max(status.last_activity or 0, question.asked_at) < patience:
        return None
    return f"tensors are read on the training thread, which has had no forward, backward or step for {patience:.0f} s"


def _json(data: dict[str, Any]) -> Response:
    return Response(HTTPStatus.OK, json.dumps(data).encode(), "application/json")
