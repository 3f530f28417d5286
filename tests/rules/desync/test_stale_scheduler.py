import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import gradwatch
from gradwatch.heap import searcher
from tests.kit import alarms, expect, mlp, replace_units, step, train

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")


@pytest.fixture
def whole_search(monkeypatch):
    """A finding before 32 steps needs a search that ends, and the modules of all the other tests are in its way."""
    monkeypatch.setattr(searcher, "_USER_SECONDS", 60)


def fit(model, opt, schedule, steps=20):
    for _ in range(steps):
        step(model, opt)
        schedule.step()


def test_the_optimizer_is_rebuilt_and_resync_moves_the_schedule(faulty, whole_search):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    decay = ExponentialLR(opt, 0.9)
    watch = gradwatch.attach(model, opt)
    fit(model, opt, decay)
    replace_units(model, [0, 1, 2])
    opt = torch.optim.Adam(model.parameters())
    if not faulty:
        decay = ExponentialLR(opt, 0.9)
    fit(model, opt, decay)
    if expect(watch, faulty, "stale_scheduler", "decay", "decay = ExponentialLR"):
        assert watch.resync().schedulers_moved == ("decay",)
        fit(model, opt, decay)
        assert opt.param_groups[0]["lr"] == pytest.approx(1e-3 * 0.9**60)
        assert watch.findings[0].resolved_step


def tree(depth):
    return [tree(depth - 1), tree(depth - 1)] if depth else [depth]


@pytest.mark.parametrize(("depth", "steps"), [(0, 20), (17, 40)])
@pytest.mark.usefixtures("dense_sampling")
def test_it_was_rebuilt_before_its_first_step(request, faulty, depth, steps):
    """The larger heap cannot be searched to its end."""
    if not depth:
        request.getfixturevalue("whole_search")
    data = tree(depth)
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    cycle = OneCycleLR(opt, 0.1, total_steps=100)
    if faulty:
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model)
    fit(model, opt, cycle, steps)
    expect(watch, faulty, "stale_scheduler", "cycle", "cycle = OneCycleLR")
    del data


def test_a_schedule_by_hand_sets_the_old_group(watched, faulty):
    model, opt, watch = watched
    train(model, opt, 2)
    replace_units(model, [0, 1, 2])
    opt.param_groups[0]["params"].pop()
    opt.add_param_group({"params": model.parameters()})
    for index in range(50):
        opt.param_groups[0 if faulty else 1]["lr"] = 0.9**index / 100
        step(model, opt)
    expect(watch, faulty, "stale_scheduler", "the schedule", "opt.step()")


def test_a_schedule_that_has_ended_and_optimizers_that_take_turns():
    model = mlp()
    first, second = torch.optim.Adam(model.parameters()), torch.optim.Adam(model.parameters())
    decay = ExponentialLR(first, 0.9)
    watch = gradwatch.attach(model)
    for _ in range(4):
        train(model, first, 10)
        train(model, second, 10)
        decay.step()
    train(model, second, 40)
    assert not alarms(watch)
    assert not watch.resync().schedulers_moved


def test_a_scheduled_optimizer_that_steps_now_and_then():
    model = mlp()
    often, seldom = torch.optim.Adam(model.parameters()), torch.optim.Adam(model.parameters())
    decay = ExponentialLR(seldom, 0.99)
    watch = gradwatch.attach(model, [often, seldom])
    for index in range(1, 160):
        step(model, often if index % 50 else seldom)
        decay.step()
    assert not alarms(watch)
