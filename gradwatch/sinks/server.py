"""Serves /metrics and the live page."""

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
from typing import Protocol

from gradwatch.config import Settings
from gradwatch.report.recording import Recording, record
from gradwatch.sinks.discovery import Announcement
from gradwatch.sinks.ended_recordings import EndedRecordings
from gradwatch.sinks.forks import load
from gradwatch.sinks.listener import Listener, Request, Response, refusal
from gradwatch.sinks.questions import PATHS_OF_QUESTIONS, Answerer, Desk, refusal_of
from gradwatch.sinks.scrapers import LONGEST_WAIT_SECONDS, Scrapers
from gradwatch.status import Ending, Identity, Source, Status
from gradwatch.support import job_files
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import pass_on, tolerating

# Names that no web page can point at loopback. Docker Desktop and Podman reach the host's by the last two.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
# A page that has lost its job asks again every second.
_PAGE_SECONDS = 3.0
# It stands for all open pages in a server's audience.
PAGE = "a page"
_HTML = "text/html; charset=utf-8"
_CHALLENGE = "WWW-Authenticate: Bearer"


class Served(Protocol):
    """What the server needs of a watch's endpoint."""

    source: Source
    settings: Settings
    guard: Guard
    answerer: Answerer | None

    def close(self) -> None: ...


class Server:
    def __init__(self, settings: Settings, port: int, guard: Guard) -> None:
        # It is replaced, never changed, so that the listener's thread needs no lock.
        self.endpoints: tuple[Served, ...] = ()
        self.ended = EndedRecordings()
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

    def add(self, endpoint: Served) -> None:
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

    def remove(self, endpoint: Served) -> None:
        self.endpoints = tuple(other for other in self.endpoints if other is not endpoint)
        folders_in_use = {other.settings.discovery_dir for other in self.endpoints}
        for folder in self._announcements.keys() - folders_in_use:
            self._announcements.pop(folder).close()

    def amend(self, status: Status) -> None:
        self.has_untold_news |= self.ended.amend(status)

    def apply_to_last_watch(self, ending: Ending) -> None:
        """Shows the job's ending on this server's last watch, since the audience knows of no later watch."""
        status = self.ended.last_status()
        if status and (self.has_untold_news or ending.applied_to(status) != status):
            self.amend(ending.applied_to(status))

    def hand_audience_to(self, later: Server) -> None:
        """Forgets the clients that a later server will tell. A page stays with its port."""
        for client in later.audience:
            if client != PAGE or later.url == self.url:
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
            for scraper in self.audience.keys() - {PAGE}:
                self.audience[scraper] = LONGEST_WAIT_SECONDS
        try:
            self._listener.serve_while(lambda: time.monotonic() - began < max(self.audience.values(), default=0))
        finally:
            if announcement:
                announcement.close()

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
            self.audience[PAGE] = _PAGE_SECONDS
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
        return self.ended.for_the_page(record(endpoint.source) for endpoint in self.endpoints)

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
        statuses = self.ended.for_scrapers(statuses)
        body = metrics.render(statuses, reports_end=self.scrapers.comes_often(request.client))
        ended = [status.identity for status in statuses if status.state != "running"]
        on_sent = partial(self._scraper_served, request.client, ended)
        return Response(HTTPStatus.OK, body, metrics.CONTENT_TYPE, on_sent=on_sent)

    def _page_served(self) -> None:
        self.audience.pop(PAGE, None)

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


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
