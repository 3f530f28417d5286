"""A few keys in the job's rendezvous store. Every call may block, so only the exchange's thread makes one."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from gradwatch.read.private import find

# The number is that of the notes' format.
_PREFIX = "gradwatch/1/"
_CONNECT_SECONDS = 10


class StoreLostError(Exception):
    """The message says why the store cannot be used."""


class Store:
    def __init__(self, client: Callable[[], Any], address: tuple[str, int] | None = None) -> None:
        """`client` returns torch's store. `address` is that of its server, if it has one."""
        self.requests = 0
        self.address = address
        self._client = client
        # torchrun's store outlasts the attempts of a job.
        self._prefix = f"{_PREFIX}{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/"
        # No key is ever deleted.
        self._present: set[str] = set()

    @classmethod
    def at(cls, host: str, port: int) -> Store:
        """Connects a client of our own. The job's is locked for as long as it waits for a key."""
        _knock((host, port))
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        client = find("distributed.TCPStore")(host, port, is_master=False, timeout=timeout, wait_for_workers=False)
        return cls(lambda: client, (host, port))

    @classmethod
    def of_job(cls) -> Store:
        if isinstance(_job_store(), find("distributed.FileStore")):
            # Its file is removed with the last instance, so we neither make one nor keep the job's alive.
            return cls(_job_store)
        if not isinstance(_job_store(), find("distributed.TCPStore")):
            raise StoreLostError("the job has no TCP or file store")
        return cls.at(_job_store().host, _job_store().port)

    def knock(self) -> None:
        """Raises if the server has gone. torch's client would print a C++ stack trace into the job's log."""
        if self.address:
            self.requests += 1
            _knock(self.address)

    def write(self, key: str, text: str) -> None:
        self.requests += 1
        self._client().set(self._prefix + key, text)
        self._present.add(key)

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Returns the keys that exist. Asking torch for another would wait until it does."""
        for key in set(keys) - self._present:
            self.requests += 1
            if self._client().check([self._prefix + key]):
                self._present.add(key)
        present = [key for key in keys if key in self._present]
        if not present:
            return {}
        self.requests += 1
        return dict(zip(present, self._client().multi_get([self._prefix + key for key in present]), strict=True))

    def swap(self, key: str, old: bytes, new: str) -> bytes:
        """Writes `new` if the key still holds `old`, which is empty for a new key. Returns what it holds then."""
        self.requests += 1
        return bytes(self._client().compare_set(self._prefix + key, old, new))


def _job_store() -> Any:
    try:
        store = find("distributed.distributed_c10d._get_default_store")()
    except (ValueError, RuntimeError, KeyError):
        raise StoreLostError("the process group has been destroyed") from None
    return getattr(store, "_underlying_non_prefix_store", store)


def _knock(address: tuple[str, int]) -> None:
    try:
        socket.create_connection(address, timeout=_CONNECT_SECONDS).close()
    except ConnectionRefusedError:
        raise StoreLostError("the job's store has gone") from None
