"""What `attach()` accepts, what a step is, and what its record says."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.core.agent import agents
from gradwatch.probes import private
from gradwatch.records import ShapeChange
from tests.core.kit import alarms, loss_of, mlp, replace_units, step, train
from tests.support import needs_saved_tensors


def test_import_leaves_torch_alone():
    code = "import sys, gradwatch, gradwatch.cli, gradwatch.detectors; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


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


def test_a_bad_variable_warns_and_falls_back(monkeypatch, caplog):
    monkeypatch.setenv("GRADWATCH_SAMPLE_EVERY", "often")
    monkeypatch.setenv("GRADWATCH_RUN", "night-job")
    watch = gradwatch.attach(model := mlp())
    assert "GRADWATCH_SAMPLE_EVERY must be a whole number" in caplog.text
    assert watch._agent.identity.run == "night-job"
    assert model


def test_disabled(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    with gradwatch.attach(mlp()) as watch:
        assert (watch.findings, watch.latest, watch.url, agents()) == ([], None, None, [])


def test_graph_nodes_equal_an_independent_walk():
    def reach(node, seen):
        if node is not None and node not in seen:
            seen.add(node)
            for child, _ in node.next_functions:
                reach(child, seen)
        return seen

    model = nn.TransformerEncoderLayer(8, 2, 16)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    loss = model(torch.randn(5, 2, 8)).square().mean()
    loss.backward()
    opt.step()
    nodes = reach(loss.grad_fn, set())
    assert watch.latest.graph_nodes == len(nodes) > 50
    assert watch.latest.nodes_built >= len(nodes) - len(list(model.parameters()))


def test_the_record_of_a_step(watched):
    needs_saved_tensors()
    model, opt, watch = watched
    assert watch.latest is None
    train(model, opt, 2)
    record = watch.latest
    assert (record.step, record.nodes_built, record.graph_nodes, record.retained_graphs) == (2, 8, 12, 0)
    # The input, the activation and the difference.
    assert (record.saved_tensors, record.saved_bytes) == (3, 4 * 8 * (6 + 12 + 2))
    assert (record.retained_tensors, record.retained_bytes, record.parameters) == (0, 0, 110)
    assert record.seconds > 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.step = 3


def test_sampled_fields_are_none_between_samples():
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, sample_every=16)
    train(model, opt, 40)
    assert [record.step for record in watch._agent.recent() if record.graph_nodes] == [*range(1, 9), 16, 32]
    assert (watch.latest.graph_nodes, watch.latest.host, watch.latest.nodes_built) == (None, None, 8)
    assert watch._agent.status().current.graph_nodes == 12


def test_shape_changes(watched):
    model, opt, watch = watched
    model.register_buffer("gone", torch.zeros(3))
    step(model, opt)
    model.head.bias.data = torch.zeros(1)
    model.body.bias = nn.Parameter(torch.zeros(1))
    del model.gone
    model.register_buffer("counts", torch.zeros(5))
    watch.resync()
    step(model, opt)
    assert set(watch.latest.shape_changes) == {
        ShapeChange("head.bias", "resized", (2,), (1,)),
        ShapeChange("body.bias", "replaced", (12,), (1,)),
        ShapeChange("gone", "removed", (3,), None, is_buffer=True),
        ShapeChange("counts", "added", None, (5,), is_buffer=True),
    }
    assert watch._agent.status().shape_changes_total == 2
    step(model, opt)
    assert watch.latest.shape_changes == ()


def test_what_counts_as_a_step():
    model = mlp()
    opts = [torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()]
    watch = gradwatch.attach(model)
    for _ in range(3):
        for _ in range(4):
            loss_of(model).backward()
        for opt in opts:
            opt.step()
    assert watch.latest.step == 3
    for _ in range(2):
        with torch.no_grad():
            loss_of(model)
        opts[0].step()
    assert watch.latest.step == 5


def test_history_is_bounded(watched):
    model, opt, watch = watched
    for _ in range(2500):
        opt.step()
    assert [record.step for record in watch._agent.recent()] == list(range(1477, 2501))
    assert [record.step for record in watch._agent.timeline()] == list(range(1, 2501, 4))
    assert model


def test_two_watches_see_their_own_steps():
    first, second = mlp(), mlp()
    first_opt, second_opt = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (first, second))
    watches = gradwatch.attach(first), gradwatch.attach(second)
    total = 0
    for _ in range(40):
        train(second, second_opt, 2)
        total += step(first, first_opt)
    assert [watch.latest.step for watch in watches] == [40, 80]
    assert [len(watch.findings) for watch in watches] == [1, 0]
    assert watches[0].url == watches[1].url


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


def test_a_container_made_only_for_attach():
    first, second = nn.Linear(6, 6), nn.Linear(6, 2)
    opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
    watch = gradwatch.attach(nn.ModuleDict({"first": first, "second": second}), opt)
    train(lambda x: second(first(x)), opt, 5)
    assert (watch.latest.step, watch.latest.parameters, watch.findings) == (5, 56, [])


@pytest.mark.parametrize(
    ("ignore", "subjects"),
    [
        ("untracked_parameter", []),
        (["untracked_parameter:body.*"], []),
        ("untracked_parameter:*.weight", ["body.bias"]),
    ],
)
def test_ignore(ignore, subjects):
    model = mlp()
    opt = torch.optim.SGD(model.head.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, ignore=ignore)
    train(model, opt, 5)
    assert [finding.subject for finding in watch.findings] == subjects


def test_on_finding_may_repair():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, on_finding=lambda _: watch.resync())
    replace_units(model, [0, 1])
    train(model, opt, 5)
    assert alarms(watch)[0].resolved_step == 2


@pytest.mark.parametrize("probe", private.PROBES)
def test_a_missing_torch_name_turns_off_only_its_probe(monkeypatch, caplog, probe):
    already_off = list(filter(private.missing, private.PROBES))
    monkeypatch.setitem(private._NEEDS, probe, ("_C._no_such_name",))
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    total = 0
    for _ in range(60):
        total += step(model, opt)
    assert caplog.text.count(f"the {probe} probe is off: torch {torch.__version__} has no torch._C._no_such_name") == 1
    assert {name for name, up in watch._agent.status().probes if not up} == {probe, *already_off}
    assert [finding.subject for finding in watch.findings] == ["total"]
    assert probe != "node_count" or watch.latest.nodes_built is None
    assert probe != "saved_tensors" or watch._agent.status().current.saved_bytes is None
