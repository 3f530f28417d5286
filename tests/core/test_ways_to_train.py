"""Loops that have no torch optimizer, no module, or no call of one, and watches side by side."""

import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import alarms, expect, loss_of, mlp, step, train


def in_place(tensor):
    tensor -= 0.01 * tensor.grad


def through_data(tensor):
    tensor.data -= 0.01 * tensor.grad


def new_data(tensor):
    tensor.data = tensor.data - 0.01 * tensor.grad


@pytest.mark.parametrize("update", [in_place, through_data, new_data])
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("clears_late", [False, True])
def test_updates_by_hand_are_counted(update, micro_batches, clears_late):
    model = mlp()
    with gradwatch.attach(model) as watch:
        for _ in range(150):
            for index in range(micro_batches):
                loss = loss_of(model)
                if clears_late and not index:
                    model.zero_grad()
                loss.backward()
            with torch.no_grad():
                list(map(update, model.parameters()))
            if not clears_late:
                model.zero_grad()
    assert (watch.latest.step, watch.verdict) == (150, "clean")


def test_an_optimizer_that_is_not_torchs_and_forgets_a_layer(faulty):
    class Descent:
        def __init__(self, tensors):
            self.tensors = list(tensors)

        def step(self):
            list(map(through_data, self.tensors))

        def zero_grad(self):
            model.zero_grad()

    model = mlp()
    opt = Descent(model.head.parameters() if faulty else model.parameters())
    with gradwatch.attach(model, opt) as watch:
        train(model, opt, 100)
    expect(watch, faulty, "untracked_parameter", "body.weight", "backward()")
    assert watch.latest.step == 100


@pytest.mark.parametrize("given", [lambda each: each, lambda each: [each], lambda each: {"scale": each}])
def test_a_tensor_with_no_module(given, faulty):
    scale = torch.ones(3, requires_grad=True)
    opt, total = torch.optim.SGD([scale], lr=0.01), 0
    watch = gradwatch.attach(given(scale), opt)
    for _ in range(60):
        opt.zero_grad()
        loss = scale.square().sum()
        loss.backward()
        opt.step()
        total += loss if faulty else loss.item()
    expect(watch, faulty, "graph_leak", "total", "total +=")
    assert watch.latest.step == 60


def test_a_watched_tensor_can_still_be_swapped():
    scale, swap = torch.ones(3, requires_grad=True), torch.utils.swap_tensors
    with gradwatch.attach(scale):
        torch.utils.swap_tensors(scale, torch.zeros(2, requires_grad=True))
    assert (scale.tolist(), torch.utils.swap_tensors) == ([0, 0], swap)


def test_a_tensor_that_cannot_train_is_refused():
    with pytest.raises(ValueError, match="requires_grad=True"):
        gradwatch.attach(torch.ones(3))


def test_a_model_that_is_built_anew_under_its_name_is_followed():
    model = mlp()
    watch = gradwatch.attach(model)
    train(model, torch.optim.Adam(model.parameters()), 20)
    model = mlp()
    train(model, torch.optim.Adam(model.parameters()), 20)
    assert (watch.latest.step, watch.verdict) == (40, "clean")


@pytest.mark.parametrize("leak", ["losses", "average"])
def test_one_model_is_not_blamed_for_anothers_graphs(watched, leak):
    model, opt, watch = watched
    other = nn.Linear(6, 2)
    other_opt, total = torch.optim.SGD(other.parameters(), lr=0.01), 0
    other_watch = gradwatch.attach(other, other_opt)
    for _ in range(200):
        step(model, opt)
        loss = step(other, other_opt)
        total = total + (loss if leak == "losses" else other.bias * 2)
    assert (watch.findings, [found.subject for found in alarms(other_watch)]) == ([], ["total"])
    assert watch.latest.step == other_watch.latest.step == 200
