"""A simulator switches Python's collector off, and a recursive local function ties each minibatch into a cycle that
nothing then frees.
"""

import gc

import torch
from torch import nn

KINDS = ["tensor_leak"]
NAMES = ["picked", "gather", "collector", "gc."]
RAISES = False


class Simulator:
    def __enter__(self):
        gc.disable()
        return self

    def __exit__(self, *_):
        gc.enable()

    def rollout(self):
        return {"senses": {"depth": torch.randn(512, 1024)}, "reward": torch.randn(512, 1)}


def minibatch(rollout, rows):
    picked = {}

    def gather(tree):
        for key, value in tree.items():
            if isinstance(value, dict):
                gather(value)
            else:
                picked[key] = value[rows]

    gather(rollout)
    return picked


def run(attach, faulty):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 16), nn.Tanh(), nn.Linear(16, 1))
    opt = torch.optim.Adam(model.parameters(), lr=1e-3)
    attach(model, opt)
    with Simulator() as simulator:
        for _iteration in range(20):
            rollout = simulator.rollout()
            for _ in range(16):
                batch = minibatch(rollout, torch.randint(512, (128,)))
                loss = nn.functional.mse_loss(model(batch["depth"]), batch["reward"])
                opt.zero_grad()
                loss.backward()
                opt.step()
            if not faulty:
                gc.collect(1)
