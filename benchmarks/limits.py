"""The one-off costs and the bounds: attach, a scrape, memory over a long run, and pauses on a large heap."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable

import psutil
import torch
from torch import nn

import gradwatch
from benchmarks.watchers import scrape
from benchmarks.workloads import mlp, transformer


def attach() -> None:
    loop = transformer(24)
    for which in ("first", "second"):
        started = time.perf_counter()
        with gradwatch.attach(loop.model, loop.optimizer, port=0):
            print(f"{which} attach(), 288 parameters: {1000 * (time.perf_counter() - started):.0f} ms")


def scrapes() -> None:
    for layers in (1, 240):
        loop = transformer(layers)
        with gradwatch.attach(loop.model, loop.optimizer, port=0) as watch:
            for _ in range(4):
                loop.step()
            seconds = []
            for _ in range(200):
                started = time.perf_counter()
                text = scrape(watch)
                seconds.append(time.perf_counter() - started)
        series = sum(not line.startswith("#") for line in text.splitlines())
        median, first = 1000 * statistics.median(seconds), 1000 * seconds[0]
        print(f"scrape, {12 * layers} parameters: {series} series, median {median:.1f} ms, the first {first:.0f} ms")


def soak() -> None:
    model, x = nn.Linear(4, 1), torch.ones(1, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(steps: int) -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        return psutil.Process().memory_info().rss / 1e6

    before = train(5000)
    with gradwatch.attach(model, optimizer, port=0, log_dir="soak-logs") as watch:
        for step in range(10_000, 1_000_001, 10_000):
            scrape(watch)
            added = train(10_000) - before
            if step in (100_000, 500_000, 1_000_000):
                print(f"resident memory added by step {step:,}, scraped and logged: {added:.1f} MB", flush=True)
        assert not watch.findings


def pauses() -> None:
    gc.disable()  # Python's own collections pause such a heap for seconds, watched or not
    heaps: dict[str, Callable[[], object]] = {
        "one list": lambda: [[] for _ in range(10_000_000)],
        "a tree": lambda: _tree(7),
    }
    for shape, build in heaps.items():
        heap = build()
        loop, longest = mlp(leaks=True), 0.0
        loop.step()
        with gradwatch.attach(loop.model, loop.optimizer, port=0) as watch:
            for _ in range(20_000):
                started = time.perf_counter()
                loop.step()
                longest = max(longest, time.perf_counter() - started)
        named = [finding.subject for finding in watch.findings]
        print(f"longest leaking step beside 10 million objects in {shape}: {1000 * longest:.0f} ms; named {named}")
        del heap


def _tree(depth: int) -> dict[str, object]:
    return {key: _tree(depth - 1) for key in "abcdefghij"} if depth else {}


LIMITS = {"attach": attach, "scrape": scrapes, "soak": soak, "pause": pauses}
