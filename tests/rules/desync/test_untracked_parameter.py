import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import alarms, expect, loss_of, mlp, step, train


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


@pytest.mark.usefixtures("dense_sampling")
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


@pytest.mark.usefixtures("dense_sampling")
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
    train(model, opt, 20)
    assert watch.findings[0].resolved_step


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
    generator_opt, critic_opt = (torch.optim.Adam(network.parameters()) for network in (generator, critic))
    watch = gradwatch.attach(generator)
    for _ in range(30):
        for opt in (generator_opt, critic_opt):
            opt.zero_grad()
            fake = generator(torch.randn(4, 6))
            critic(fake if opt is generator_opt else fake.detach()).mean().backward()
            opt.step()
    assert not watch.findings
    assert watch.latest.step == 30


def test_a_parameter_that_only_decays(faulty):
    model = mlp(64)
    opt = torch.optim.SGD(model.head.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt)
    for _ in range(40):
        model.zero_grad()
        loss_of(model, rows=2).backward()
        opt.step()
        for parameter in model.body.parameters():
            parameter.data -= 0.001 * (parameter.data if faulty else parameter.grad.sign())
    finding = expect(watch, faulty, "untracked_parameter", "body.weight", "opt.step()")
    assert not faulty or "changes, but not in line with its gradients" in finding.notes[0]


def test_slices_under_an_optimizer_that_is_not_torchs(faulty):
    model = mlp(64)
    held = list(model.parameters())
    watch = gradwatch.attach(model)
    for index in range(60):
        if index == 20:
            model.body.weight = nn.Parameter(model.body.weight.data[:])
            held = held if faulty else list(model.parameters())
        model.zero_grad()
        loss_of(model, rows=2).backward()
        for parameter in held:
            parameter.data -= 0.01 * parameter.grad
    expect(watch, faulty, "untracked_parameter", "body.weight", "model.body.weight =")


@pytest.mark.usefixtures("dense_sampling")
def test_a_finding_is_withdrawn_when_the_optimizer_gets_its_turn():
    model = mlp()
    body_opt, head_opt = (torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.body, model.head))
    watch = gradwatch.attach(model, [body_opt, head_opt])
    train(model, body_opt, 50)
    assert watch.verdict == "findings"
    train(model, head_opt, 5)
    assert watch.verdict == "clean"
    assert "waiting for its turn" in str(watch.findings[0])


@pytest.mark.usefixtures("dense_sampling")
def test_optimizers_in_a_list_may_wait_until_the_end(faulty):
    model = mlp()
    opts = [torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.body, model.head)]
    told = []
    with gradwatch.attach(model, opts, on_finding=told.append) as watch:
        for turn in (0, 0 if faulty else 1):
            train(model, opts[turn], 50)
        assert {finding.severity for finding in told} == {"info"}
    expect(watch, faulty, "untracked_parameter", "head.weight", "opt.step()")


@pytest.mark.parametrize("steps_left", [70, 1])
def test_a_layer_that_is_unfrozen_late(faulty, steps_left):
    model = mlp()
    model.body.requires_grad_(False)
    opt = torch.optim.SGD(model.head.parameters(), lr=0.01)
    with gradwatch.attach(model, opt) as watch:
        train(model, opt, 1030)
        model.body.requires_grad_(True)
        if not faulty:
            opt.add_param_group({"params": model.body.parameters()})
        train(model, opt, steps_left)
        assert bool(alarms(watch)) == (faulty and steps_left > 1)
    assert [(finding.kind, finding.subject) for finding in alarms(watch)] == [
        ("untracked_parameter", "body.weight")
    ] * faulty


def test_a_saliency_map_after_training_a_head():
    model = mlp()
    model.body.requires_grad_(False)
    opt = torch.optim.SGD(model.head.parameters(), lr=0.01)
    with gradwatch.attach(model, opt) as watch:
        train(model, opt, 20)
        loss_of(model.eval().requires_grad_(True)).backward()
    assert not watch.findings


def test_a_second_optimizer_that_stops(faulty):
    model = mlp()
    body_opt, head_opt = (torch.optim.SGD(part.parameters(), lr=0.01) for part in (model.body, model.head))
    watch = gradwatch.attach(model, [body_opt, head_opt])
    for index in range(520):
        model.zero_grad()
        loss_of(model).backward()
        body_opt.step()
        if index < 20 or not faulty:
            head_opt.step()
    expect(watch, faulty, "untracked_parameter", "head.weight", "_opt.step()")
