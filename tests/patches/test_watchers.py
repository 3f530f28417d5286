"""A watch rests while others train, and misses nothing when its own model trains again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradwatch
from gradwatch.patches.watchers import watchers
from tests.kit import expect, mlp, slice_units, step, train


@pytest.fixture
def resting(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    other = mlp()
    other_opt = torch.optim.SGD(other.parameters(), lr=0.01)
    gradwatch.attach(other, other_opt)
    train(other, other_opt, 20)
    assert watchers.resting == {watch._agent.recorder}
    yield watched
    assert other


def test_a_call_of_its_model_wakes_it(resting):
    model, opt, watch = resting
    train(model, opt, 2)
    assert watch.latest.step == 5


def test_a_backward_with_no_forward_wakes_it(resting):
    model, _, watch = resting
    for _ in range(24):
        model.zero_grad()
        model.head.bias.square().sum().backward()
        with torch.no_grad():
            model.head.bias -= 0.1 * model.head.bias.grad
    watch.detach()
    assert watch.latest.step > 3


def test_its_optimizer_wakes_it(resting):
    _, opt, watch = resting
    for _ in range(20):
        opt.step()
    assert watch.latest.step > 3


def test_it_names_a_change_that_was_made_while_it_rested(resting, faulty):
    model, opt, watch = resting
    slice_units(model, [0, 1, 2])
    if not faulty:
        watch.resync()
    with contextlib.suppress(RuntimeError):
        step(model, opt)
    expect(watch, faulty, "state_mismatch", "body.weight", "model.body.weight.data =")


def test_it_ends_once_its_model_has_gone():
    kept = [mlp(), mlp()]
    opts = [torch.optim.SGD(model.parameters(), lr=0.01) for model in kept]
    first, _ = (gradwatch.attach(model, opt, sample_every=64) for model, opt in zip(kept, opts, strict=True))
    train(kept[0], opts[0], 2)
    train(kept[1], opts[1], 20)
    del kept[0], opts[0]
    train(kept[0], opts[0], 400)
    assert first._agent.has_ended


def test_it_does_not_rest_in_the_middle_of_another_threads_step(watched):
    model, opt, watch = watched
    quick = mlp()
    quick_opt = torch.optim.SGD(quick.parameters(), lr=0.01)
    with gradwatch.attach(quick, quick_opt), ThreadPoolExecutor(1) as pool:
        # A slow update, during which the other thread takes many steps.
        opt.register_step_post_hook(lambda *_: pool.submit(train, quick, quick_opt, 20).result())
        train(model, opt, 5)
    assert watch.latest.step == 5
