"""Serves /metrics and the live page. The watches of a process share one server."""

from __future__ import annotations

import errno
import hmac
import ipaddress
import os
import socket
import time
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gradwatch.config import Settings
from gradwatch.records import Finding
from gradwatch.report.recording import Recording, record
from gradwatch.sinks.discovery import Announcement
from gradwatch.sinks.forks import load
from gradwatch.sinks.listener import Listener, Request, Response, refusal
from gradwatch.sinks.questions import PATHS_OF_QUESTIONS, Answerer, Desk, refusal_of
from gradwatch.sinks.scrapers import LONGEST_WAIT_SECONDS, Scrapers
from gradwatch.status import Ending, Identity, Source, Status, verdict_of
from gradwatch.support import job_files
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import pass_on, tolerating
from gradwatch.support.locks import reentrant_lock

# Names that no web page can point at loopback. Docker Desktop and Podman reach the host's by the last two.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
# A watch that ends before the others does not wait: Prometheus is shown its last state for a while instead.
_ENDED_SECONDS = 60.0
_MOST_ENDED = 8
_MOST_CLOSED = 4
# A page that has lost its job asks again every second.
_PAGE_SECONDS = 3.0
_PAGE = "a page"
_HTML = "text/html; charset=utf-8"
_CHALLENGE = "WWW-Authenticate: Bearer"

_lock = reentrant_lock()
_shared: _Server | None = None
# The servers that closed with a page or a Prometheus left waiting to hear how the job ends, oldest first.
_closed: list[_Server] = []


class _EndedRecording(NamedTuple):
    # When its status last changed, by the monotonic clock.
    changed_at: float
    recording: Recording


class Endpoint:
    """One watch's place on the server. `url` is None if nothing is served."""

    def __init__(
        self, source: Source, settings: Settings, guard: Guard, local_rank: int = 0, answerer: Answerer | None = None
    ) -> None:
        global _shared
        self.answerer = answerer
        self.source = source
        self.settings = settings
        self.guard = guard
        self._closing = reentrant_lock()
        self.url: str | None = None
        self._server: _Server | None = None
        if settings.port is None:
            return
        # Port 0 picks any free port, whatever the rank.
        port = settings.port + local_rank if settings.port else 0
        with _lock:
            try:
                _shared = _shared or _Server(settings, port, guard)
            except (OSError, TypeError) as error:
                pass_on(error)
                # bind() raises TypeError for a host name that cannot be encoded.
                guard.say_once("server", f"cannot serve on {settings.host!r} ({error}); there is no /metrics or page")
                return
            self._server = _shared
            self._server.add(self)
            self.url = self._server.url

    def emit(self, finding: Finding) -> None:
        """Sends the news to open pages, since a page in a hidden tab does not ask as a scraper does."""
        self.flush(wait=False)

    def flush(self, wait: bool) -> None:
        if server := self._server:
            server.wake()

    def close(self) -> None:
        """Takes the watch off the server, which closes with its last watch.

        The last watch first waits until Prometheus, if it is scraping, has seen how they all ended. If another thread
        is closing this endpoint, the call waits for that thread.
        """
        # A forked child has no server, and the lock may have been held at the fork.
        if self._server is None or self._server is not _shared:
            return
        with self._closing:
            if server := self._server:
                try:
                    self._show_end(server)
                finally:
                    self._leave(server)

    def _show_end(self, server: _Server) -> None:
        status = self.source.status()
        if status.state == "running":
            return
        with _lock:
            server.remember(record(self.source))
            server.wake()
            if len(server.endpoints) > 1:
                server.remove(self)
                return
        urgent = any(map(_is_urgent, server.lately_ended()))
        # With a gateway, the news does not depend on Prometheus finding this process in time.
        announced = self.settings.discovery_dir is not None and not self.settings.pushgateway
        server.scrapers.wait_until_told(status.identity, urgent=urgent, announced=announced)

    def _leave(self, server: _Server) -> None:
        global _shared
        with _lock:
            server.remove(self)
            if not server.endpoints and server is _shared:
                _shared = None
                server.close()
                _keep_for_its_audience(server)
            self._server = None


