import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gradwatch
from tests.kit import mlp, replace_units, slice_units, train

KEEP = [7, 1, 4, 10]
FORMS = {
    "module": (copy.deepcopy, lambda shadow: shadow.body.weight),
    "wrapper": (torch.optim.swa_utils.AveragedModel, lambda shadow: shadow.module.body.weight),
    "dict": (lambda model: copy.deepcopy(model.state_dict()), lambda shadow: shadow["body.weight"]),
    "list": (lambda model: [each.detach().clone() for each in model.parameters()], lambda shadow: shadow[0]),
}


@pytest.mark.parametrize("cut", [replace_units, slice_units])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("earlier", ["nothing", "resync", "rebuild"])
def test_a_copy_keeps_its_own_values(watched, cut, form, earlier):
    (model, opt, watch), (make, weight_of) = watched, FORMS[form]
    shadow = make(model)
    train(model, opt, 3)
    wanted = weight_of(shadow).detach()[KEEP]
    cut(model, KEEP)
    if earlier == "resync":
        watch.resync()
        train(model, opt, 5)
    elif earlier == "rebuild":
        opt.param_groups[0]["params"].clear()
        opt.state.clear()
    assert watch.resync(copies=[shadow]).copies_cut == ("body.weight", "body.bias", "head.weight")
    assert torch.equal(weight_of(shadow), wanted)
    assert not watch.resync(copies=[shadow])


def test_statistics_and_sizes_follow():
    model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 2))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 3)
    average = copy.deepcopy(model).eval()
    train(model, opt, 3)
    wanted = average[1].running_mean[KEEP]
    for tensor in (*model[:2].parameters(), model[1].running_mean, model[1].running_var):
        tensor.data = tensor.data[KEEP]
    model[2].weight.data = model[2].weight.data[:, KEEP]
    model[1].num_features = 4
    watch.resync(copies=[average])
    assert torch.equal(average[1].running_mean, wanted)
    assert (average[1].num_features, average[1].training, average(torch.ones(1, 6)).shape) == (4, False, (1, 2))


def test_a_mask_is_given_to_the_copy_too(watched):
    model, opt, watch = watched
    average = copy.deepcopy(model).requires_grad_(False)
    wanted = average.body.weight.clone()
    train(model, opt, 3)
    prune.l1_unstructured(model.body, "weight", 0.5)
    watch.resync(copies=[average])
    assert list(average.state_dict()) == list(model.state_dict())
    average(torch.ones(1, 6))
    assert torch.equal(average.body.weight, wanted * model.body.weight_mask)
    assert average.body.weight_mask is not model.body.weight_mask


def test_each_target_network_follows_its_own_critic():
    model = nn.ModuleDict({"first": mlp(), "second": mlp()})
    model.update({f"{name}_target": copy.deepcopy(each).requires_grad_(False) for name, each in list(model.items())})
    watch = gradwatch.attach(model)
    slice_units(model.first, KEEP)
    slice_units(model.second, [0, 2, 3, 5])
    watch.resync(copies=[model.first_target, model.second_target])
    for name in ("first", "second"):
        torch.testing.assert_close(model[f"{name}_target"].state_dict(), model[name].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda model: ["ema"], TypeError, "not str"),
        (lambda model: [nn.Linear(2, 2, bias=False)], ValueError, "matches no watched model"),
        (lambda model: [model], ValueError, "matches no watched model"),
        (lambda model: [list(model.parameters())], ValueError, "matches no watched model"),
    ],
)
def test_what_is_no_copy_is_refused_before_any_change(watched, make, error, message):
    model, opt, watch = watched
    train(model, opt, 2)
    slice_units(model, KEEP)
    with pytest.raises(error, match=message):
        watch.resync(copies=make(model))
    assert opt.state[model.body.bias]["exp_avg"].shape == (12,)
