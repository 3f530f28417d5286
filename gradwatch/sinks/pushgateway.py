"""Pushes a watch's metrics: at once when a finding changes or the run ends, and every few seconds otherwise."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gradwatch.config import Settings
from gradwatch.guard import Guard
from gradwatch.records import Finding, Source
from gradwatch.sinks.forks import load

if TYPE_CHECKING:
    from gradwatch.sinks.gateway_client import GatewayClient, Group

PUSH_SECONDS = 10.0
LONGEST_WAIT_SECONDS = 3.0
# Findings can change on every step; those that follow a push this closely share the next one.
_PAUSE_SECONDS = 0.25
# The gateway never forgets a group, so rank 0 of each run deletes those that have been silent this long.
ABANDONED_SECONDS = 3600.0
_SWEEP_SECONDS = 600.0
_MOST_DELETIONS = 2048


class Pushgateway:
    def __init__(self, source: Source, settings: Settings, guard: Guard) -> None:
        self._source, self._guard = source, guard
        self._url = settings.pushgateway or ""
        self._process = os.getpid()
        self._client: GatewayClient | None = None
        self._news = threading.Event()
        self._closed = threading.Event()
        self._given_up = False
        # Started now, because Python 3.12 starts no thread once the interpreter is exiting.
        self._thread = threading.Thread(target=self._keep_pushing, name="gradwatch-push", daemon=True)
        self._thread.start()

    def emit(self, finding: Finding) -> None:
        if os.getpid() == self._process:
            self._news.set()

    def close(self) -> None:
        """Waits a few seconds at most for the last push."""
        if os.getpid() != self._process or self._closed.is_set():
            return
        self._closed.set()
        self._news.set()
        if threading.current_thread() is self._thread:
            return
        self._thread.join(LONGEST_WAIT_SECONDS)
        if self._thread.is_alive():
            self._given_up = True
            self._complain(f"no answer in {LONGEST_WAIT_SECONDS:g} s")
            if self._client:
                self._client.abort()
            self._thread.join(0.5)

    def _keep_pushing(self) -> None:
        # Imported here, since prometheus_client would take a fifth of the time that attach() is allowed.
        gateway = load("gradwatch.sinks.gateway_client")
        self._client = client = gateway.GatewayClient(self._url)
        next_sweep = 0.0
        while not self._given_up:
            self._news.clear()
            last = self._closed.is_set()
            try:
                rank = self._push(client)
            except gateway.GatewayError as error:
                self._complain(str(error))
            except Exception as error:
                if self._guard.failed("pushgateway", error):
                    raise
            else:
                if rank == 0 and time.monotonic() >= next_sweep:
                    # A gateway may take pushes and refuse the rest; then its keeper does the deleting.
                    done = True
                    with suppress(gateway.GatewayError):
                        done = self._sweep(client)
                    next_sweep = time.monotonic() + _SWEEP_SECONDS * done
            if last:
                return
            if not self._closed.wait(_PAUSE_SECONDS):
                self._news.wait(PUSH_SECONDS)

    def _push(self, client: GatewayClient) -> int:
        """Returns the rank that was pushed."""
        metrics = load("gradwatch.sinks.metrics")
        status = self._source.status()
        group = {
            # With the process id, a restarted rank cannot overwrite the finding that killed the one before.
            "instance": f"{socket.gethostname()}:{self._process}",
            "run": metrics.label_value(status.identity.run),
            "rank": str(status.identity.rank),
            "model": metrics.label_value(status.identity.model),
        }
        client.put(group, metrics.render([status], reports_end=True))
        return status.identity.rank

    def _sweep(self, client: GatewayClient) -> bool:
        """Returns whether it got to the end: it gives way to news, and to the next push."""
        deadline = time.monotonic() + PUSH_SECONDS

        def interrupted() -> bool:
            return self._news.is_set() or self._closed.is_set() or time.monotonic() > deadline

        abandoned: list[Group] = []
        for entry in client.ages():
            if interrupted():
                return False
            if entry and entry[1] > ABANDONED_SECONDS and len(abandoned) < _MOST_DELETIONS:
                abandoned.append(entry[0])
        for group in abandoned:
            if interrupted():
                return False
            client.delete(group)
        return True

    def _complain(self, cause: str) -> None:
        address = urlsplit(self._url).netloc.rpartition("@")[2]
        self._guard.say_once(
            "pushgateway", f"cannot push to the gateway at {address} ({cause}); training is unaffected"
        )
