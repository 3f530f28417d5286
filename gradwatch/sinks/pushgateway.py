"""Pushes a watch's metrics: at once when a finding changes or the run ends, and every few seconds otherwise."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from gradwatch.config import Settings
from gradwatch.records import Finding
from gradwatch.sinks.forks import load
from gradwatch.status import Identity, Source, Status
from gradwatch.support.guard import Guard
from gradwatch.support.worker import Worker, start_thread, without_sigpipe

if TYPE_CHECKING:
    from gradwatch.sinks.gateway_client import GatewayClient

PUSH_SECONDS = 10.0
LONGEST_WAIT_SECONDS = 3.0
# After that wait, the request is cut, and the thread gets this long to end.
_ABORT_SECONDS = 0.5
# Findings can change on every step; those that follow a push this closely share the next one.
_PAUSE_SECONDS = 0.25
# The gateway never forgets a group, so rank 0 of each run deletes those that have been silent this long.
# No alert looks further back than 15 minutes, and every scrape of the gateway pays for each group.
ABANDONED_SECONDS = 20 * 60.0
# Once a restart has taken its place, a group matters only for as long as its findings alert.
REPLACED_SECONDS = 5 * 60.0
SWEEP_SECONDS = 5 * 60.0
# The fuller the gateway, the slower its listing, and the more it needs the sweep.
_LISTING_SECONDS = 60.0
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_MOST_GROUPS = 256


class _Group:
    """The place in a gateway that a process's watches of one run and one model name push to, one after another.

    A watch that has been replaced may still be pushing, since `attach()` does not wait for it. So only the owner may
    begin a push, and it waits for one that is under way.
    """

    def __init__(self, owner: Identity) -> None:
        self.owner = owner
        self.pushing = threading.Lock()


# By the gateway's URL, the run, the rank and the model. The one that was claimed last comes last.
_groups: dict[tuple[str, str, int, str], _Group] = {}


def _group_of(url: str, watch: Identity) -> _Group:
    key = (url, watch.run, watch.rank, watch.model)
    group = _groups.pop(key, None) or _Group(watch)
    _groups[key] = group
    for oldest in list(_groups)[:-_MOST_GROUPS]:
        _groups.pop(oldest, None)
    return group


class Pushgateway:
    def __init__(self, source: Source, settings: Settings, guard: Guard) -> None:
        self._source = source
        self._guard = guard
        self._url = settings.pushgateway or ""
        self._identity = source.status().identity
        self._group = _group_of(self._url, self._identity)
        self._group.owner = self._identity
        self._push_client: GatewayClient | None = None
        self._sweep_client: GatewayClient | None = None
        self._has_given_up = False
        self._pusher = Worker("gradwatch-push")
        # A listing can take longer than an ending job waits for its last push, so the sweep has its own thread.
        self._sweeper = Worker("gradwatch-sweep")
        # Started now, because Python 3.12 starts no thread once the interpreter is exiting.
        self._pusher.start(self._push_until_closed)

    def emit(self, finding: Finding) -> None:
        self._pusher.wake()

    def flush(self, wait: bool) -> None:
        if wait:
            self._pusher.flush(LONGEST_WAIT_SECONDS)
        else:
            self._pusher.wake()

    def close(self) -> None:
        """Waits a few seconds at most for the last push."""
        if not self._pusher.is_open:
            return
        self._sweeper.stop(0)
        if self._sweep_client:
            self._sweep_client.abort()
        if self._pusher.stop(LONGEST_WAIT_SECONDS):
            return
        self._has_given_up = True
        self._complain(f"no answer in {LONGEST_WAIT_SECONDS:g} s")
        if self._push_client:
            self._push_client.abort()
        self._pusher.stop(_ABORT_SECONDS)

    def _push_until_closed(self) -> None:
        # Imported here, since prometheus_client would take a fifth of the time that attach() is allowed.
        gateway = load("gradwatch.sinks.gateway_client")
        client = gateway.GatewayClient(self._url)
        self._push_client = client
        namespace = _namespace()
        is_last = False
        while not is_last and not self._has_given_up:
            try:
                with self._group.pushing, self._pusher.round():
                    if self._group.owner != self._identity:
                        return
                    is_last = self._pusher.is_stopping
                    _push(client, self._source.status(), namespace)
            except gateway.GatewayError as error:
                self._complain(str(error))
            except Exception as error:
                if self._guard.failed("pushgateway", error):
                    raise
            else:
                if self._identity.rank == 0:
                    self._sweeper.start(self._sweep_until_closed)
            self._pusher.pause(_PAUSE_SECONDS)
            self._pusher.wait(PUSH_SECONDS)

    def _sweep_until_closed(self) -> None:
        client = load("gradwatch.sinks.gateway_client").GatewayClient(self._url, _LISTING_SECONDS)
        self._sweep_client = client
        while not self._sweeper.is_stopping:
            self._guard.run("pushgateway sweep", sweep, client, ABANDONED_SECONDS, REPLACED_SECONDS)
            self._sweeper.wait(SWEEP_SECONDS)

    def _complain(self, cause: str) -> None:
        address = urlsplit(self._url).netloc.rpartition("@")[2]
        self._guard.say_once(
            "pushgateway", f"cannot push to the gateway at {address} ({cause}); training is unaffected"
        )


def push_once(watches: Sequence[tuple[Status, str]]) -> None:
    """Pushes the statuses of watches that have ended, each to its gateway. It waits a few seconds at most."""

    def push_all() -> None:
        gateway = load("gradwatch.sinks.gateway_client")
        # The watch has already said so if its gateway cannot be reached.
        with suppress(gateway.GatewayError):
            for status, url in watches:
                _push_unless_replaced(gateway.GatewayClient(url, LONGEST_WAIT_SECONDS), url, status)

    if thread := start_thread(push_all, "gradwatch-push"):
        thread.join(LONGEST_WAIT_SECONDS)
    else:
        with without_sigpipe():
            push_all()


def _push_unless_replaced(client: GatewayClient, url: str, status: Status) -> None:
    group = _group_of(url, status.identity)
    # At exit this may run on the main thread, which must not wait long for a push that hangs.
    if not group.pushing.acquire(timeout=LONGEST_WAIT_SECONDS):
        return
    try:
        if group.owner == status.identity:
            _push(client, status, _namespace())
    finally:
        group.pushing.release()


def _push(client: GatewayClient, status: Status, namespace: str) -> None:
    metrics = load("gradwatch.sinks.metrics")
    group = {
        # With the process id, a restarted rank cannot overwrite the finding that killed the one before.
        "instance": f"{socket.gethostname()}:{os.getpid()}",
        "run": metrics.label_value(status.identity.run),
        "rank": str(status.identity.rank),
        "model": metrics.label_value(status.identity.model),
        "namespace": metrics.label_value(namespace),
    }
    client.put(group, metrics.render([status], reports_end=True))


def sweep(client: GatewayClient, abandoned_seconds: float, replaced_seconds: float) -> None:
    """Deletes the groups of any run that have been silent for too long."""
    # A gateway may take pushes and refuse other requests. Then whoever runs it has to do the deleting.
    with suppress(load("gradwatch.sinks.gateway_client").GatewayError):
        places_seen = set()
        newest_first = sorted(client.ages(), key=lambda entry: entry[1])
        for group, age in newest_first:
            place = (group.get("namespace", ""), group["run"], group["rank"], group["model"])
            longest_silence = replaced_seconds if place in places_seen else abandoned_seconds
            if age > longest_silence:
                client.delete(group)
            places_seen.add(place)


def _namespace() -> str:
    """Returns the pod's namespace, or "" outside Kubernetes.

    Pushed series would otherwise get the gateway's namespace, and two teams' Jobs of one name would be one run.
    """
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return ""
    try:
        return os.environ.get("POD_NAMESPACE") or _NAMESPACE_FILE.read_text(errors="replace").strip()
    except OSError:
        return ""


# A child has a process id, and so groups, of its own. A lock may also have been held at the fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_groups.clear)