def close_endpoint(watch: Identity) -> None:
    """Closes a watch's endpoint ahead of its other sinks, if it is still open."""
    if server := _shared:
        for endpoint in server.endpoints:
            if endpoint.source.status().identity == watch:
                endpoint.close()


def amend(status: Status) -> None:
    """Replaces the status of a watch that has ended, on the server that showed it."""
    with _lock:
        if _shared:
            _shared.amend(status)
        for server in _closed:
            server.amend(status)


def serve_once_more(ending: Ending) -> None:
    """Tells how the job ended to the pages and scrapers that saw only the end of a watch. Call it at exit."""
    while _closed:
        server = _closed.pop()
        server.apply_to_last_watch(ending)
        if server.has_untold_news:
            server.serve_once_more()


def _keep_for_its_audience(server: _Server) -> None:
    """Keeps a server that has just closed, if anyone saw a watch end there. It takes those over from older servers."""
    for older in _closed:
        older.hand_audience_to(server)
    _closed[:] = [kept for kept in (*_closed, server) if kept.audience]
    if len(_closed) > _MOST_CLOSED:
        # A scraper is in one audience only, whereas every server of a sweep can have had a page.
        with_page_only = (kept for kept in _closed if kept.audience.keys() == {_PAGE})
        _closed.remove(next(with_page_only, _closed[0]))


