"""Puts each watch on the server that the watches of a process share, and opens and closes that server."""

from __future__ import annotations

import os

from gradwatch.config import Settings
from gradwatch.records import Finding
from gradwatch.report.recording import record
from gradwatch.sinks.questions import Answerer
from gradwatch.sinks.server import PAGE, Server
from gradwatch.status import Ending, Identity, Source, Status
from gradwatch.support.guard import Guard
from gradwatch.support.interrupts import pass_on
from gradwatch.support.locks import reentrant_lock

_MOST_CLOSED = 4

_lock = reentrant_lock()
_shared: Server | None = None
# The servers that closed with a page or a Prometheus left waiting to hear how the job ends, oldest first.
_closed: list[Server] = []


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
        self._server: Server | None = None
        if settings.port is None:
            return
        # Port 0 picks any free port, whatever the rank.
        port = settings.port + local_rank if settings.port else 0
        with _lock:
            try:
                _shared = _shared or Server(settings, port, guard)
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

    def _show_end(self, server: Server) -> None:
        status = self.source.status()
        if status.state == "running":
            return
        with _lock:
            server.ended.add(record(self.source))
            server.wake()
            if len(server.endpoints) > 1:
                server.remove(self)
                return
        urgent = any(map(_is_urgent, server.ended.recent_statuses()))
        # With a gateway, the news does not depend on Prometheus finding this process in time.
        announced = self.settings.discovery_dir is not None and not self.settings.pushgateway
        server.scrapers.wait_until_told(status.identity, urgent=urgent, announced=announced)

    def _leave(self, server: Server) -> None:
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


def _keep_for_its_audience(server: Server) -> None:
    """Keeps a server that has just closed, if anyone saw a watch end there. It takes those over from older servers."""
    for older in _closed:
        older.hand_audience_to(server)
    _closed[:] = [kept for kept in (*_closed, server) if kept.audience]
    if len(_closed) > _MOST_CLOSED:
        # A scraper is in one audience only, whereas every server of a sweep can have had a page.
        with_page_only = (kept for kept in _closed if kept.audience.keys() == {PAGE})
        _closed.remove(next(with_page_only, _closed[0]))


def _is_urgent(status: Status) -> bool:
    return any(finding.resolved_step is None and finding.severity != "info" for finding in status.findings)


def _forget_in_child() -> None:
    global _lock, _shared
    _lock = reentrant_lock()
    _shared = None
    _closed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
