"""A small network, its training step, and ways to read findings."""

from collections import OrderedDict

import torch
from torch import nn

MIB = 2**20


def mlp(hidden=12):
    return nn.Sequential(OrderedDict(body=nn.Linear(6, hidden), act=nn.Tanh(), head=nn.Linear(hidden, 2)))


def loss_of(model, rows=8):
    x = torch.randn(rows, 6)
    return (model(x) - x[:, :2]).square().mean()


def step(model, opt):
    loss = loss_of(model)
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss


def train(model, opt, steps):
    for _ in range(steps):
        step(model, opt)


def replace_units(model, keep):
    """Prunes `mlp`'s hidden units into new Parameters."""
    model.body.weight = nn.Parameter(model.body.weight.detach()[keep])
    model.body.bias = nn.Parameter(model.body.bias.detach()[keep])
    model.head.weight = nn.Parameter(model.head.weight.detach()[:, keep])


def slice_units(model, keep):
    """Prunes them through `.data`."""
    model.body.weight.data = model.body.weight.data[keep]
    model.body.bias.data = model.body.bias.data[keep]
    model.head.weight.data = model.head.weight.data[:, keep]


def alarms(watch):
    return [finding for finding in watch.findings if finding.severity != "info"]


def expect(watch, faulty, kind, subject, line):
    """One alarm of this kind, on this subject, at a line that contains `line`; or none at all if the loop is fixed."""
    found = alarms(watch)
    text = "\n".join(map(str, found))
    if not faulty:
        assert not found, text
        return None
    assert [(finding.kind, finding.subject) for finding in found] == [(kind, subject)], text
    assert line in found[0].source, text
    return found[0]
