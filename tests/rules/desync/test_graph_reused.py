import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import expect, notes_of


def test_recurrent_state_never_detached():
    model = nn.LSTM(4, 5)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    state = None
    with pytest.raises(RuntimeError, match="second time") as raised:
        for _ in range(2):
            output, state = model(torch.randn(3, 2, 4), state)
            output.sum().backward()
            opt.step()
    assert notes_of(raised, watch) == ["graph_reused"]
    assert "detach()" in expect(watch, True, "graph_reused", "state", "output, state =").fix


def test_a_tensor_computed_once_outside_the_loop(watched):
    model, opt, watch = watched
    target = model(torch.randn(8, 6)).tanh()
    with pytest.raises(RuntimeError, match="second time"):
        for _ in range(2):
            (model(torch.randn(8, 6)) - target).square().mean().backward()
            opt.step()
    assert "compute it again" in expect(watch, True, "graph_reused", "target", "target = model").fix


def test_two_losses_on_one_trunk(watched):
    model, _, watch = watched
    features = model(torch.randn(8, 6))
    first, second = features.square().mean(), features.abs().mean()
    first.backward()
    with pytest.raises(RuntimeError, match="second time"):
        second.backward()
    assert "add the losses" in expect(watch, True, "graph_reused", "features", "features = model").fix
