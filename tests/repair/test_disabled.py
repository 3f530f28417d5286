"""GRADWATCH_DISABLE turns off the watching, and resync() still mends."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import mlp, replace_units, slice_units, train
from tests.repair.test_resync import KEEP, every_parameter_trains, moments


@pytest.fixture(autouse=True)
def disabled(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    # The optimizers of earlier tests would be found too.
    gc.collect()


def replace_head(model, _):
    model.head = nn.Linear(12, 2)


def append_layer(model, _):
    model.append(nn.Linear(2, 2))


def replace_all(model, keep):
    replace_units(model, keep)
    model.head.bias = nn.Parameter(model.head.bias.detach().clone())


def in_groups(model):
    return [{"params": [each for each in model.parameters() if each.dim() == rank]} for rank in (1, 2)]


@pytest.mark.parametrize("groups", [nn.Module.parameters, in_groups])
@pytest.mark.parametrize("change", [replace_units, slice_units, replace_head, append_layer, replace_all])
@pytest.mark.parametrize("way", ["the watch", "the function", "never attached"])
def test_every_parameter_trains_on(way, change, groups):
    model = mlp()
    watch = None if way == "never attached" else gradwatch.attach(model)
    opt = torch.optim.Adam(groups(model))
    for keep in (KEEP, [2, 0, 1]):
        train(model, opt, 3)
        change(model, keep)
        assert (watch.resync if way == "the watch" else gradwatch.resync)()
        assert every_parameter_trains(model, opt)
        assert sum(len(group["params"]) for group in opt.param_groups) == len(list(model.parameters()))


@pytest.mark.parametrize("is_sorted_first", [False, True])
def test_state_is_carried_only_where_no_assignment_can_have_been_missed(is_sorted_first):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    train(model, opt, 3)
    old = moments(model, opt)
    if is_sorted_first:
        slice_units(model, torch.randperm(12))
    replace_units(model, KEEP)
    done = watch.resync()
    assert len(done.state_reset if is_sorted_first else done.state_carried) == 3
    assert is_sorted_first or torch.equal(moments(model, opt)["body.weight"], old["body.weight"][KEEP])


def test_kept_carries_state_through_a_cut_that_nobody_heard():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    train(model, opt, 3)
    old = moments(model, opt)
    slice_units(model, KEEP)
    assert gradwatch.resync(kept={"body.bias": {0: KEEP}}).state_carried == ("body.bias",)
    assert torch.equal(opt.state[model.body.bias]["exp_avg"], old["body.bias"][KEEP])


@pytest.mark.parametrize("is_cleared", [False, True])
def test_a_backbone_that_was_left_out_stays_out(is_cleared):
    model = mlp()
    opt = torch.optim.Adam(model.head.parameters())
    train(model, opt, 3)
    if is_cleared:
        model.zero_grad()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    done = gradwatch.resync()
    assert (done.repointed, done.added, done.never_held) == (("head.weight",), (), ("body.weight", "body.bias"))


def test_master_weights_are_left_alone():
    model = mlp().bfloat16()
    masters = [nn.Parameter(each.detach().float()) for each in model.parameters()]
    opt = torch.optim.Adam(masters)
    assert not gradwatch.resync()
    assert all(held is master for held, master in zip(opt.param_groups[0]["params"], masters, strict=True))


def test_nothing_is_hooked_started_or_kept():
    model, threads = mlp(), threading.enumerate()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    replace_units(model, KEEP)
    watch.resync()
    assert "data" not in vars(nn.Parameter) and threading.enumerate() == threads and watch.verdict == "unwatched"
    reference = weakref.ref(model)
    del model
    assert reference() is None
