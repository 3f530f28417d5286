"""The short way through plain steps gives the records and findings that the observer's way does."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradwatch
from gradwatch import cruise
from gradwatch.core import agent
from gradwatch.core.step_path import Observer
from tests.core.kit import expect, loss_of, mlp, replace_units, slice_units, step, train

# Steps 9 to 63 are not sampled.
SELDOM = 64


def accumulate(model, opt, kept):
    loss_of(model).backward()
    step(model, opt)


def two_forwards(model, opt, kept):
    (loss_of(model) + loss_of(model)).backward()
    opt.step()


def validate(model, opt, kept):
    model.eval()
    kept += [loss_of(model) for _ in range(3)]
    model.train()


def peek(model, opt, kept):
    with torch.no_grad():
        loss_of(model)


def second_backward(model, opt, kept):
    step(model, opt).backward()


def resize_before_backward(model, opt, kept):
    loss = loss_of(model)
    slice_units(model, [0, 1])
    loss.backward()


def resize_before_step(model, opt, kept):
    loss_of(model).backward()
    slice_units(model, [0])
    opt.step()


def leak(model, opt, kept):
    for _ in range(20):
        kept.append(step(model, opt))


EVENTS = {
    **{each.__name__: each for each in (accumulate, two_forwards, validate, peek, second_backward, leak)},
    **{each.__name__: each for each in (resize_before_backward, resize_before_step)},
    "replace": lambda model, opt, kept: replace_units(model, [0]),
    "resize": lambda model, opt, kept: slice_units(model, [0]),
    "release": lambda model, opt, kept: kept.clear(),
    "step again": lambda model, opt, kept: opt.step(),
    "skip the step": lambda model, opt, kept: loss_of(model).backward(),
    "closure": lambda model, opt, kept: opt.step(lambda: loss_of(model).backward()),
    "bad input": lambda model, opt, kept: model(torch.ones(1, 7)),
    "reload": lambda model, opt, kept: opt.load_state_dict(opt.state_dict()),
}


def play(events):
    torch.manual_seed(0)
    model, kept = mlp(), []
    opt = torch.optim.Adam(model.parameters())
    with gradwatch.attach(model, opt, sample_every=SELDOM) as watch:
        train(model, opt, 12)
        for event in events:
            with contextlib.suppress(RuntimeError, IndexError):
                EVENTS[event](model, opt, kept)
            with contextlib.suppress(RuntimeError):
                train(model, opt, 3)
    records = [
        (each.step, each.nodes_built, each.retained_graphs, each.shape_changes, each.graph_nodes)
        for each in watch._agent.recent()
    ]
    return records, watch.findings


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(EVENTS)), min_size=1, max_size=5))
def test_both_ways_agree(events):
    results = []
    for steps_ahead in (cruise.steps_ahead, lambda *_: 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(agent, "steps_ahead", steps_ahead)
            results.append(play(events))
    assert results[0] == results[1]


def test_plain_steps_do_not_reach_the_observer(monkeypatch):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    train(model, opt, 12)
    overhead = watch._agent.status().overhead_seconds
    for event in ("before_forward", "after_forward", "before_backward", "before_step", "after_step"):
        monkeypatch.setattr(Observer, event, None)
    train(model, opt, 40)
    assert watch.latest.step == 52
    assert watch.latest.graph_nodes is None
    assert watch._agent.status().overhead_seconds > overhead


@pytest.mark.parametrize("helper", ["graph_outputs", "user_position", "record_of"])
def test_an_error_on_the_short_way_stays_inside(monkeypatch, helper):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr(cruise, helper, None)
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    train(model, opt, 20)
    total = 0
    for _ in range(40):
        total += step(model, opt)
    assert watch._agent.status().errors
    assert watch.latest.step == 60
    expect(watch, True, "graph_leak", "total", "total +=")
