"""Keeps forked children, such as DataLoader workers, clear of what our threads have in hand."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from gradwatch.support.locks import reentrant_lock
from gradwatch.support.weak_map import WeakMap

S = TypeVar("S", bound=socket.socket)

_LONGEST_DELAY_SECONDS = 1.0
# Python has no name for this option of macOS.
_SO_NOSIGPIPE = 0x1022

_sockets = WeakMap[socket.socket, None]()
_no_fork = reentrant_lock()


def private_socket(create: Callable[[], S]) -> S:
    """Makes a socket that no child keeps. A child's copy of a listener would hold the port and hang scrapes."""
    with _no_fork:
        created = create()
        _sockets[created] = None
    # macOS sends a socket's SIGPIPE to any thread, so blocking it on ours is not enough there.
    if sys.platform == "darwin":
        with suppress(OSError):
            created.setsockopt(socket.SOL_SOCKET, _SO_NOSIGPIPE, 1)
    return created


def private_pair() -> tuple[socket.socket, socket.socket]:
    with _no_fork:
        pair = socket.socketpair()
        for end in pair:
            _sockets[end] = None
        return pair


def load(module: str) -> ModuleType:
    """Imports a module while no fork can happen. A child forked halfway through would block on it for ever."""
    with _no_fork:
        return import_module(module)


def _before_fork() -> None:
    _no_fork.acquire(timeout=_LONGEST_DELAY_SECONDS)


def _in_parent() -> None:
    # The lock is not held if the wait before the fork ran out.
    with suppress(RuntimeError):
        _no_fork.release()


def _in_child() -> None:
    global _no_fork
    _no_fork = reentrant_lock()
    for inherited in _sockets.living_keys():
        # close() would do nothing while a file made from the socket is open.
        with suppress(OSError):
            os.close(inherited.detach())
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
