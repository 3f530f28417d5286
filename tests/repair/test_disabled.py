"""GRADWATCH_DISABLE turns off the watching, and resync() still mends."""

import copy
import functools
import gc
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import mlp, replace_units, slice_units, step, train
from tests.repair.test_resync import KEEP, every_parameter_trains, moments
from tests.support import needs_output_shapes


@pytest.fixture(autouse=True)
def disabled(monkeypatch, earlier_objects_hidden):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")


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


def test_state_is_reset_since_a_reorder_would_not_have_been_heard():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    train(model, opt, 3)
    slice_units(model, torch.randperm(12))
    replace_units(model, KEEP)
    assert len(watch.resync().state_reset) == 3


def test_the_graph_of_the_last_loss_is_released_with_no_attach():
    needs_output_shapes()
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = step(model, opt)
    slice_units(model, KEEP)
    assert len(gradwatch.resync().graphs_released) == 3
    assert every_parameter_trains(model, opt) and loss.grad_fn


def test_a_parameter_in_no_module_keeps_its_place():
    model, scale = mlp(), nn.Parameter(torch.ones(2))
    opt = torch.optim.Adam([*list(model.parameters())[:-1], scale])
    train(model, opt, 2)
    assert not gradwatch.resync() and opt.param_groups[0]["params"][-1] is scale


def test_an_optimizer_whose_model_has_gone_is_not_given_another():
    teacher = mlp()
    opt = torch.optim.Adam(copy.deepcopy(teacher).parameters())
    assert not gradwatch.resync() and opt


@pytest.mark.parametrize("was_attached", [False, True])
def test_a_finished_trial_that_waits_for_the_collector_is_left_out(request, was_attached):
    def finished_trial():
        model = mlp()
        model.trainer = types.SimpleNamespace(model=model, opt=torch.optim.Adam(model.parameters()))
        if was_attached:
            gradwatch.attach(model)

    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(10**9)
    finished_trial()
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    train(model, opt, 3)
    slice_units(model, KEEP)
    assert gradwatch.resync(kept={"body.bias": {0: KEEP}}).state_carried == ("body.bias",)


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
