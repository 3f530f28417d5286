import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.core.agent import Agent, agents
from tests.kit import alarms, mlp, replace_units, step, train


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "resnet"}, TypeError, "model must be a torch.nn.Module or a list of them, not str"),
        ({"model": nn.Linear}, TypeError, "not the class Linear"),
        ({"model": []}, ValueError, "not an empty list"),
        ({"opt": 0.01}, TypeError, "opt must be a torch.optim.Optimizer"),
        ({"port": "http"}, TypeError, "port must be a whole number from 0 to 65535"),
        ({"port": 70000}, ValueError, "from 0 to 65535"),
        ({"ignore": ["graph_leek"]}, ValueError, "did you mean 'graph_leak'"),
        ({"raise_on": "error"}, ValueError, "one of info, warning, critical"),
        ({"sample_every": 0}, ValueError, "from 1 up"),
        ({"on_finding": "print"}, TypeError, "a function that takes a Finding"),
    ],
)
def test_a_wrong_argument_raises_at_once_and_leaves_the_old_watch(watched, arguments, error, message):
    model, _, watch = watched
    with pytest.raises(error, match=message):
        gradwatch.attach(**{"model": model, **arguments})
    assert agents() == [watch._agent]


def test_attaching_again_replaces_the_watch(watched):
    model, opt, old = watched
    train(model, opt, 2)
    new = gradwatch.attach(model, opt)
    train(model, opt, 3)
    assert (old.latest.step, new.latest.step) == (2, 3)
    assert agents() == [new._agent]


def test_a_dropped_watch_runs_on_and_a_dropped_model_dies():
    model, found = mlp(), []
    opt = torch.optim.Adam(model.parameters())
    gradwatch.attach(model, opt, on_finding=found.append)
    gc.collect()
    gc.disable()
    try:
        losses = [step(model, opt) for _ in range(40)]
        replace_units(model, [0, 1])
        train(model, opt, 3)
        assert [finding.kind for finding in found] == ["graph_leak", "stale_parameter"]
        references = [weakref.ref(each) for each in (model, opt, losses[0], model.body.weight)]
        del model, opt, losses
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
    gradwatch.attach(other := mlp())
    assert len(agents()) == 1
    assert other


@pytest.mark.usefixtures("dense_sampling")
def test_a_container_made_only_for_attach():
    first, second = nn.Linear(6, 6), nn.Linear(6, 2)
    opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    watch = gradwatch.attach(nn.ModuleDict({"first": first, "second": second}), opt)
    train(lambda x: second(first(x)), opt, 5)
    assert (watch.latest.step, watch.latest.parameters, watch.findings) == (5, 56, [])


def test_a_watch_that_is_still_starting_survives_another_threads_attach(monkeypatch):
    add_models, other = Agent.add_models, mlp()

    def add_after_another_attach(agent, *models):
        monkeypatch.setattr(Agent, "add_models", add_models)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gradwatch.attach, other).result()
        add_models(agent, *models)

    monkeypatch.setattr(Agent, "add_models", add_after_another_attach)
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 3)
    assert watch.latest.step == 3


def test_on_finding_may_repair():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, on_finding=lambda _: watch.resync())
    replace_units(model, [0, 1])
    train(model, opt, 5)
    assert alarms(watch)[0].resolved_step == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_keeps_its_watch_still_copies(watched, caplog, duplicate):
    model, opt, model.watch = watched
    train(model, opt, 2)
    twin = duplicate(model)
    assert (model.watch.verdict, twin.watch.verdict, twin.watch.scalars()) == ("clean", "unwatched", {})
    assert not twin.watch.resync() and "this is a copy of a watch" in caplog.text
