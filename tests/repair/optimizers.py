"""Optimizers whose state is not one value for each weight, or is not made at the first step."""

from collections import defaultdict

import torch
from torch.optim import Optimizer


class Plain(Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * self.direction(weight, self.state[weight])


class Factored(Plain):
    """One moment for each row and each column, as in the Adafactor of Transformers."""

    def direction(self, weight, state):
        square = (weight.grad.square() + 1e-12).reshape(len(weight), -1)
        rows = state.setdefault("row", square.mean(1)).lerp_(square.mean(1), 0.1)
        columns = state.setdefault("column", square.mean(0)).lerp_(square.mean(0), 0.1)
        return weight.grad * torch.outer(rows / rows.mean(), columns).rsqrt().view_as(weight)


class Preconditioned(Plain):
    """Its matrix has the shape of the weight whenever that is square."""

    def direction(self, weight, state):
        gradient = weight.grad.reshape(len(weight), -1)
        left = state.setdefault("left", torch.eye(len(weight))).lerp_(gradient @ gradient.T, 0.01)
        return (left @ gradient).view_as(weight)


class Anchored(Plain):
    """It pulls each weight towards a slow copy, which it makes at the first step."""

    def direction(self, weight, state):
        return weight.grad + 10 * (weight - state.setdefault("slow", weight.clone()).lerp_(weight, 0.1))


class AnchoredWhenBuilt(Plain):
    def __init__(self, params, lr=0.01):
        super().__init__(params, lr)
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["slow"] = weight.detach().clone()

    def direction(self, weight, state):
        return weight.grad + 10 * (weight - state["slow"].lerp_(weight, 0.1))


class Nested(Plain):
    def direction(self, weight, state):
        history = state.setdefault("history", [])
        history[:] = [*history[-2:], weight.grad.clone()]
        return sum(history)


class Lookahead:
    """A wrapper, with state of its own."""

    def __init__(self, params):
        self.optimizer = torch.optim.SGD(params, lr=0.01, momentum=0.5)
        self.param_groups, self.state = self.optimizer.param_groups, defaultdict(dict)

    def zero_grad(self):
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        for weight in self.param_groups[0]["params"]:
            weight.lerp_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5), 0.5)
