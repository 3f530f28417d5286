import torch

import gradwatch
from tests.kit import expect, loss_of, mlp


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
