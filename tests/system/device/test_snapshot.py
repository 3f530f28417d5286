"""A snapshot's holders against the allocator."""

import torch
from torch import nn

import gradwatch
from tests.kit import MIB


def test_holders_and_the_rest_add_up_to_the_allocators_figure(device):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).to(device.first)
    opt, features = torch.optim.AdamW(model.parameters()), []
    watch = gradwatch.attach(model, opt)

    def train(steps):
        for _ in range(steps):
            output = model(torch.randn(256, 1024, device=device.first))
            opt.zero_grad()
            output.square().mean().backward()
            opt.step()
            features.append(output.detach())

    train(2)
    earlier = watch.snapshot()
    train(3)
    later = watch.snapshot()
    held = sum(holder.bytes for holder in later.holders if holder.device == device.first)
    assert held + later.unattributed_bytes == device.allocated()
    assert held >= 37 * MIB
    growth = later - earlier
    assert [(holder.name, holder.device, holder.bytes) for holder in growth.holders] == [
        ("features", device.first, 3 * MIB)
    ]
    assert growth.unattributed_bytes == 0
