"""Parameters that nothing steps, tensors stepped in vain, and their correct look-alikes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import gradwatch
from tests.core.kit import alarms, expect, loss_of, mlp, replace_units, step, train


def test_replacement_of_the_same_shape(watched, faulty):
    model, opt, watch = watched
    train(model, opt, 300)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=faulty)
    train(model, opt, 2)
    expect(watch, faulty, "stale_parameter", "body.weight", "load_state_dict")


def test_a_rebuilt_optimizer_resolves_the_finding(watched):
    model, old, watch = watched
    replace_units(model, [0, 1, 2])
    train(model, old, 3)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1), 3)
    assert expect(watch, True, "stale_parameter", "body.weight", "model.body.weight =").resolved_step == 4


@pytest.mark.parametrize("clear", ["model", "in place"])
def test_old_gradients_on_dropped_tensors_are_not_taken_for_masters(watched, clear):
    model, opt, watch = watched
    train(model, opt, 3)
    replace_units(model, [0, 1, 2])
    for _ in range(4):
        model.zero_grad() if clear == "model" else opt.zero_grad(set_to_none=False)
        loss_of(model).backward()
        opt.step()
    expect(watch, True, "stale_parameter", "body.weight", "model.body.weight =")


def test_a_new_head_added_as_a_group_leaves_only_info(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    model.head = nn.Linear(12, 2)
    opt.add_param_group({"params": model.head.parameters()})
    train(model, opt, 10)
    assert [(each.kind, each.severity) for each in watch.findings] == [("stale_parameter", "info")]


def test_a_new_head_with_an_optimizer_of_its_own_that_steps_seldom(watched):
    model, opt, watch = watched
    model.head = nn.Linear(12, 2)
    head_opt = torch.optim.SGD(model.head.parameters(), lr=0.01)
    for index in range(60):
        step(model, opt)
        if index % 10 == 9:
            head_opt.step()
            head_opt.zero_grad()
    assert not alarms(watch)


def test_an_optimizer_that_is_never_stepped(faulty):
    model = mlp()
    body_opt, head_opt = (torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.body, model.head))
    watch = gradwatch.attach(model, [body_opt, head_opt])
    for _ in range(50):
        model.zero_grad()
        loss_of(model).backward()
        body_opt.step()
        if not faulty:
            head_opt.step()
    finding = expect(watch, faulty, "untracked_parameter", "head.weight", "body_opt.step()")
    assert not faulty or "call step() on `head_opt`" in finding.fix


def test_an_adapter_added_after_the_optimizer(watched, faulty):
    model, opt, watch = watched
    train(model, opt, 100)
    model.adapter = nn.Linear(2, 2)
    if not faulty:
        assert watch.resync().added == ("adapter.weight", "adapter.bias")
    train(model, opt, 4)
    expect(watch, faulty, "untracked_parameter", "adapter.weight", "model.adapter =")


def test_a_backbone_left_out_resolves_once_frozen():
    model = mlp()
    opt = torch.optim.SGD(model.head.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 5)
    finding = expect(watch, True, "untracked_parameter", "body.weight", "opt.step()")
    assert finding.severity == "warning"
    assert "requires_grad_(False)" in finding.fix
    assert watch.latest.optimizer_coverage == pytest.approx(26 / 110)
    model.body.requires_grad_(False)
    train(model, opt, 5)
    assert watch.findings[0].resolved_step


def test_an_optimizer_over_another_copy_of_the_model():
    model = mlp()
    opt = torch.optim.Adam(mlp().parameters())
    watch = gradwatch.attach(model)
    train(model, opt, 5)
    expect(watch, True, "stale_parameter", "body.weight", "opt.step()")


def test_a_parameter_that_is_updated_by_hand():
    model = mlp()
    opt = torch.optim.SGD(model.head.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    for _ in range(30):
        step(model, opt)
        for parameter in model.body.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
    assert not watch.findings


def test_tensors_of_the_loss_and_of_an_unwatched_model():
    model, other, temperature = mlp(), nn.Linear(2, 2), nn.Parameter(torch.ones(2))
    unused = nn.Linear(6, 12)
    opt = torch.optim.Adam([*model.parameters(), *other.parameters(), temperature, *unused.parameters()])
    watch = gradwatch.attach(model, opt)
    train(lambda x: other(model(x)) * temperature, opt, 40)
    assert not watch.findings


def test_only_the_generator_is_watched():
    generator, critic = mlp(), nn.Linear(2, 1)
    generator_opt, critic_opt = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
    watch = gradwatch.attach(generator)
    for _ in range(30):
        for opt in (generator_opt, critic_opt):
            opt.zero_grad()
            fake = generator(torch.randn(4, 6))
            critic(fake if opt is generator_opt else fake.detach()).mean().backward()
            opt.step()
    assert not watch.findings
    assert watch.latest.step == 30


def test_meta_learning_through_functional_call(watched):
    model, opt, watch = watched
    for _ in range(40):
        fast = dict(model.named_parameters())
        for _ in range(2):
            loss = loss_of(lambda x, fast=fast: torch.func.functional_call(model, fast, x))
            gradients = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
            fast = {name: value - 0.1 * each for (name, value), each in zip(fast.items(), gradients, strict=True)}
        opt.zero_grad()
        loss_of(lambda x, fast=fast: torch.func.functional_call(model, fast, x)).backward()
        opt.step()
    assert not watch.findings
    assert not watch._agent.changes()


def test_weight_norm_after_the_optimizer(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    parametrizations.weight_norm(model.body)
    train(model, opt, 4)
    assert [each.kind for each in alarms(watch)] == ["stale_parameter"]
    watch.resync()
    train(model, opt, 4)
    assert all(each.resolved_step for each in watch.findings)


def test_spectral_norm_and_tied_weights():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.utils.spectral_norm(nn.Linear(6, 2)))
    model[1].weight = model[0].weight
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    train(model, opt, 50)
    assert not watch.findings


def test_sharpness_aware_wrapper():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = torch.optim.SGD(self.param_groups, lr=0.1)

        def step(self, closure):
            closure()
            self.base.step()

    model = mlp()
    opt = Wrapper(model.parameters())
    watch = gradwatch.attach(model, opt)
    for _ in range(40):
        opt.zero_grad()
        loss_of(model).backward()
        opt.step(lambda: loss_of(model).backward())
    assert not watch.findings
    assert watch.latest.step == 40


def test_stale_parameters_under_a_closure():
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)

    def closure():
        opt.zero_grad()
        loss_of(model).backward()

    for index in range(8):
        if index == 4:
            model.head = nn.Linear(12, 2)
        opt.step(closure)
    expect(watch, True, "stale_parameter", "head.weight", "model.head =")


def test_shared_parameter_with_gradients_cleared_in_between(faulty):
    model = mlp()
    whole, head = torch.optim.SGD(model.parameters(), lr=0.01), torch.optim.SGD(model.head.parameters(), lr=0.01)
    watch = gradwatch.attach(model)
    for _ in range(10):
        loss_of(model).backward()
        head.step()
        if not faulty:
            head.zero_grad(set_to_none=False)
        whole.step()
        whole.zero_grad()
    expect(watch, faulty, "shared_parameter", "head.weight", "whole.step()")


class Scaled(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.linear = nn.Linear(6, 2)
        self.scale = make()

    def forward(self, x):
        return self.linear(x) * (self.scale["gain"] if isinstance(self.scale, dict) else self.scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, requires_grad=True),
        lambda: {"gain": nn.Parameter(torch.ones(2))},
        lambda: nn.Parameter(torch.ones(2)).unsqueeze(0),
    ],
    ids=["plain", "in a dict", "reshaped"],
)
def test_unregistered_tensor(make):
    model = Scaled(make)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 10)
    expect(watch, True, "unregistered_parameter", "scale", "self.scale = make()")


def test_an_unregistered_tensor_that_an_optimizer_has():
    model = Scaled(lambda: torch.ones(2, requires_grad=True))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    scale_opt = torch.optim.SGD([model.scale], lr=0.1)
    watch = gradwatch.attach(model, opt)
    for index in range(40):
        step(model, opt)
        if index % 8 == 7:
            scale_opt.step()
    assert not watch.findings


def test_an_input_with_gradients_kept_on_the_module():
    class Physics(nn.Linear):
        def forward(self, x):
            self.points = x
            self.features = x.sin()
            return super().forward(self.features)

    model, grid = Physics(6, 2), torch.randn(8, 6, requires_grad=True)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    for _ in range(20):
        (slope,) = torch.autograd.grad(model(grid).sum(), grid, create_graph=True)
        opt.zero_grad()
        slope.square().mean().backward()
        opt.step()
    assert not watch.findings


def test_a_layer_assigned_anew_in_each_forward(faulty):
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 4), nn.Linear(4, 2)

        def forward(self, x):
            if faulty:
                self.second = nn.Linear(4, 2)
            return self.second(self.first(x))

    model = Late()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    train(model, opt, 20)
    found = alarms(watch)
    assert bool(found) == faulty
    assert all("self.second = nn.Linear(4, 2)" in each.source and "second" in each.subject for each in found)


def test_a_pruned_checkpoint_trained_without_its_mask(faulty):
    model = mlp(64)
    mask = torch.rand(64, 6) > 0.6
    model.body.weight.data *= mask
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt)
    for _ in range(10):
        step(model, opt)
        if not faulty:
            model.body.weight.data *= mask
    expect(watch, faulty, "pruned_regrowth", "body.weight", "model.body.weight.data *= mask")


@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.zeros_,
        nn.init.eye_,
        lambda weight: nn.init.sparse_(weight, 0.5),
        lambda weight: weight.data[:, 3:].zero_(),
    ],
    ids=["zeros", "identity", "sparse", "zeroed block"],
)
def test_zeros_from_an_initialisation(initialise):
    model = mlp(64)
    initialise(model.body.weight)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, sample_every=1)
    train(model, opt, 10)
    assert not watch.findings


def test_zeros_from_a_constraint_on_the_sign(watched):
    model, opt, watch = watched
    for _ in range(300):
        loss = (model(torch.ones(1, 6)).mean() - model.head.weight.sum()).exp()
        opt.zero_grad()
        loss.backward()
        opt.step()
        model.head.weight.data.clamp_(min=0)
    assert model.head.weight.all()
    assert not watch.findings


@pytest.mark.parametrize("width", [8, 24, 128])
def test_zeros_that_come_and_go_under_a_proximal_step(width):
    model = mlp(width)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, sample_every=1)
    for _ in range(60):
        opt.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(4, 6)), torch.randint(2, (4,))).backward()
        opt.step()
        for tensor in model.parameters():
            tensor.data.copy_(nn.functional.softshrink(tensor.data, 0.003))
    assert watch.latest.sparsity > 0
    assert not watch.findings


def test_a_weight_that_forward_masks_may_regrow():
    class Masked(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * self.mask)[:, :2]

    model = Masked(6, 64)
    model.register_buffer("mask", torch.ones(64, 6))
    opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    watch = gradwatch.attach(model, opt, sample_every=1)
    train(model, opt, 5)
    model.mask.bernoulli_(0.5)
    model.weight.data *= model.mask
    train(model, opt, 5)
    assert not watch.findings


def test_sparsity_follows_masks():
    class Mask(nn.Module):
        def __init__(self, mask):
            super().__init__()
            self.register_buffer("mask", mask)

        def forward(self, weight):
            return weight * self.mask

    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.attach(model, opt, sample_every=1)
    step(model, opt)
    assert watch.latest.sparsity == 0
    prune.l1_unstructured(model.body, "weight", amount=36)
    nn.utils.parametrize.register_parametrization(model.head, "weight", Mask(torch.arange(24).view(2, 12) >= 12))
    train(model, opt, 5)
    assert watch.latest.sparsity == pytest.approx((36 + 12) / (72 + 24))
    assert not watch.findings
