"""The time and the peak memory of `resync()`, after a quarter of each layer's rows and columns is pruned.

python -m benchmarks.repair
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import time
from pathlib import Path

import torch
from torch import nn

import gradwatch

MIB = 2**20
# Layers, and their width.
MODELS = (48, 1024), (48, 256), (480, 256)


def kibibytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1])


def measure(layers: int, width: int, through_data: bool) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, optimizer, port=0)
    model(torch.randn(2, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    keep, started = torch.randperm(width)[: width * 3 // 4], time.perf_counter()
    for layer in model:
        for key, old in list(layer.named_parameters()):
            values = old.detach()[keep][:, keep] if old.dim() > 1 else old.detach()[keep]
            if through_data:
                old.data = values
            else:
                setattr(layer, key, nn.Parameter(values))
    pruning = time.perf_counter() - started
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = kibibytes("VmRSS"), time.perf_counter()
    done = watch.resync()
    seconds, rise = time.perf_counter() - started, (kibibytes("VmHWM") - before) * 1024
    assert len(done.state_carried) == 2 * layers
    print(
        f"{layers} layers of {width**2 * 4 / MIB:g} MiB, {'.data' if through_data else 'new Parameters'}: pruning "
        f"{pruning:.2f} s, resync() {seconds:.2f} s, peak +{rise / MIB:.1f} MiB"
    )


if __name__ == "__main__":
    # Otherwise malloc would hide the peak in memory that pruning has freed.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for size in MODELS:
        for way in (False, True):
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(*size, way))
            process.start()
            process.join()
