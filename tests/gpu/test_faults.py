"""The core faults are named on a GPU too, where backward runs on a thread of torch's own."""

import contextlib

import pytest
import torch
from torch import nn

import gradwatch
from tests.memory_kit import Loop, found


def summed_loss(loop, faulty):
    epoch_total = 0.0
    for _ in range(300):
        loss = loop.step()
        epoch_total += loss if faulty else loss.item()


def validation_with_graphs(loop, faulty):
    loop.run(10)
    loop.model.eval()
    scores = []
    with torch.set_grad_enabled(faulty):
        for _ in range(200):
            scores.append(loop.loss())


def kept_outputs(loop, faulty):
    """No host memory grows, so only the device's figures can set off the search."""
    features = []
    for _ in range(300):
        loop.step()
        feature = loop.batch.new_ones(2**18)
        features.append(feature if faulty else None)


def prune(loop, gradients=False, state=False):
    first, last = loop.model[0], loop.model[2]
    first.weight.data, first.bias.data = first.weight.data[:24].clone(), first.bias.data[:24].clone()
    last.weight.data = last.weight.data[:, :24].clone()
    if gradients:
        loop.opt.zero_grad()
    if state:
        loop.opt.state.clear()


def old_gradients(loop, faulty):
    loop.run(10)
    prune(loop, gradients=not faulty, state=True)
    loop.loss().backward()
    loop.opt.step()


def old_state(loop, faulty):
    loop.run(10)
    prune(loop, gradients=True, state=not faulty)
    loop.run(10)


def old_graph(loop, faulty):
    loop.run(10)
    last_loss = loop.step() if faulty else loop.step().detach()
    prune(loop, gradients=True, state=True)
    loop.run(10)
    return last_loss


def replaced_parameter(loop, faulty):
    loop.run(10)
    loop.model[0].weight = nn.Parameter(loop.model[0].weight.detach().clone())
    if not faulty:
        loop.opt = torch.optim.Adam(loop.model.parameters())
    loop.run(50)


FAULTS = [
    (summed_loss, "graph_leak", "epoch_total", False),
    (validation_with_graphs, "graph_leak", "scores", False),
    (kept_outputs, "tensor_leak", "features", False),
    (old_gradients, "grad_mismatch", "0.weight", True),
    (old_state, "state_mismatch", "0.weight", True),
    (old_graph, "stale_graph", "last_loss", True),
    (replaced_parameter, "stale_parameter", "0.weight", False),
]


@pytest.mark.parametrize(("train", "kind", "name", "raises"), FAULTS, ids=[fault[0].__name__ for fault in FAULTS])
def test_the_fault_is_named(train, kind, name, raises):
    loop = Loop("cuda")
    with gradwatch.attach(loop.model, loop.opt) as watch:
        with pytest.raises(RuntimeError) if raises else contextlib.nullcontext():
            train(loop, faulty=True)
        assert any(name in str(finding) for finding in found(watch, kind)), watch.findings


@pytest.mark.parametrize("train", [fault[0] for fault in FAULTS])
def test_the_fixed_loop_is_quiet(train):
    loop = Loop("cuda")
    with gradwatch.attach(loop.model, loop.opt) as watch:
        train(loop, faulty=False)
        assert [finding for finding in watch.findings if finding.severity != "info"] == []
