"""Torch-Pruning halves a small ResNet in mid-run: first behind Adam's back, then with `watch.resync()`.

Needs `torch-pruning`.
"""

from __future__ import annotations

import torch
import torch_pruning
from torch import Tensor, nn

import gradwatch


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        inner = torch.relu(self.bn1(self.conv1(x)))
        return torch.relu(self.bn2(self.conv2(inner)) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU())
        self.blocks = nn.Sequential(Block(16, 16, 1), Block(16, 32, 2), Block(32, 32, 1))
        self.head = nn.Linear(32, 3)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.blocks(self.stem(x)).mean((2, 3)))
        return logits


def train(model: ResNet, optimizer: torch.optim.Optimizer, steps: int) -> int:
    """Learns which colour is brightest. Returns how many parameters moved."""
    before = [parameter.detach().clone() for parameter in model.parameters()]
    model.train()
    for _ in range(steps):
        images = torch.randn(16, 3, 8, 8)
        loss = nn.functional.cross_entropy(model(images), images.mean((2, 3)).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return sum(not torch.equal(old, new) for old, new in zip(before, model.parameters(), strict=True))


def halve(model: ResNet) -> list[tuple[nn.Module, int, list[int]]]:
    """Returns the cuts, in order: a layer, 0 for its outputs or 1 for its inputs, and the channels removed."""
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    pruner = torch_pruning.pruner.BasePruner(
        model, torch.randn(1, 3, 8, 8), importance, pruning_ratio=0.5, ignored_layers=[model.head]
    )
    cuts = []
    for group in pruner.step(interactive=True):
        for dependency, removed in group:
            of_outputs = pruner.DG.is_out_channel_pruning_fn(dependency.handler)
            cuts.append((dependency.target.module, 0 if of_outputs else 1, list(removed)))
        group.prune()
    return cuts


def slice_by_hand(moment: Tensor, layer: nn.Module, cuts: list[tuple[nn.Module, int, list[int]]]) -> Tensor:
    for where, axis, removed in cuts:
        if where is layer and axis < moment.dim():
            moment = moment.index_select(axis, torch.tensor([n for n in range(moment.shape[axis]) if n not in removed]))
    return moment


def start() -> tuple[ResNet, torch.optim.Optimizer, gradwatch.Watch]:
    torch.manual_seed(0)
    model = ResNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    watch = gradwatch.attach(model, optimizer)
    train(model, optimizer, 20)
    return model, optimizer, watch


def without_resync() -> None:
    model, optimizer, watch = start()
    with watch:
        halve(model)
        moved = train(model, optimizer, 2)
    print(f"Without resync(), {moved} of {len(list(model.parameters()))} parameters train.\n")
    assert [(finding.kind, finding.severity) for finding in watch.findings] == [("stale_parameter", "critical")]


def with_resync() -> None:
    model, optimizer, watch = start()
    old_state = {name: dict(optimizer.state[parameter]) for name, parameter in model.named_parameters()}
    with watch:
        cuts = halve(model)
        print(watch.resync())
        for name, parameter in model.named_parameters():
            layer = model.get_submodule(name.rpartition(".")[0])
            for key in ("exp_avg", "exp_avg_sq"):
                assert torch.equal(optimizer.state[parameter][key], slice_by_hand(old_state[name][key], layer, cuts))
        moved = train(model, optimizer, 20)
    print(
        f"With resync(), {moved} of {len(old_state)} parameters train, and Adam's moments equal those sliced by hand."
    )
    assert model.get_parameter("blocks.1.conv1.weight").shape[:2] == (16, 8)  # cut on both axes
    assert (moved, watch.findings) == (len(old_state), [])


if __name__ == "__main__":
    without_resync()
    with_resync()
