"""Reads learning rates with no wait. A compiled or captured optimizer keeps its rate in a tensor on the device."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch.read.host_copies import Deliveries
from gradwatch.read.tensors import is_tensor
from gradwatch.read.values import highest_rate, may_read, rate_of
from gradwatch.support.weak_map import WeakMap


@dataclass
class _LateRate:
    # Each delivery's label is the highest of the rates that were on the host.
    deliveries: Deliveries[float] = field(default_factory=Deliveries)
    highest: float = math.inf

    def collect(self, wait: bool) -> None:
        for on_host, on_device in self.deliveries.arrived(wait):
            self.highest = max(on_host, *map(abs, on_device))


class Rates:
    def __init__(self) -> None:
        self._late = WeakMap[Optimizer, _LateRate]()

    def highest(self, optimizer: Optimizer) -> float:
        """Returns the optimizer's highest rate. On a device that is the last to have arrived, or infinity."""
        groups = optimizer.param_groups
        on_device = [group["lr"] for group in groups if _has_rate_on_device(group)]
        if not on_device:
            return highest_rate(optimizer)
        late = self._late.setdefault(optimizer, _LateRate())
        late.collect(wait=False)
        if not late.deliveries.are_pending and may_read(*on_device):
            on_host = max((rate_of(group) for group in groups if not _has_rate_on_device(group)), default=0.0)
            late.deliveries.send(on_host, _joined_by_device(on_device))
            # A warm-up is known by its very first rate.
            late.collect(wait=late.highest == math.inf)
        return late.highest


def _joined_by_device(rates: list[Tensor]) -> list[Tensor]:
    devices = {rate.device for rate in rates}
    return [torch.cat([rate.detach().reshape(-1) for rate in rates if rate.device == device]) for device in devices]


def _has_rate_on_device(group: dict[str, object]) -> bool:
    rate = group.get("lr")
    return is_tensor(rate) and not rate.is_cpu
