"""Records each allocation that one thread and its backwards make, through torch's profiler.

A dispatch mode could count tensors too, but under one torch picks other formulas and stops compiling, which changes
the training's bits. The profiler only listens. There is one for the whole process, so ours gives way to the user's.

A `record_function` range that begins under one profiler and ends under another makes torch write to freed memory. A
step ends inside the optimizer's range, so we listen to no ranges but the backward's nodes, and mark by allocations.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import json
import os
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from gradwatch.interrupts import pass_on, tolerating
from gradwatch.probes.private import find, missing

# A mark is a block of this many bytes, a prime, and then one of as many as its number. Each is freed at once.
_MARK_BYTES = 7919
_TORCHS_RANGES = ("ProfilerStep#", "Optimizer.")
_graph_task = find("_C._current_graph_task_id", lambda: -1)
_core: Any = torch._C._autograd
# Python's ways into the profiler.
_ENTRIES = (
    ("torch.autograd.profiler", "_prepare_profiler"),
    ("torch.autograd.profiler", "_enable_profiler"),
    ("torch.autograd.profiler_legacy", "_enable_profiler_legacy"),
)
# Kineto's and c10's thresholds for what they print, which no function sets, with the values that quiet them.
_KINETO_LOG = "_ZN9libkineto6Logger14severityLevel_E", 100
_C10_LOG = "FLAGS_caffe2_log_level", 2

_running: Recorder | None = None


class Event(NamedTuple):
    """An allocation has an address, and a size that is negative for a release. A mark or a node has its number."""

    time: float
    kind: Literal["allocation", "mark", "node", "accumulation", "node_end"]
    number: int
    size: int = 0


def why_not() -> str | None:
    if reason := missing("allocations"):
        return reason
    if _running:
        return "another watch or thread is measuring its own"
    kinds = torch.autograd.profiler.profile, torch.profiler.profile, torch.autograd.profiler.record_function
    found = gc.get_referrers(*kinds, *(each for kind in kinds for each in kind.__subclasses__()))
    profilers, scheduled, ranges = ([vars(each) for each in found if issubclass(type(each), kind)] for kind in kinds)
    is_started = any(each.get("entered") and each.get("kineto_results") is None for each in profilers)
    # One that is warming up is not enabled yet, and would lose its trace.
    is_started |= any(each.get("current_action") is torch.profiler.ProfilerAction.WARMUP for each in scheduled)
    is_in_range = bool(profilers) and any(not str(each.get("name")).startswith(_TORCHS_RANGES) for each in ranges)
    return "torch's profiler is in use" if is_started or is_in_range or _core._profiler_enabled() else None


class Recorder:
    """It starts at once, and only its own thread can stop it."""

    def __init__(self) -> None:
        global _running
        self.thread = threading.current_thread()
        # Why it stopped by itself, if it has.
        self.interruption: str | None = None
        self._marks = 0
        self._references: list[weakref.ref[Any]] = []
        self._undo = ExitStack()
        self._result: Any = None
        profiler = torch._C._profiler
        config = profiler.ProfilerConfig(
            profiler.ProfilerState.KINETO, False, True, False, False, False, profiler._ExperimentalConfig()
        )
        activities = {profiler.ProfilerActivity.CPU}
        with ExitStack() as undo:
            _core._prepare_profiler(config, activities)
            undo.enter_context(_quiet(*_KINETO_LOG))
            undo.enter_context(_quiet(*_C10_LOG))
            undo.callback(self._disable)
            _running = self
            _core._enable_profiler(config, activities, {profiler.RecordScope.BACKWARD_FUNCTION})
            for module, name in _ENTRIES:
                if module in sys.modules:
                    undo.enter_context(_preceded(sys.modules[module], name, self._give_way))
            self._undo = undo.pop_all()

    def mark(self) -> int:
        """Notes this moment, and returns its number."""
        self._marks += 1
        if _running is self:
            next(_marking(self._marks))
        return self._marks

    def mark_release(self, storage: torch.UntypedStorage) -> int:
        """The number of the moment at which this is freed. The CPU's allocator tells only of what it saw made."""
        self._marks += 1
        # Python code would run signal handlers, and what they raise in a callback is lost.
        self._references.append(weakref.ref(storage, functools.partial(next, _marking(self._marks))))
        return self._marks

    def stop(self, interruption: str | None = None) -> None:
        """Inside a backward it cannot, since a node's range is open."""
        if (threading.current_thread() is self.thread and _graph_task() == -1) or not self.thread.is_alive():
            self._references.clear()
            self._undo.close()
        self.interruption = self.interruption or interruption

    @property
    def is_running(self) -> bool:
        return _running is self

    def events(self, device: torch.device) -> list[Event]:
        """Once, after `stop`. In order of time.

        They come through a file: of the two views in memory, one lacks addresses, and the other most of a device's.
        """
        result, self._result = self._result, None
        reader = _Reader(device)
        try:
            with tempfile.TemporaryDirectory(prefix="gradwatch-") as folder, _quiet(*_KINETO_LOG):
                path = Path(folder, "trace.json")
                result.save(str(path))
                json.loads(path.read_text(errors="replace"), object_hook=reader.take)
        except (OSError, ValueError) as error:
            pass_on(error)
            self.interruption = f"the profiler's trace could not be written and read back ({error})"
        return reader.events()

    def _give_way(self) -> None:
        self.stop("torch's profiler was started during the step")

    def _disable(self) -> None:
        global _running
        _running = None
        if threading.current_thread() is self.thread and _core._profiler_enabled():
            self._result = _core._disable_profiler()


