"""`watch.resync()`, by example and by property."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import gradwatch
from gradwatch.model import row_matching
from tests.kit import alarms, loss_of, mlp, replace_units, slice_units, step, train
from tests.support import cases

KEEP = [7, 1, 4, 10]
OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.02, momentum=0.9),
    "Adam": lambda parameters: torch.optim.Adam(parameters, lr=0.02),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.02, amsgrad=True),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01, momentum=0.5, centered=True),
}
if hasattr(torch.optim, "Adafactor"):  # torch 2.5
    OPTIMIZERS["Adafactor"] = lambda parameters: torch.optim.Adafactor(parameters, lr=0.02)


def moments(model, opt):
    return {name: opt.state[tensor]["exp_avg"].clone() for name, tensor in model.named_parameters()}


def every_parameter_trains(model, opt):
    before = [tensor.detach().clone() for tensor in model.parameters()]
    train(model, opt, 3)
    return all(not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("cut", [replace_units, slice_units])
@pytest.mark.parametrize("says_which", [True, False])
def test_moments_follow_the_surviving_units(watched, cut, says_which):
    model, opt, watch = watched
    loss = [step(model, opt) for _ in range(5)][-1]
    old = moments(model, opt)
    cut(model, KEEP)
    kept = {"body.weight": {0: KEEP}, "body.bias": {0: torch.tensor(KEEP)}, "head.weight": {-1: KEEP}}
    done = watch.resync(kept=kept if says_which else None)
    new = moments(model, opt)
    assert done.state_carried == ("body.weight", "body.bias", "head.weight")
    assert torch.equal(new["body.weight"], old["body.weight"][KEEP])
    assert torch.equal(new["body.bias"], old["body.bias"][KEEP])
    assert torch.equal(new["head.weight"], old["head.weight"][:, KEEP])
    assert len(opt.state) == 4
    assert not watch.resync(kept=kept)
    assert every_parameter_trains(model, opt)
    assert loss.grad_fn
    assert not watch.findings


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_layer_cut_on_both_axes(dtype):
    model = nn.Conv2d(10, 12, 3).to(dtype, memory_format=torch.channels_last)
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    model(torch.randn(2, 10, 5, 5, dtype=dtype)).square().sum().backward()
    opt.step()
    old, random_state = moments(model, opt)["weight"], torch.get_rng_state()
    model.weight = nn.Parameter(model.weight.detach()[KEEP][:, [9, 0, 3]])
    watch.resync()
    assert torch.equal(opt.state[model.weight]["exp_avg"], old[KEEP][:, [9, 0, 3]])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_new_rows_start_from_zero(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    old = moments(model, opt)["head.weight"]
    model.head.weight = nn.Parameter(torch.cat([torch.randn(1, 12), model.head.weight.detach(), torch.zeros(2, 12)]))
    watch.resync()
    expected = torch.cat([torch.zeros(1, 12), old, torch.zeros(2, 12)])
    assert torch.equal(opt.state[model.head.weight]["exp_avg"], expected)


def test_state_is_reset_where_the_values_do_not_tell(watched, caplog):
    model, opt, watch = watched
    train(model, opt, 3)
    model.body.bias.data.fill_(0.5)
    replace_units(model, KEEP)
    model.head.weight = nn.Parameter(model.head.weight.detach() + 1)
    done = watch.resync()
    assert done.state_carried == ("body.weight",)
    assert done.state_reset == ("body.bias", "head.weight")
    assert "reset the optimizer state of `body.bias` and `head.weight`" in caplog.text
    assert every_parameter_trains(model, opt)


def test_groups_and_schedulers_keep_working():
    model = mlp()
    groups = [{"params": model.body.parameters(), "lr": 0.1}, {"params": model.head.parameters(), "weight_decay": 0.5}]
    opt = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    watch = gradwatch.attach(model, opt)
    step(model, opt)
    replace_units(model, KEEP)
    watch.resync()
    step(model, opt)
    scheduler.step()
    assert [(group["lr"], group["weight_decay"]) for group in opt.param_groups] == [(0.05, 0), (0.005, 0.5)]
    assert [list(map(id, group["params"])) for group in opt.param_groups] == [
        list(map(id, part.parameters())) for part in (model.body, model.head)
    ]
    model.extra = nn.Linear(2, 2)
    assert watch.resync().left_out == ("extra.weight", "extra.bias")


def test_gradients_that_piled_up_are_dropped(watched):
    model, opt, watch = watched
    replace_units(model, KEEP)
    train(model, opt, 5)
    assert watch.resync().gradients_dropped == ("body.weight", "body.bias", "head.weight")
    assert model.body.weight.grad is None
    assert watch.findings[0].resolved_step


def test_a_removed_layer_leaves_the_optimizer(watched):
    model, opt, watch = watched
    step(model, opt)
    model.head = nn.Identity()
    assert watch.resync().removed == ("head.weight", "head.bias")
    assert len(opt.param_groups[0]["params"]) == len(opt.state) == 2


@pytest.mark.parametrize("cut", [replace_units, slice_units])
@pytest.mark.parametrize("kind", ["Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop", "LBFGS"])
def test_the_other_optimizers_of_torch(kind, cut):
    model = mlp()
    opt = getattr(torch.optim, kind)(model.parameters(), lr=0.05)
    watch = gradwatch.attach(model, opt)

    def closure():
        opt.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    opt.step(closure)
    cut(model, KEEP)
    watch.resync()
    before = model.body.weight.detach().clone()
    opt.step(closure)
    opt.step(closure)
    assert not torch.equal(model.body.weight, before)
    assert not watch.findings


@pytest.mark.parametrize(
    ("kept", "error", "message"),
    [
        ([0, 1], TypeError, "kept must be"),
        ({"body.wieght": {0: KEEP}}, ValueError, "did you mean 'body.weight'"),
        ({"body.weight": {2: KEEP}}, ValueError, "dimension 2"),
        ({"body.weight": {0: [0.5]}}, TypeError, "whole numbers"),
        ({"body.weight": {0: range(5)}}, ValueError, "has 5 indices"),
        ({"body.weight": {0: [0, 1]}}, ValueError, "has 2 indices"),
        ({"body.weight": {0: KEEP}, "head.weight": {1: [0, 1, 2, 12]}}, ValueError, "outside the old size, 12"),
        ({"head.weight": {0: [0, 1]}}, ValueError, "lacks dimension 1"),
    ],
)
def test_a_bad_kept_changes_nothing(watched, kept, error, message):
    model, opt, watch = watched
    train(model, opt, 2)
    slice_units(model, KEEP)
    before = copy.deepcopy(opt.state_dict())
    with pytest.raises(error, match=message):
        watch.resync(kept=kept)
    torch.testing.assert_close(opt.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert model.body.weight.grad.shape == (12, 6)


@pytest.mark.parametrize("attach_to_wrapper", [True, False])
def test_a_ddp_wrapper_has_to_be_rebuilt(tmp_path, attach_to_wrapper):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = mlp()
        wrapper = nn.parallel.DistributedDataParallel(model)
        opt = torch.optim.Adam(model.parameters())
        watch = gradwatch.attach(wrapper if attach_to_wrapper else model, opt)
        train(wrapper, opt, 3)
        replace_units(model, KEEP)
        with pytest.raises(RuntimeError, match="delete the wrapper"):
            watch.resync()
        assert opt.param_groups[0]["params"][0].shape == (12, 6)
        del wrapper
        assert len(watch.resync().state_carried) == 3
        assert every_parameter_trains(nn.parallel.DistributedDataParallel(model), opt)
        assert not watch.findings
    finally:
        torch.distributed.destroy_process_group()


def test_a_trial_cut_that_is_put_back_leaves_no_trace(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    old, saved = moments(model, opt), [each.data for each in model.parameters()]
    slice_units(model, [0, 1])
    for tensor, values in zip(model.parameters(), saved, strict=True):
        tensor.data = values
    assert not watch.resync()
    slice_units(model, KEEP)
    watch.resync()
    assert torch.equal(moments(model, opt)["body.weight"], old["body.weight"][KEEP])


def test_units_removed_one_at_a_time(watched):
    model = mlp(60)
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    train(model, opt, 3)
    old = moments(model, opt)
    for units in range(60, 10, -1):
        slice_units(model, list(range(1, units)))
    watch.resync()
    assert torch.equal(moments(model, opt)["head.weight"], old["head.weight"][:, 50:])


def test_equal_values_in_a_bias_are_settled_by_its_weight():
    model = mlp(512).bfloat16()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    model(torch.randn(4, 6).bfloat16()).sum().backward()
    opt.step()
    assert len(model.body.bias.unique()) < 512
    old, keep = moments(model, opt), torch.randperm(512)[:400]
    slice_units(model, keep)
    watch.resync()
    assert torch.equal(moments(model, opt)["body.bias"], old["body.bias"][keep])


def test_state_that_was_cut_by_hand_is_left_alone(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    weight, order = model.body.weight, torch.randperm(12)
    weight.data = weight.data[order[:8]]
    weight.data = torch.cat([weight.data, torch.randn(4, 6)])
    for key in ("exp_avg", "exp_avg_sq"):
        opt.state[weight][key] = opt.state[weight][key][order]
    assert not watch.resync().state_carried


@pytest.mark.parametrize("says_which", [True, False])
def test_a_reorder_through_data_is_followed_once(watched, says_which):
    model, opt, watch = watched
    train(model, opt, 3)
    old, order = moments(model, opt), torch.randperm(12)
    slice_units(model, order)
    kept = {"body.weight": {0: order}} if says_which else None
    assert watch.resync(kept=kept).state_carried == ("body.weight", "body.bias", "head.weight")
    assert not watch.resync(kept=kept)
    assert torch.equal(moments(model, opt)["body.weight"], old["body.weight"][order])


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_whatever_mode_it_is_called_in(watched, mode):
    model, opt, watch = watched
    train(model, opt, 3)
    replace_units(model, KEEP)
    with mode():
        assert len(watch.resync().state_carried) == 3
    assert every_parameter_trains(model, opt)


def test_parameters_made_in_inference_mode_are_refused(watched):
    model, _, watch = watched
    with torch.inference_mode():
        replace_units(model, KEEP)
    with pytest.raises(RuntimeError, match="made in inference mode"):
        watch.resync()


def test_a_cut_that_fails_resets_that_state_alone(watched, monkeypatch):
    def gather(values, *rest):
        if values.dim() == 1:
            raise torch.cuda.OutOfMemoryError("full")
        return real(values, *rest)

    model, opt, watch = watched
    train(model, opt, 3)
    slice_units(model, KEEP)
    real = row_matching.gather
    monkeypatch.setattr(row_matching, "gather", gather)
    done = watch.resync()
    assert (done.state_reset, done.state_carried) == (("body.bias",), ("body.weight", "head.weight"))
    assert every_parameter_trains(model, opt)


def test_what_no_optimizer_held_stays_out_and_is_named():
    model = mlp()
    opt = torch.optim.Adam(model.head.parameters())
    watch = gradwatch.attach(model, opt)
    step(model, opt)
    replace_units(model, KEEP)
    done = watch.resync()
    assert (done.added, done.never_held) == ((), ("body.weight", "body.bias"))
    assert "no optimizer held them before" in str(done)
    assert not watch.resync()


def test_the_function_mends_every_watch_or_none():
    jobs = [(model, torch.optim.Adam(model.parameters())) for model in (mlp(), mlp())]
    for model, opt in jobs:
        gradwatch.attach(model, opt)
        train(model, opt, 2)
        replace_units(model, KEEP)
    with pytest.raises(ValueError, match="which 2 watches have"):
        gradwatch.resync(kept={"body.bias": {0: KEEP}})
    assert gradwatch.resync().state_carried
    assert all(every_parameter_trains(*job) for job in jobs)


def test_another_threads_optimizer_is_left_to_that_thread(watched, caplog):
    model, opt, watch = watched
    with ThreadPoolExecutor(1) as trainer:
        trainer.submit(train, model, opt, 2).result()
        trainer.submit(replace_units, model, KEEP).result()
        assert not gradwatch.resync()
        assert "another thread steps it" in caplog.text
        assert len(trainer.submit(watch.resync).result().state_carried) == 3


def test_the_function_mends_with_no_watch(earlier_objects_hidden):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    train(model, opt, 3)
    replace_units(model, KEEP)
    assert gradwatch.resync().repointed == ("body.weight", "body.bias", "head.weight")
    assert list(map(id, opt.param_groups[0]["params"])) == list(map(id, model.parameters()))


def edit(model, operation, seed):
    """Returns whether any parameter changed."""
    kind, _, how = operation.partition(" ")
    generator = torch.Generator().manual_seed(seed)
    width = len(model.body.bias)
    if kind == "nothing" or (kind == "prune" and width <= 3):
        return False
    if kind == "replace":
        model.head = nn.Linear(width, 2)
    elif kind == "prune":
        keep = torch.randperm(width, generator=generator)[: max(3, width - 1 - seed % 3)]
        (slice_units if how == "data" else replace_units)(model, keep)
    else:
        for layer, key, dim in ((model.body, "weight", 0), (model.body, "bias", 0), (model.head, "weight", 1)):
            old = getattr(layer, key).detach()
            grown = torch.cat([old, 0.1 * torch.randn(old.narrow(dim, 0, 2).shape, generator=generator)], dim)
            if how == "data":
                getattr(layer, key).data = grown
            else:
                setattr(layer, key, nn.Parameter(grown))
    return True


OPERATIONS = st.sampled_from(["nothing", "replace", "prune data", "prune new", "grow data", "grow new"])
ROUNDS = st.tuples(OPERATIONS, st.integers(0, 999), st.sampled_from(["nothing", "resync", "rebuild"]), st.booleans())


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@settings(
    max_examples=cases(8, 40), deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(rounds=st.lists(ROUNDS, min_size=1, max_size=5))
def test_a_fault_is_reported_exactly_when_there_is_one_and_resync_mends_it(make, rounds):
    torch.manual_seed(0)
    model = mlp()
    opt = make(model.parameters())
    with gradwatch.attach(model, opt) as watch:
        for operation, seed, remedy, hold_graph in rounds:
            held = step(model, opt) if hold_graph else None
            train(model, opt, 1 + seed % 4)
            edit(model, operation, seed)
            if remedy == "resync":
                watch.resync()
            elif remedy == "rebuild":
                opt = make(model.parameters())
            # The truth comes from what the loop does, not from what was done to it.
            try:
                broken = not every_parameter_trains(model, opt)
            except RuntimeError:
                broken = True
            still_open = [finding for finding in alarms(watch) if finding.resolved_step is None]
            assert bool(still_open) == broken, still_open
            assert not (broken and remedy == "resync")
            if broken:
                watch.resync()
                opt.zero_grad()
                assert every_parameter_trains(model, opt)
                assert all(finding.resolved_step for finding in alarms(watch))
            del held