class _Server:
    def __init__(self, settings: Settings, port: int, guard: Guard) -> None:
        # These two are replaced, never changed, so that the listener's thread needs no lock.
        self.endpoints: tuple[Endpoint, ...] = ()
        self._ended: tuple[_EndedRecording, ...] = ()
        self.scrapers = Scrapers()
        # Once the server has closed: the clients that saw a watch end, each with the seconds to wait for its return.
        self.audience: dict[str, float] = {}
        # A watch's status has changed since the server closed.
        self.has_untold_news = False
        self._guard = guard
        self._desk = Desk()
        self._job_file: Path | None = None
        # By this, a page tells its own job from a later one on the same port.
        self._job = os.urandom(8).hex()
        self._settings = replace(settings, on_finding=None)
        self._announcements: dict[Path, Announcement] = {}
        self._listener = self._listen(settings.host.strip("[]"), port, guard)
        address = ipaddress.ip_address(self._listener.address)
        self._on_loopback = address.is_loopback
        host = f"[{address}]" if address.version == 6 else str(address)
        # A server on every interface is found from elsewhere by the machine's name, and from here on loopback.
        target_host = socket.gethostname() if address.is_unspecified else host
        url_host = "127.0.0.1" if address.is_unspecified else host
        self._target = f"{target_host}:{self._listener.port}"
        self.url = f"http://{url_host}:{self._listener.port}"
        self._listener.start()

    def add(self, endpoint: Endpoint) -> None:
        settings = endpoint.settings
        self.endpoints = (*self.endpoints, endpoint)
        self._guard = endpoint.guard
        self._job_file = self._job_file or job_files.write(self.url, endpoint.source.status().identity.run)
        if settings.host != self._settings.host or settings.port not in (0, self._settings.port):
            endpoint.guard.say_once(
                "server",
                f"the watches of a process share one server, so this one is on {self._settings.host} "
                f"port {self._listener.port} too",
            )
        folder = settings.discovery_dir
        if folder and folder not in self._announcements:
            self._announcements[folder] = Announcement(folder, self._target, endpoint.guard)

    def remove(self, endpoint: Endpoint) -> None:
        self.endpoints = tuple(other for other in self.endpoints if other is not endpoint)
        folders_in_use = {other.settings.discovery_dir for other in self.endpoints}
        for folder in self._announcements.keys() - folders_in_use:
            self._announcements.pop(folder).close()

    def remember(self, recording: Recording) -> None:
        """Keeps an ended watch on show. To make room, the oldest goes, but first the oldest that went well."""
        kept = list(self._ended)
        if len(kept) == _MOST_ENDED:
            went_well = (index for index, ended in enumerate(kept) if not _went_wrong(ended.recording))
            del kept[next(went_well, 0)]
        self._ended = (*kept, _EndedRecording(time.monotonic(), recording))

    def amend(self, status: Status) -> None:
        kept = list(self._ended)
        for index, (_, recording) in enumerate(kept):
            if recording.status.identity == status.identity:
                kept[index] = _EndedRecording(time.monotonic(), replace(recording, status=status))
                self.has_untold_news = True
        self._ended = tuple(kept)

    def apply_to_last_watch(self, ending: Ending) -> None:
        """Shows the job's ending on this server's last watch, since the audience knows of no later watch."""
        status = self._ended[-1].recording.status if self._ended else None
        if status and (self.has_untold_news or ending.applied_to(status) != status):
            self.amend(ending.applied_to(status))

    def hand_audience_to(self, later: _Server) -> None:
        """Forgets the clients that a later server will tell. A page stays with its port."""
        for client in later.audience:
            if client != _PAGE or later.url == self.url:
                self.audience.pop(client, None)

    def serve_once_more(self) -> None:
        try:
            self._listener = Listener(self._listener.address, self._listener.port, self._answer)
        except OSError as error:  # another job has the port by now
            pass_on(error)
            return
        began = time.monotonic()
        announcement = None
        if folder := self._settings.discovery_dir:
            announcement = Announcement(folder, self._target, self._guard)
            # Prometheus has to find the job again first.
            for scraper in self.audience.keys() - {_PAGE}:
                self.audience[scraper] = LONGEST_WAIT_SECONDS
        try:
            self._listener.serve_while(lambda: time.monotonic() - began < max(self.audience.values(), default=0))
        finally:
            if announcement:
                announcement.close()

    def lately_ended(self) -> list[Status]:
        now = time.monotonic()
        return [ended.recording.status for ended in self._ended if now - ended.changed_at < _ENDED_SECONDS]

    def wake(self) -> None:
        self._listener.wake()

    def close(self) -> None:
        has_page = self._listener.has_open_answer
        self._listener.close()
        self._desk = Desk()
        if self._job_file:
            with tolerating(OSError):
                self._job_file.unlink()
        self.audience = self.scrapers.told_of_an_end()
        if has_page:
            self.audience[_PAGE] = _PAGE_SECONDS
        self.has_untold_news = False

    def _listen(self, host: str, port: int, guard: Guard) -> Listener:
        try:
            return Listener(host, port, self._answer)
        except OverflowError:
            problem = "is past 65535"
        except OSError as error:
            pass_on(error)
            if not port or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            problem = "is taken" if error.errno == errno.EADDRINUSE else "is not permitted"
        listener = Listener(host, 0, self._answer)
        guard.say_once("port", f"port {port} {problem}; serving on port {listener.port} instead")
        return listener

    def _answer(self, request: Request) -> Response:
        if self._on_loopback and not self._is_local(request.headers.get("host", "localhost")):
            return refusal(HTTPStatus.FORBIDDEN, "on loopback, the Host header must be localhost or a loopback address")
        path = request.path.partition("?")[0]
        if self._settings.token and not _has_token(request, self._settings.token):
            # A person gets the page with nothing in it, which asks for the token.
            if path == "/" and "text/html" in request.headers.get("accept", ""):
                return Response(HTTPStatus.UNAUTHORIZED, _page().render([], "").encode(), _HTML, (_CHALLENGE,))
            return refusal(HTTPStatus.UNAUTHORIZED, "a bearer token is required", _CHALLENGE)
        endpoints = self.endpoints
        if not endpoints and not self.audience:
            return refusal(HTTPStatus.SERVICE_UNAVAILABLE, "no model is being watched")
        try:
            if path in PATHS_OF_QUESTIONS:
                return self._question(request)
            if request.method == "POST":
                return refusal(HTTPStatus.METHOD_NOT_ALLOWED, "only /inspect takes a POST", "Allow: GET, HEAD")
            if path == "/metrics":
                return self._scrape(request, [endpoint.source for endpoint in endpoints])
            if path == "/":
                return Response(HTTPStatus.OK, _page().render(self._recordings(), self._job).encode(), _HTML)
            if path == "/view.json":
                return Response(HTTPStatus.OK, self._view(), "application/json", on_sent=self._page_served)
            if path == "/views.jsonl":
                self._page_served()
                return Response(HTTPStatus.OK, self._view() + b"\n", "application/jsonl", more=self._next_view)
        except Exception as error:
            # Never raised on this thread: the 500 is what fails a test.
            self._guard.failed("server", error)
            return refusal(HTTPStatus.INTERNAL_SERVER_ERROR, f"internal error in gradwatch ({type(error).__name__})")
        return refusal(HTTPStatus.NOT_FOUND, "no such page")

    def _question(self, request: Request) -> Response:
        is_local_name = self._is_local(request.headers.get("host", "localhost"))
        watches = [(endpoint.source, endpoint.answerer) for endpoint in self.endpoints if endpoint.answerer]
        return refusal_of(request, bool(self._settings.token), is_local_name) or self._desk.answer(request, watches)

    def _recordings(self) -> list[Recording]:
        """Returns the watches for the page. An ended one stays, unless it went well and a namesake has followed it."""
        recordings = [ended.recording for ended in self._ended]
        recordings += [record(endpoint.source) for endpoint in self.endpoints]
        latest = {_name(recording.status): recording for recording in recordings}
        shown = [
            recording
            for recording in recordings
            if _went_wrong(recording) or latest[_name(recording.status)] is recording
        ]
        return sorted(shown, key=lambda recording: recording.status.identity.started)

    def _view(self) -> bytes:
        view: bytes = _page().view(self._recordings(), self._job).encode()
        return view

    def _next_view(self) -> bytes:
        try:
            return self._view() + b"\n"
        except Exception as error:
            self._guard.failed("server", error)
            return b"\n"

    def _scrape(self, request: Request, sources: list[Source]) -> Response:
        metrics = load("gradwatch.sinks.metrics")
        statuses = [source.status() for source in sources]
        # Prometheus and the agents that stand in for it send this header; nobody should wait for curl.
        if "x-prometheus-scrape-timeout-seconds" not in request.headers:
            return Response(HTTPStatus.OK, metrics.render(statuses, reports_end=False), metrics.CONTENT_TYPE)
        # A watch that was attached again has the labels of the one that it replaced.
        latest = {_name(status): status for status in (*self.lately_ended(), *statuses)}
        statuses = list(latest.values())
        body = metrics.render(statuses, reports_end=self.scrapers.comes_often(request.client))
        ended = [status.identity for status in statuses if status.state != "running"]
        on_sent = partial(self._scraper_served, request.client, ended)
        return Response(HTTPStatus.OK, body, metrics.CONTENT_TYPE, on_sent=on_sent)

    def _page_served(self) -> None:
        self.audience.pop(_PAGE, None)

    def _scraper_served(self, client: str, ended: list[Identity]) -> None:
        self.scrapers.served(client, ended)
        self.audience.pop(client, None)

    def _is_local(self, host_header: str) -> bool:
        """Whether a Host header names this machine.

        A web page can reach loopback under a name of its own (DNS rebinding), but cannot hide that name.
        """
        header = host_header.lower()
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        if name in (*_LOCAL_NAMES, self._settings.host.lower()):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _page() -> ModuleType:
    return load("gradwatch.report.page")


def _name(status: Status) -> tuple[str, str]:
    return status.identity.run, status.identity.model


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))


def _went_wrong(recording: Recording) -> bool:
    return verdict_of([recording.status]) in ("failed", "findings", "partial")


def _is_urgent(status: Status) -> bool:
    return any(finding.resolved_step is None and finding.severity != "info" for finding in status.findings)


def _forget_in_child() -> None:
    global _lock, _shared
    _lock = reentrant_lock()
    _shared = None
    _closed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
