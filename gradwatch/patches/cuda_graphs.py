"""Hears of the capture and the replays of a CUDA graph. A replay runs kernels and no Python, so it fires no hook."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_compiling

from gradwatch.patches.dynamo import opaque, wrapper
from gradwatch.patches.patch import Patch, patch
from gradwatch.patches.state import thread
from gradwatch.patches.watchers import watchers
from gradwatch.read.private import find
from gradwatch.read.values import graphs_under_capture
from gradwatch.support.weak_map import WeakMap

# When any graph was last replayed, by `perf_counter`; 0 if none has been.
last_replay = 0.0

# Graphs that were seen to be captured with no backward of a watched model in them.
_is_without_training = WeakMap[Any, bool]()
# It is -1 outside a backward.
_graph_task_id = find("_C._current_graph_task_id", lambda: -1)


def install() -> list[Patch]:
    # An earlier watch may have ended inside a capture.
    graphs_under_capture.clear()
    wrappers = {"capture_begin": _wrap_begin, "capture_end": _wrap_end, "replay": _wrap_replay}
    return [patch(torch.cuda.CUDAGraph, name, wrap) for name, wrap in wrappers.items()]


def _wrap_begin(installed: Patch) -> Callable[..., None]:
    @functools.wraps(installed.original)
    @wrapper
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        installed.original(graph, *args, **kwargs)
        if not is_compiling() and installed.is_active:
            _capture_began(graph)

    return capture_begin


def _wrap_end(installed: Patch) -> Callable[..., None]:
    @functools.wraps(installed.original)
    @wrapper
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            installed.original(graph, *args, **kwargs)
        finally:
            if not is_compiling() and installed.is_active:
                _capture_ended(graph)

    return capture_end


def _wrap_replay(installed: Patch) -> Callable[..., None]:
    @functools.wraps(installed.original)
    @wrapper
    def replay(graph: Any, *args: Any, **kwargs: Any) -> None:
        installed.original(graph, *args, **kwargs)
        if not is_compiling() and installed.is_active:
            _replayed(graph)

    return replay


def _is_inside_pass() -> bool:
    """`reduce-overhead` and `make_graphed_callables` use graphs inside a forward or backward, which is itself seen."""
    return thread.in_forward or _graph_task_id() != -1


@opaque
def _capture_began(graph: Any) -> None:
    graphs_under_capture.add(id(graph))
    if not _is_inside_pass():
        for watcher in watchers.all:
            watcher.handle(watcher.replays.capture_began)


@opaque
def _capture_ended(graph: Any) -> None:
    graphs_under_capture.discard(id(graph))
    hearing = () if _is_inside_pass() else watchers.all
    holds_training = [watcher.handle(watcher.replays.capture_ended, graph) for watcher in hearing]
    _is_without_training[graph] = not any(holds_training)


@opaque
def _replayed(graph: Any) -> None:
    global last_replay
    last_replay = perf_counter()
    if not _is_without_training.get(graph) and not _is_inside_pass():
        for watcher in watchers.awake:
            watcher.handle(watcher.replays.replayed, graph)
