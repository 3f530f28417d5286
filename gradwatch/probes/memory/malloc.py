"""How much of glibc's heap is in use."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from gradwatch.interrupts import pass_on

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Info(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


@functools.cache
def _mallinfo() -> Any:
    try:
        function = ctypes.PyDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError) as error:  # not glibc 2.33 or later
        pass_on(error)
        return None
    function.restype = _Info
    return function


def bytes_in_use() -> int | None:
    if _mallinfo() is None:
        return None
    info = _mallinfo()()
    return int(info.uordblks + info.hblkhd)


def bytes_free() -> int:
    """Freed, and not given back to the system."""
    return int(_mallinfo()().fordblks) if _mallinfo() else 0
