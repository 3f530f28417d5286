"""A small convolutional network that finds the bright quadrant of a noisy image, and a way to prune it."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, filters: int = 16) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, filters, 3, padding=1)
        self.head = nn.Conv2d(filters, 4, 8)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.head(self.conv(images).relu())
        return scores.flatten(1)


def batch(size: int = 32) -> tuple[Tensor, Tensor]:
    labels = torch.randint(4, (size,))
    quadrants = nn.functional.one_hot(labels, 4).view(size, 1, 2, 2).float()
    return torch.randn(size, 1, 8, 8) + nn.functional.interpolate(quadrants, scale_factor=4), labels


def prune(model: Net, filters: int) -> None:
    """Keeps the strongest filters, in new Parameters, as pruning libraries do."""
    assert model.conv.bias is not None
    keep = model.conv.weight.detach().abs().sum((1, 2, 3)).topk(filters).indices
    model.conv.weight = nn.Parameter(model.conv.weight.detach()[keep])
    model.conv.bias = nn.Parameter(model.conv.bias.detach()[keep])
    model.head.weight = nn.Parameter(model.head.weight.detach()[:, keep])


def accuracy(model: Net) -> float:
    images, labels = batch(2048)
    with torch.no_grad():
        return float((model(images).argmax(1) == labels).float().mean())
