"""A few keys in the job's rendezvous store. Every call may block, so only the exchange's thread makes one."""

from __future__ import annotations

import os
import select
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil

from gradwatch.read.private import find

# The number is that of the notes' format.
_PREFIX = "gradwatch/1/"
_CONNECT_SECONDS = 10
GONE = "the job's store has gone"


class StoreLostError(Exception):
    """The message says why the store cannot be used."""


class Store:
    def __init__(self, client: Callable[[], Any], port: int | None = None) -> None:
        """`client` returns torch's store. `port` is that of its server, and None for a file."""
        self.requests = 0
        self.is_file = port is None
        self._client = client
        self._sockets = _sockets_to(port) if port else []
        # torchrun's store outlasts the attempts of a job.
        self._prefix = f"{_PREFIX}{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
        # No key is ever deleted.
        self._present: set[str] = set()

    @classmethod
    def of_job(cls, with_own_client: bool = False) -> Store:
        """Returns the store through the job's own client, which it does not keep alive.

        The server looks up the name of each new client, and answers nobody meanwhile. So one of our own is only for
        when the job's is locked, as it is while the job waits for a key.
        """
        if isinstance(_job_store(), find("distributed.FileStore")):
            return cls(_job_store)
        tcp_store = find("distributed.TCPStore")
        if not isinstance(_job_store(), tcp_store):
            raise StoreLostError("the job has no TCP or file store")
        host, port = _job_store().host, _job_store().port
        if not with_own_client:
            return cls(_job_store, port)
        client = tcp_store(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS), wait_for_workers=False)
        return cls(lambda: client, port)

    def write(self, key: str, text: str) -> None:
        self._request().set(self._prefix + key, text)
        self._present.add(key)

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Returns the keys that exist. Asking torch for another would wait until it does."""
        for key in set(keys) - self._present:
            if self._request().check([self._prefix + key]):
                self._present.add(key)
        present = [key for key in keys if key in self._present]
        if not present:
            return {}
        return dict(zip(present, self._request().multi_get([self._prefix + key for key in present]), strict=True))

    def swap(self, key: str, old: bytes, new: str) -> bytes:
        """Writes `new` if the key still holds `old`, which is empty for a new key. Returns what it holds then."""
        return bytes(self._request().compare_set(self._prefix + key, old, new))

    def _request(self) -> Any:
        """Returns the client, unless the server has hung up: torch would print a C++ stack trace into the job's log."""
        if self._sockets and all(map(_has_hung_up, self._sockets)):
            raise StoreLostError(GONE)
        self.requests += 1
        return self._client()


def _job_store() -> Any:
    try:
        store = find("distributed.distributed_c10d._get_default_store")()
    except (ValueError, RuntimeError, KeyError):
        raise StoreLostError("the process group has been destroyed") from None
    return getattr(store, "_underlying_non_prefix_store", store)


def _sockets_to(port: int) -> list[int]:
    """Returns the descriptors of this process's connections to a port, where the system can tell of a hang-up."""
    if not hasattr(select, "POLLRDHUP"):
        return []
    process: Any = psutil.Process()
    # psutil 6 renamed it.
    connections = getattr(process, "net_connections", None) or process.connections
    return [connection.fd for connection in connections("tcp") if connection.raddr and connection.raddr.port == port]


def _has_hung_up(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    return bool(poller.poll(0))
