"""Errors that torch raises in forward, backward and step get their explanation first, and as a note."""

import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gradwatch
from tests.core.kit import alarms, expect, loss_of, mlp, replace_units, slice_units, step, train
from tests.support import needs_saved_tensors


def notes_of(raised, watch):
    """The kinds that the exception's notes explain. Python 3.10 has no notes, so there the findings stand in."""
    if sys.version_info < (3, 11):
        return [finding.kind for finding in alarms(watch)]
    return [note.partition("[")[2].partition("]")[0] for note in raised.value.__notes__]


def test_everything_that_a_resize_leaves_behind_is_reported_together(watched):
    model, opt, watch = watched
    loss = step(model, opt)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="invalid gradient") as raised:
        loss_of(model).backward()
    assert notes_of(raised, watch) == ["stale_graph", "grad_mismatch", "state_mismatch"]
    assert "`del loss`" in watch.findings[0].fix
    assert loss.grad_fn
    watch.resync()
    train(model, opt, 3)
    assert all(finding.resolved_step for finding in watch.findings)


def test_the_error_in_a_step_has_the_note(watched):
    model, opt, watch = watched
    train(model, opt, 200)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="size of tensor a") as raised:
        step(model, opt)
    assert notes_of(raised, watch) == ["state_mismatch"]
    assert "(12, 6) to (3, 6) after step 200" in str(watch.findings[0])


def test_a_finding_resolves_after_a_repair_by_hand(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError):
        step(model, opt)
    train(model, torch.optim.Adam(model.parameters()), 3)
    assert expect(watch, True, "state_mismatch", "body.weight", ".data =").resolved_step


def test_a_checkpoint_of_another_size_in_the_optimizer(watched):
    model, opt, watch = watched
    train(model, opt, 300)
    wide = mlp(20)
    wide_opt = torch.optim.Adam(wide.parameters())
    step(wide, wide_opt)
    opt.load_state_dict(wide_opt.state_dict())
    with pytest.raises(RuntimeError):
        step(model, opt)
    expect(watch, True, "state_mismatch", "body.weight", "opt.step()")


def test_a_resize_between_forward_and_backward(watched):
    model, opt, watch = watched
    train(model, opt, 100)
    opt.zero_grad()
    loss = loss_of(model)
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    assert "stale_graph" in notes_of(raised, watch)


def test_a_resize_between_backward_and_step():
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 100)
    loss_of(model).backward()
    slice_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError) as raised:
        opt.step()
    assert notes_of(raised, watch) == ["grad_mismatch"]


def test_a_stale_gradient_that_broadcasts():
    model = nn.Linear(3, 4, bias=False)
    watch = gradwatch.attach(model)
    model(torch.ones(3)).sum().backward()
    model.weight.data = model.weight.data[:1]
    model(torch.ones(3)).sum().backward()
    expect(watch, True, "grad_mismatch", "weight", "model.weight.data =")


def test_the_next_layer_left_wide(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    model.body = nn.Linear(6, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        step(model, opt)
    assert notes_of(raised, watch) == ["layer_mismatch"]
    assert (
        "left at size 12 when the rest went to 5" in expect(watch, True, "layer_mismatch", "head.weight", "=").message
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


def test_raise_on_comes_before_torchs_error():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, raise_on="critical")
    total = sum(step(model, opt) for _ in range(40))
    assert [finding.severity for finding in watch.findings] == ["warning"]
    slice_units(model, [0, 1, 2])
    with pytest.raises(gradwatch.FindingError, match="stale_graph") as raised:
        step(model, opt)
    assert raised.value.finding in watch.findings
    assert raised.value.__context__ is None
    assert total.grad_fn
