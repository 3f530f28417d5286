"""`python -m benchmarks.ranks`: what the ranks' notes cost a real TCPStore, and what they cost a real DDP step.

The simulated ranks are threads that run the shipped exchange, each with a connection of its own.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist

import gradwatch
from gradwatch.ranks import monitor, whereabouts
from gradwatch.ranks.comparison import Comparison
from gradwatch.ranks.exchange import Exchange
from gradwatch.ranks.monitor import Stall
from gradwatch.ranks.notes import Collective, Details, Mark, Place, Sums
from gradwatch.ranks.replica import Checkpoint
from gradwatch.ranks.sharing import Sharing
from gradwatch.ranks.store import Store
from gradwatch.ranks.whereabouts import Wait
from gradwatch.records import Site
from gradwatch.rules import diagnose_hang

TCPStore: Any = dist.TCPStore  # type: ignore[attr-defined]
PARAMETERS = 300
# As 64 steps of 100 ms take.
SECONDS_PER_CHECKPOINT = 6.4
# The rounds of a younger job are quicker.
WARM_UP_SECONDS = 20.0
WAITING = Place(50, Site("train.py", 10, "train", "loss.backward()"), None, Collective("all_reduce", "0", 51, 99), True)
STUCK = Place(50, Site("train.py", 30, "train", "batch = next(batches)"))


class SimulatedRank:
    def __init__(self, rank: int, size: int, store: Store) -> None:
        self.rank = rank
        self.store = store
        replica: Any = SimpleNamespace(
            ranks=list(range(size)), checkpoints=(), carried=None, has_hook=False, bypass_position=None
        )
        self.replica = replica
        self.comparison = Comparison(replica, rank)

    def start(self, size: int) -> None:
        self.sharing = Sharing(self.rank, size, lambda: [self], is_remote=False, connect=lambda _: self.store)

    def comparisons(self) -> dict[str, Comparison]:
        return {"model": self.comparison}

    def notes_arrived(self, exchange: Exchange, is_ending: bool) -> None:
        pass

    def add(self, checkpoint: Checkpoint) -> None:
        self.replica.checkpoints = (*self.replica.checkpoints[-63:], checkpoint)


def checkpoint(tick: int, weights: int) -> Checkpoint:
    sums = {f"{index:08x}": Sums(60000, 2**30, weights, weights, weights / 7) for index in range(PARAMETERS)}
    details = Details(tick, tick, sums, {"`lr`": 1e-3}, 2**30, None)
    return Checkpoint(Mark(tick, tick, 2**30, weights, weights), details, {}, None, is_final=False)


@contextmanager
def served_store() -> Iterator[tuple[psutil.Process, int]]:
    with subprocess.Popen([sys.executable, "-m", __spec__.name, "--serve"], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            yield psutil.Process(server.pid), int(server.stdout.readline())
        finally:
            server.kill()


def serve() -> None:
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(store.port, flush=True)
    time.sleep(3600)


def store_of(client: Any, port: int) -> Store:
    return Store(lambda: client, port)


def seconds_until(condition: Callable[[], object]) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > 120:
            raise TimeoutError("the odd rank was not named")
        time.sleep(0.05)
    return time.monotonic() - began


def simulate(size: int) -> None:
    with served_store() as (server, port):
        clients = [
            TCPStore("127.0.0.1", port, timeout=timedelta(minutes=5), wait_for_workers=False) for _ in range(size)
        ]
        ranks = [SimulatedRank(rank, size, store_of(client, port)) for rank, client in enumerate(clients)]
        odd = ranks[size // 3]
        ticks = iter(range(64, 10**9, 64))

        def step(is_drifting: bool = False) -> None:
            tick = next(ticks)
            usual = checkpoint(tick, 2**30 + tick)
            for rank in ranks:
                rank.add(checkpoint(tick, 2**29 + tick) if is_drifting and rank is odd else usual)

        def train(seconds: float) -> None:
            for _ in range(round(seconds / SECONDS_PER_CHECKPOINT)):
                step()
                time.sleep(SECONDS_PER_CHECKPOINT)

        def load(during: Callable[[], object]) -> str:
            began, cpu = time.monotonic(), sum(server.cpu_times()[:2])
            before = [rank.store.requests for rank in ranks]
            during()
            seconds = time.monotonic() - began
            rates = [(rank.store.requests - earlier) / seconds for rank, earlier in zip(ranks, before, strict=True)]
            share = (sum(server.cpu_times()[:2]) - cpu) / seconds
            return f"{sum(rates):,.0f} requests a second, {max(rates):.2f} from the busiest rank; {share:.1%} of a core"

        for _ in range(64):
            step()
        for rank in ranks:
            rank.start(size)
        train(WARM_UP_SECONDS)
        print(f"{size} ranks, training: {load(lambda: train(32))}")
        keys = clients[0].num_keys()

        step(is_drifting=True)
        step(is_drifting=True)
        seconds = seconds_until(lambda: odd.comparison.drift)
        reporters = [rank.rank for rank in ranks if rank.comparison.drift]
        print(f"drift of rank {odd.rank}: named by {reporters}, {seconds:.1f} s after its second checksum")

        def names_odd_rank() -> bool:
            neighbour = ranks[odd.rank - 1]
            assert neighbour.sharing.exchange
            board = neighbour.sharing.exchange.board_for(WAITING)
            finding = diagnose_hang(Stall(WAITING, 20, 0.1, Wait(20, 600), neighbour.rank, size, board))
            return bool(finding and finding.subject == f"rank {odd.rank}" and finding.location == str(STUCK.site))

        for rank in ranks:
            rank.sharing.tell_place(STUCK if rank is odd else WAITING, ())
        noticing = max(monitor._IDLE_SECONDS, whereabouts._SECONDS_TO_BE_WAITING)
        seconds = seconds_until(names_odd_rank)
        print(f"hang of rank {odd.rank}: named {seconds:.1f} s after the ranks notice, which takes {noticing:.0f} s")
        print(f"{size} ranks, hung: {load(lambda: time.sleep(10))}")
        print(f"keys: {keys:,} while training, and {clients[0].num_keys():,} at the end")
        for rank in ranks:
            rank.sharing.stop(wait=False)
        for rank in ranks:
            rank.sharing.stop(wait=True)


def train_rank(width: int, steps: int) -> None:
    """Prints the times of a real rank's steps: unwatched, watched, and watched once the store has been killed."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    opt = torch.optim.AdamW(model.parameters())
    batch = torch.randn(64, width)

    def times() -> list[float]:
        clock = [time.perf_counter()]
        for _ in range(steps):
            opt.zero_grad()
            model(batch).square().mean().backward()
            opt.step()
            clock.append(time.perf_counter())
        return [later - earlier for earlier, later in itertools.pairwise(clock)]

    results: dict[str, list[float]] = {"unwatched": [], "watched": []}
    for _ in range(3):
        results["unwatched"] += times()
        with gradwatch.attach(model, opt, port=0):
            times()
            results["watched"] += times()
    with gradwatch.attach(model, opt, port=0) as watch:
        times()
        if dist.get_rank() == 0:
            psutil.Process(int(os.environ["STORE_PID"])).kill()
        results["store killed"] = times() + times() + times()
    print(json.dumps([results, watch.checks["replicas"].detail]))
    dist.destroy_process_group()


def train_job(width: int, steps: int) -> None:
    with served_store() as (server, port):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "STORE_PID": str(server.pid)}
        shared = {**os.environ, **shared, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        command = [sys.executable, "-m", __spec__.name, "--rank", str(width), str(steps)]
        jobs = [subprocess.Popen(command, env=shared | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
        (results, check), _ = (json.loads(job.communicate()[0]) for job in jobs)
    for name, times in results.items():
        mean, longest = 1000 * statistics.mean(times), 1000 * max(times)
        print(f"DDP of width {width}, {name}: mean {mean:.2f} ms, longest {longest:.0f} ms")
    print(f"  and then `replicas` says: {check}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="?", default=512)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve()
    elif options.rank:
        train_rank(*options.rank)
    else:
        simulate(options.ranks)
        train_job(width=64, steps=1000)
        train_job(width=1024, steps=100)


if __name__ == "__main__":
    main()
