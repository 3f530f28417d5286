from concurrent.futures import Future

import pytest
import torch

import gradwatch
from gradwatch.core.recorder import Recorder
from gradwatch.graphs.walks import Walks
from gradwatch.kinds import KINDS
from gradwatch.rules.leaks.hook_leak import HookLeak
from gradwatch.support.guard import Guard
from tests.kit import eventful_run, expect, mlp, step
from tests.support import wait_for


def broken(*args, **kwargs):
    raise ZeroDivisionError("made to fail")


def test_an_error_in_any_part_stays_inside(monkeypatch, request, caplog, bare):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    run, parts, victim = Guard.run, {}, None

    def sabotage(guard, part, work, /, *args, **kwargs):
        parts[part] = None
        if part == victim and part.startswith("closing"):
            request.addfinalizer(work)
        return run(guard, part, broken if part == victim else work, *args, **kwargs)

    monkeypatch.setattr(Guard, "run", sabotage)
    watches = []

    def attach(model, opt):
        watches.append(gradwatch.attach(model, opt, on_finding=id))
        return watches[-1]

    eventful_run(attach)
    assert {"walk", "coverage", "holders", "RunLog", "on_finding", "server", *KINDS} - {"tensor_leak"} <= set(parts)
    # These two run once a second, so a short loop may end before they do. The next test waits for them.
    for victim in [part for part in parts if part not in ("stalls", "hang")]:
        caplog.clear()
        assert eventful_run(attach) == bare, victim
        assert watches[-1]._agent.status().errors >= 1, victim
        assert caplog.text.count(f"internal error in {victim} (") == 1, victim


@pytest.mark.parametrize("victim", ["stalls", "hang"])
def test_an_error_on_the_monitors_thread_is_counted_and_in_the_end_makes_the_run_partial(monkeypatch, victim):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr("gradwatch.ranks.monitor._TICK_SECONDS", 0.01)
    run = Guard.run

    def sabotage(guard, part, work, /, *args, **kwargs):
        return run(guard, part, broken if part == victim else work, *args, **kwargs)

    monkeypatch.setattr(Guard, "run", sabotage)
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt) as watch:
        step(model, opt)
        wait_for(lambda: watch._agent.status().unseen)
    assert (watch._agent.status().errors, watch.verdict) == (8, "partial")


@pytest.mark.usefixtures("dense_sampling")
def test_a_part_that_keeps_failing_goes_off_and_the_rest_runs(monkeypatch):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr(HookLeak, "step_closed", broken)
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    total = 0
    for _ in range(40):
        total += step(model, opt)
    assert ("hook_leak", False) in watch._agent.status().probes
    expect(watch, True, "graph_leak", "total", "total +=")


def test_an_internal_error_fails_the_tests(monkeypatch, watched):
    monkeypatch.setattr(Walks, "_add", broken)
    with pytest.raises(ZeroDivisionError):
        step(*watched[:2])


@pytest.mark.parametrize(
    "event", [name for name in vars(Recorder) if name.startswith(("before_", "after_up", "after_forward"))]
)
def test_an_error_in_the_recorder_stays_inside(monkeypatch, caplog, bare, event):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr(Recorder, event, broken)
    watches = []
    assert eventful_run(lambda *both: watches.append(gradwatch.attach(*both))) == bare
    assert watches[0]._agent.status().errors >= 45
    assert ("broken", False) in watches[0]._agent.status().probes
    assert caplog.text.count("internal error") == 1


class WebhookDown(Exception):
    def __str__(self):
        raise ValueError


def test_an_error_in_on_finding_stays_inside(monkeypatch, caplog, bare):
    def callback(finding):
        # As from a process pool, with no frame of the user's where it is raised.
        future = Future()
        future.set_exception(WebhookDown())
        future.result()

    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    assert eventful_run(lambda *both: gradwatch.attach(*both, on_finding=callback)) == bare
    assert "internal error in on_finding (" in caplog.text
    assert "WebhookDown" in caplog.text
