"""What a signal handler raises while our code runs reaches the loop."""

import ast
import ctypes
import functools
import gc
import logging
import random
import signal
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

import gradwatch
from gradwatch.graphs.batches import Batches
from gradwatch.graphs.counter import Graphs
from gradwatch.graphs.walks import Walks
from gradwatch.speed.timing import Speed
from tests.kit import alarms, eventful_run, expect, mlp, step, train
from tests.support import ROOT


@pytest.mark.parametrize("event", [(Batches, "_begin_batch"), (Walks, "_add"), (Graphs, "close_round")], ids=str)
def test_ctrl_c_in_a_hook_reaches_the_loop_and_the_watch_goes_on(monkeypatch, watched, event):
    model, opt, watch = watched
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*event, lambda *_: signal.raise_signal(signal.SIGINT))
        for _ in range(5):
            model(torch.ones(6))
        step(model, opt)
    assert gc.isenabled()
    assert torch._C._is_torch_function_enabled()
    total = 0
    for _ in range(40):
        total += step(model, opt)
    expect(watch, True, "graph_leak", "total", "total +=")


def test_a_sigterm_handler_that_saves_and_detaches_in_a_hook(monkeypatch, bare):
    walk, saved = Walks._add, []

    def attach(model, opt):
        watch = gradwatch.attach(model, opt)

        def save(*_):
            saved.append(len(model.state_dict()))
            watch.detach()

        signal.signal(signal.SIGTERM, save)
        return watch

    monkeypatch.setattr(Walks, "_add", lambda *args: (signal.raise_signal(signal.SIGTERM), walk(*args))[1])
    before = signal.getsignal(signal.SIGTERM)
    try:
        assert eventful_run(attach) == bare
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [4]


class Timeout(Exception):
    pass


def plain(kind, number, frame):
    raise kind


def forgets_its_arguments(kind, number, frame):
    del number, frame
    raise kind


def unregisters(kind, *arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    raise kind


class Interrupter:
    """A profile function that sends a signal once our code, and the libraries that it calls, have made so many calls.

    Keep it in a variable. Python 3.11 drops a profile function that raises, and can crash if that frees it.
    """

    def __init__(self, calls, step):
        self.sent_at = None
        self._calls_left = calls
        self._step = step

    def __call__(self, frame, event, argument):
        if event == "c_return" and self._step.busy:
            self._calls_left -= 1
            if not self._calls_left:
                self.sent_at = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGUSR1)


def files_of(trace):
    return [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(trace)]


@pytest.mark.parametrize(
    ("handler", "kind"),
    [(plain, TimeoutError), (plain, RuntimeError), (forgets_its_arguments, ValueError), (unregisters, Timeout)],
)
def test_no_exception_is_lost_and_the_watch_goes_on(monkeypatch, request, handler, kind):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)))
    model, chance, lost_at = mlp(), random.Random(kind.__name__), []
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=1)
    total, discarded = 0, []
    # Python discards what is raised in any finalizer, and a collection during our work runs those of other libraries.
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: discarded.append(files_of(lost.exc_traceback)))
    for _ in range(400):
        discarded.clear()
        signal.signal(signal.SIGUSR1, functools.partial(handler, kind))
        interrupter = Interrupter(chance.randrange(1, 3000), watch._agent.recorder.gate.local.step)
        sys.setprofile(interrupter)
        try:
            while not interrupter.sent_at:
                total += step(model, opt)
            if not discarded or any(file.is_relative_to(ROOT / "gradwatch") for file in discarded[-1]):
                lost_at.append(interrupter.sent_at)
        except kind:
            torch.set_grad_enabled(True)  # torch leaves it off if its own step is cut short
        finally:
            sys.setprofile(None)
    assert lost_at == []
    assert gc.isenabled()
    for _ in range(max(watch.latest.retained_graphs, 40)):
        total += step(model, opt)
    # Most backwards were cut off from their update, which may rightly have been reported.
    (leak,) = (finding for finding in alarms(watch) if finding.kind != "stalled_update")
    assert (leak.kind, leak.subject, "total +=" in leak.source) == ("graph_leak", "total", True)
    assert watch._agent.status().errors == 0


def test_a_step_that_is_broken_off_as_it_closes_is_no_error(monkeypatch, watched):
    model, opt, watch = watched
    train(model, opt, 7)
    # This comes once step 8 has had its time read, and before the next reading has been set.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Speed, "_step_of_next_reading", lambda *_: signal.raise_signal(signal.SIGINT))
        step(model, opt)
    train(model, opt, 20)
    assert watch._agent.status().errors == 0


@pytest.mark.parametrize("kind", [Timeout, TimeoutError])
def test_an_exception_from_a_watchdog_thread_reaches_the_loop(monkeypatch, watched, kind):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    inject = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_ulong(threading.get_ident()), ctypes.py_object(kind)
    )
    monkeypatch.setattr(gc, "disable", inject)
    with pytest.raises(kind):
        step(*watched[:2])


def test_a_signal_while_a_finding_is_logged_reaches_the_loop(monkeypatch, request, watched):
    class Signalling(logging.StreamHandler):
        def format(self, record):
            handler.format = super().format
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            return super().format(record)

    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr(logging.getLogger("gradwatch"), "handlers", [handler := Signalling()])
    before = signal.signal(signal.SIGUSR1, functools.partial(plain, TimeoutError))
    request.addfinalizer(functools.partial(signal.signal, signal.SIGUSR1, before))
    total = 0
    with pytest.raises(TimeoutError):
        for _ in range(40):
            total += step(*watched[:2])


def test_every_except_on_the_training_thread_passes_interruptions_on():
    folders = (
        "core",
        "events",
        "read",
        "patches",
        "model",
        "heap",
        "graphs",
        "gradients",
        "memory",
        "profiling",
        "rules",
    )
    # The driver is asked on a thread of its own.
    paths = [path for each in folders for path in (ROOT / "gradwatch" / each).rglob("*.py") if path.stem != "nvml"]
    handlers = [
        (f"{path.name}:{node.lineno}", ast.unparse(node))
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ExceptHandler) or (isinstance(node, ast.Call) and "suppress" in ast.unparse(node.func))
    ]
    assert len(handlers) > 20
    assert [place for place, text in handlers if "pass_on(error)" not in text and not text.endswith(" raise")] == []


def test_the_training_thread_is_never_asked_whether_it_is_alive(monkeypatch):
    """Before Python 3.13, an exception that interrupts that question leaves the thread marked as dead."""
    asked, watches = [], []
    monkeypatch.setattr(threading.current_thread(), "is_alive", lambda: asked.append(threading.get_ident()) or True)
    eventful_run(lambda *both: watches.append(gradwatch.attach(*both)) or watches[0])
    assert watches[0].verdict == "findings" and threading.get_ident() not in asked