class _Reader:
    """Takes the entries of a Chrome trace one by one, so that they are never all in memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[Event] = []
        # By thread, the host's allocations, with the marks among them.
        self._on_host: dict[object, list[Event]] = {}

    def take(self, entry: dict[str, Any]) -> dict[str, Any] | None:
        if "ts" not in entry:
            return entry
        name, time, details = entry.get("name", ""), entry["ts"], entry.get("args") or {}
        if name == "[memory]":
            event = Event(time, "allocation", details["Addr"], details["Bytes"])
            if details["Device Type"] == 0:
                self._on_host.setdefault(entry["tid"], []).append(event)
            elif self._device.type != "cpu" and max(details["Device Id"], 0) == (self._device.index or 0):
                self._events.append(event)
        elif entry.get("cat") == "cpu_op":
            number = details.get("Sequence number", -1)
            self._events.append(Event(time, "accumulation" if name.endswith("AccumulateGrad") else "node", number))
            self._events.append(Event(time + entry["dur"], "node_end", number))
        return None

    def events(self) -> list[Event]:
        for own in self._on_host.values():
            own.sort(key=lambda event: event.time)
            at = 0
            while at < len(own):
                sizes = [event.size for event in own[at : at + 4]]
                is_mark = sizes[:2] == [_MARK_BYTES, -_MARK_BYTES] and len(sizes) == 4 and sizes[2] == -sizes[3]
                if is_mark:
                    self._events.append(Event(own[at].time, "mark", sizes[2]))
                elif self._device.type == "cpu":
                    self._events.append(own[at])
                at += 4 if is_mark else 1
        return sorted(self._events, key=lambda event: event.time)


def _marking(number: int) -> Iterator[object]:
    """Its one item makes the mark, all in C."""
    return map(deque, [map(torch.UntypedStorage, (_MARK_BYTES, number))], [0])


@contextmanager
def _quiet(symbol: str, level: int) -> Iterator[None]:
    threshold = ctypes.c_int()
    with tolerating(OSError, ValueError):  # a build that does not export it
        threshold = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), symbol)
    before = threshold.value
    try:
        threshold.value = max(before, level)
        yield
    finally:
        threshold.value = before


@contextmanager
def _preceded(module: Any, name: str, first: Callable[[], None]) -> Iterator[None]:
    original = getattr(module, name)

    def both(*args: Any, **kwargs: Any) -> Any:
        first()
        return original(*args, **kwargs)

    try:
        setattr(module, name, both)
        yield
    finally:
        if getattr(module, name) is both:
            setattr(module, name, original)


def _before_fork() -> None:
    """A loader's worker would inherit the profiler, and record for as long as it lives."""
    if _running and threading.current_thread() is _running.thread:
        _running.stop("the process forked during the step")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
