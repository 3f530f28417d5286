import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import expect, loss_of, notes_of, train
from tests.support import needs_saved_tensors


def test_a_residual_added_in_place():
    needs_saved_tensors()

    class Block(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).sigmoid()
            hidden += x
            return hidden

    model = Block(6, 6)
    watch = gradwatch.attach(model)
    with pytest.raises(RuntimeError, match="inplace") as raised:
        model(torch.randn(8, 6)).sum().backward()
    assert notes_of(raised, watch) == ["inplace_modified"]
    assert "(8, 6)" in expect(watch, True, "inplace_modified", "SigmoidBackward0", "hidden += x").message


def test_a_variable_overwritten_before_backward(watched):
    needs_saved_tensors()
    model, _, watch = watched
    inputs = torch.randn(8, 6)
    loss = model(inputs).sum()
    inputs[0] = 0
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    expect(watch, True, "inplace_modified", "inputs", "inputs[0] = 0")


def test_a_weight_clamped_before_backward(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    loss = loss_of(model)
    with torch.no_grad():
        model.head.weight.clamp_(-0.1, 0.1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    expect(watch, True, "inplace_modified", "head.weight", "clamp_")
