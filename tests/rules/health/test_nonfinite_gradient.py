import copy

import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.rules.health.skipped_batches import reactions_to_nan
from tests.kit import alarms, expect, loss_of, mlp, train
from tests.support import needs_saved_tensors


def fit(model, opt, first_bad_step, epsilon):
    for number in range(1, first_bad_step + 5):
        hidden = model.body(torch.randn(8, 6))
        other = hidden.detach() + (number < first_bad_step)
        distance = ((hidden - other).square() + epsilon).sqrt()
        opt.zero_grad()
        model.head(distance).square().mean().backward()
        opt.step()


def test_in_the_first_steps_the_operation_is_named(watched, faulty):
    needs_saved_tensors()
    model, opt, watch = watched
    fit(model, opt, 3, 0 if faulty else 1e-12)
    if found := expect(watch, faulty, "nonfinite_gradient", "body.weight", ".sqrt()"):
        assert (found.step, found.severity) == (3, "critical")
        assert "backward, at the operation whose grad_fn is SqrtBackward0, after `body`" in found.message


def test_later_the_step_and_the_layer_are(watched):
    model, opt, watch = watched
    fit(model, opt, 203, 0)
    (found,) = alarms(watch)
    assert found.step == 203
    assert "gradients are finite from `head` on" in found.notes[0]


def test_nan_in_the_data(watched, faulty):
    needs_saved_tensors()
    model, opt, watch = watched
    x = torch.tensor([[1, 2, 3, 4, 5, torch.nan]])
    model(x if faulty else x.nan_to_num()).sum().backward()
    opt.step()
    if found := expect(watch, faulty, "nonfinite_gradient", "body.weight", "opt.step()"):
        assert "came in with the data" in found.message


def test_nan_that_is_first_met_in_the_weights_blames_no_layer():
    model = nn.ModuleDict({"body": nn.Linear(6, 2), "rare": nn.Linear(2, 2)})
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradwatch.attach(model, opt) as watch:
        train(model.body, opt, 50)
        model.rare.weight.data[0] = torch.nan
        train(model.body, opt, 50)
    (found,) = alarms(watch)
    assert "`rare.weight` between steps" in found.message
    assert found.notes[0].endswith("the layer where it began is unknown")


def test_it_resolves_when_a_checkpoint_is_loaded(watched):
    model, opt, watch = watched
    saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fit(model, opt, 3, 0)
    model.load_state_dict(saved)
    opt.state.clear()
    train(model, opt, 20)
    assert [bool(finding.resolved_step) for finding in alarms(watch)] == [True]


@pytest.mark.parametrize("cleans", [True, False])
def test_gradients_that_are_cleaned_or_skipped(watched, cleans):
    model, opt, watch = watched
    for index in range(40):
        opt.zero_grad()
        (loss_of(model) * (1 if index % 3 else torch.nan)).backward()
        for tensor in model.parameters() if cleans else ():
            tensor.grad.nan_to_num_()
        if cleans or index % 3:
            opt.step()
    watch.detach()
    assert watch.verdict == "clean"


def test_the_update_itself_overflows(faulty):
    model = nn.Linear(6, 2, dtype=torch.float16)
    opt = torch.optim.Adam(model.parameters(), eps=1e-8 if faulty else 1e-3)
    watch = gradwatch.attach(model, opt)
    for _ in range(10):
        opt.zero_grad()
        (model(torch.randn(8, 6).half()).square().mean() / 1000).backward()
        opt.step()
    if found := expect(watch, faulty, "nonfinite_gradient", "weight", "opt.step()"):
        assert "the update itself overflowed" in found.notes[0]


def test_updates_by_hand_diverge(faulty):
    model = nn.Linear(6, 2)
    watch = gradwatch.attach(model)
    for _ in range(200):
        model.zero_grad()
        loss_of(model).backward()
        for tensor in model.parameters():
            tensor.data -= (4 if faulty else 0.1) * tensor.grad
    assert [finding.kind for finding in alarms(watch)] == ["nonfinite_gradient"] * faulty
    assert watch.latest.step == 199


def train_until_bad(stops, bad_steps):
    """The model is gone once this returns, as it is after a script's main()."""
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    for index in range(100):
        opt.zero_grad()
        output = model(torch.randn(8, 6))
        (output.square() - 100 * (index in bad_steps)).add(1).sqrt().mean().backward()
        if model.body.weight.grad.isfinite().all():
            opt.step()
        elif stops:
            break
    return watch


def test_a_run_that_stops_itself_at_bad_gradients(faulty):
    watch = train_until_bad(stops=faulty, bad_steps=[70, 99])
    watch.detach()
    finding = expect(watch, faulty, "nonfinite_gradient", "head.weight", ".sqrt()")
    assert not faulty or "ended in step 71" in finding.message
    assert not faulty or "forward, at the operation whose grad_fn is SqrtBackward0, after `head`" in finding.message


def test_a_scaler_may_skip_the_last_step(watched):
    model, opt, watch = watched
    scaler = torch.amp.GradScaler("cpu")
    for index in range(20):
        opt.zero_grad()
        scaler.scale(loss_of(model) * (1e38 if index == 19 else 1)).backward()
        scaler.step(opt)
        scaler.update()
    watch.detach()
    assert watch.verdict == "clean"


def test_a_run_that_stops_before_the_backward(watched, faulty):
    model, opt, watch = watched
    train(model, opt, 5)
    loss = loss_of(model) * (torch.nan if faulty else 1)
    watch.detach()
    expect(watch, faulty, "nonfinite_gradient", "loss", "loss.backward()")
    assert loss.requires_grad


@pytest.mark.usefixtures("dense_sampling")
def test_only_a_range_test_is_withdrawn_when_the_weights_are_restored(faulty):
    model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 2))
    saved = copy.deepcopy(model.state_dict())
    opt = torch.optim.SGD(model.parameters())
    watch = gradwatch.attach(model, opt)
    for rate in [100.0] * 40 if faulty else torch.logspace(-6, 4, 40).tolist():
        opt.param_groups[0]["lr"] = rate
        train(model, opt, 1)
    assert watch.verdict == "findings"
    model.load_state_dict(saved)
    opt.param_groups[0]["lr"] = 0.01
    train(model, opt, 20)
    assert watch.findings[0].resolved_step
    assert watch.verdict == ("findings" if faulty else "clean")


def test_a_loop_that_comes_to_skip_every_batch(watched, faulty):
    model, opt, watch = watched
    for index in range(150):
        loss = loss_of(model) * (torch.nan if index >= 20 and (faulty or index % 3) else 1)
        if not loss.isfinite():
            continue
        opt.zero_grad()
        loss.backward()
        opt.step()
    expect(watch, faulty, "nonfinite_gradient", "loss", "model(x)")


@pytest.mark.parametrize(
    ("guard", "reactions"),
    [
        ("if not loss.isfinite(): continue", {"skip"}),
        ("if norm.isfinite(): opt.step()", {"skip"}),
        ("if loss != loss: break", {"stop"}),
        ("if math.isnan(loss): sys.exit()", {"stop"}),
        ("if loss < best: break", set()),
    ],
)
def test_the_source_tells_a_skip_from_a_stop(tmp_path, guard, reactions):
    script = tmp_path / "train.py"
    script.write_text(f"for batch in loader:\n    {guard}\n")
    assert reactions_to_nan([str(script)]) == reactions
