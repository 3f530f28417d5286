import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.probes import layers
from tests.kit import alarms, expect, loss_of


def fit(model, opt, forward, steps=50):
    for _ in range(steps):
        opt.zero_grad()
        forward(torch.randn(8, 6)).square().mean().backward()
        opt.step()


def test_a_tower_is_cut_off(watched, faulty):
    model, opt, watch = watched

    def forward(x):
        features = model.body(x)
        if faulty:
            features = torch.from_numpy(features.detach().numpy())
        return model.head(features)

    fit(model, opt, forward)
    if found := expect(watch, faulty, "disconnected_parameter", "body.weight", "from_numpy"):
        assert found.severity == "warning"
        model.body.requires_grad_(False)
        fit(model, opt, forward)
        assert watch.findings[0].resolved_step
    assert not layers.observers


def test_nothing_learns(watched):
    model, opt, watch = watched
    fit(model, opt, lambda x: torch.tensor(loss_of(model).item(), requires_grad=True))
    assert [(found.kind, found.severity) for found in alarms(watch)] == [("disconnected_parameter", "critical")]


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint(faulty):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = nn.Linear(6, 6), nn.Linear(6, 2)

        def forward(self, x):
            return self.head(checkpoint(self.block, x, use_reentrant=faulty))

    model = Net()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt)
    fit(model, opt, model)
    expect(watch, faulty, "disconnected_parameter", "block.weight", "checkpoint(")


def test_a_dead_branch_is_info_and_an_idle_layer_is_nothing():
    model = nn.ModuleDict({name: nn.Linear(6, 6) for name in ("trunk", "pooler", "idle")})
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt)
    fit(model, opt, lambda x: (hidden := model.trunk(x), model.pooler(hidden))[0])
    assert [(found.severity, found.subject) for found in watch.findings] == [("info", "pooler.weight")]
    assert "idle" not in watch.findings[0].message


def test_a_linear_probe_under_no_grad(watched):
    model, opt, watch = watched
    fit(model, opt, lambda x: model.head(torch.no_grad()(model.body.__call__)(x)))
    assert (watch.findings, watch.verdict) == ([], "clean")
