import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gradwatch
from tests.kit import expect, loss_of, mlp, notes_of, replace_units, step, train


def test_the_next_layer_left_wide(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    model.body = nn.Linear(6, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        step(model, opt)
    assert notes_of(raised, watch) == ["layer_mismatch"]
    assert (
        "left at size 12 when the rest were resized to 5"
        in expect(watch, True, "layer_mismatch", "head.weight", "=").message
    )


def test_the_previous_layer_left_wide(watched):
    model, opt, watch = watched
    model.head = nn.Linear(5, 2)
    with pytest.raises(RuntimeError):
        step(model, opt)
    expect(watch, True, "layer_mismatch", "body.weight", "model.head =")


def test_a_mask_left_wide(watched):
    model, opt, watch = watched
    prune.l1_unstructured(model.body, "weight", 0.5)
    train(model, opt, 3)
    model.body.weight_orig.data = model.body.weight_orig.data[:5]
    model.body.bias.data = model.body.bias.data[:5]
    with pytest.raises(RuntimeError):
        step(model, opt)
    expect(watch, True, "layer_mismatch", "body.weight_mask", ".data =")


def test_a_linear_layer_after_a_flatten():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 36, 2))
    watch = gradwatch.attach(model)
    model[0] = nn.Conv2d(1, 5, 3)
    with pytest.raises(RuntimeError):
        model(torch.randn(3, 1, 8, 8))
    expect(watch, True, "layer_mismatch", "2", "model[0] =")


def test_a_bias_left_wide_before_attach():
    model = mlp()
    model.body.weight.data = model.body.weight.data[:5]
    watch = gradwatch.attach(model)
    with pytest.raises(RuntimeError):
        loss_of(model)
    expect(watch, True, "layer_mismatch", "body.bias", "model(x)")


@pytest.mark.parametrize("pruned", [False, True])
def test_an_input_of_the_wrong_size_is_not_blamed_on_a_layer(watched, pruned):
    model, _, watch = watched
    if pruned:
        replace_units(model, [0, 1, 2, 3])
    with pytest.raises(RuntimeError) as raised:
        model(torch.randn(4, 7))
    assert not watch.findings
    assert not hasattr(raised.value, "__notes__")
