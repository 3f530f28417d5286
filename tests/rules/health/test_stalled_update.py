import pytest
import torch

import gradwatch
from tests.kit import alarms, expect, loss_of, mlp, step, train


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_cleared_before_the_step(watched, faulty, set_to_none):
    model, opt, watch = watched
    for _ in range(50):
        loss_of(model).backward()
        if faulty:
            opt.zero_grad(set_to_none)
        opt.step()
        opt.zero_grad(set_to_none)
    if found := expect(watch, faulty, "stalled_update", "body.weight", "opt.step()"):
        assert found.severity == "critical"


def test_step_is_never_called_until_it_is(watched):
    model, opt, watch = watched
    for _ in range(300):
        opt.zero_grad()
        loss_of(model).backward()
    assert "call step() on" in expect(watch, True, "stalled_update", "body.weight", "backward()").fix
    assert watch.verdict == "findings"
    train(model, opt, 3)
    assert watch.findings[0].resolved_step


def test_an_update_by_hand_that_only_rebinds_a_name(faulty):
    model = mlp()
    watch = gradwatch.attach(model)
    for _ in range(300):
        model.zero_grad()
        loss_of(model).backward()
        with torch.no_grad():
            for tensor in model.parameters():
                if faulty:
                    tensor = tensor - 0.01 * tensor.grad
                else:
                    tensor -= 0.01 * tensor.grad
    expect(watch, faulty, "stalled_update", "body.weight", "backward()")


def test_a_warm_up_that_never_advances(watched, faulty):
    model, opt, watch = watched
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda index: index / 500)
    for _ in range(150):
        step(model, opt)
        if not faulty:
            schedule.step()
    if found := expect(watch, faulty, "stalled_update", "body.weight", "opt.step()"):
        assert "the learning rate has been 0" in found.message


def test_a_scaler_that_skips_every_step(watched, faulty):
    model, opt, watch = watched
    scaler = torch.amp.GradScaler("cpu")
    for index in range(300):
        opt.zero_grad()
        scaler.scale(loss_of(model) * (torch.inf if faulty or index % 4 == 0 else 1)).backward()
        scaler.step(opt)
        scaler.update()
    if found := expect(watch, faulty, "stalled_update", "body.weight", "backward()"):
        assert "not finite" in found.message


def test_long_accumulation_and_scoring_in_eval_mode(watched):
    model, opt, watch = watched
    for _ in range(300):
        loss_of(model).backward()
    opt.step()
    model.eval()
    for _ in range(300):
        model.zero_grad()
        loss_of(model).backward()
    assert (alarms(watch), watch.latest.step) == ([], 1)
