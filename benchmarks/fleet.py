"""`python -m benchmarks.fleet`: the shipped Prometheus, rules and gateway under a large job that keeps crashing.

Each simulated rank is both scraped and pushed, has a GPU and an open finding, and gets a new address at each restart.
"""

from __future__ import annotations

import argparse
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import get_args

from gradwatch.commands import assets
from gradwatch.commands.drill.config import read_config
from gradwatch.commands.drill.stack import Stack
from gradwatch.module_tree import ModuleProfile
from gradwatch.profiles import PHASES, Phase, Profile
from gradwatch.records import DeviceMemory, Finding, GpuReading, HostMemory, MemoryCategory, MemoryUse, StepRecord
from gradwatch.sinks import pushgateway
from gradwatch.sinks.gateway_client import GatewayClient
from gradwatch.sinks.metrics import CONTENT_TYPE, render
from gradwatch.status import Identity, RunState, Status

RESTARTS = 8


def exposition(started: float, state: RunState) -> bytes:
    """Of rank 0, with every series that a job on one GPU has."""
    now = time.time()
    steps = int(now - started)
    record = StepRecord(
        *(steps, now, 1.0, 900, 1, (), (DeviceMemory("cuda:0", 1, 2, 3, 4, 5, 6, 7, 0, 0, 9),)),
        pinned_bytes=1,
        graph_nodes=900,
        saved_tensors=300,
        saved_bytes=1,
        retained_tensors=1,
        retained_bytes=1,
        parameters=1000,
        optimizer_coverage=1.0,
        sparsity=0.0,
        host=HostMemory(5, 4, 1, 8, 100, "cgroup", 35),
        memory=tuple(MemoryUse(place, use, 1) for place in ("cpu", "cuda:0") for use in get_args(MemoryCategory)),
    )
    modules = tuple(ModuleProfile(f"part_{index}", 3, 500 + index) for index in range(10))
    status = Status(
        *(Identity("large", 0, 1, "Net", started), state, steps, now - started, record, 1, 1000, 0, 7),
        findings=(Finding("graph_leak", "warning", "total", "it leaks", "add loss.item() instead", "train.py:41"),),
        probes=tuple((probe, True) for probe in ("graph", "saved_tensors", "host", "cuda", "nvml")),
        last_activity=now,
        gpus=(GpuReading("cuda:0", now, 9, 5, 4, 0.9, 60.0, 300.0),),
        phase_seconds=(steps / 4,) * 4,
        profile=Profile(steps, modules, tuple(Phase(name, 0.25, device_seconds=0.25) for name in PHASES)),
    )
    return render([status], reports_end=True)


class Job:
    """Renders once for all ranks, so that the simulation leaves the cores to what is measured."""

    def __init__(self, ranks: int, gateway: str, targets: Path) -> None:
        self._ranks, self._gateway, self._targets = ranks, GatewayClient(gateway), targets
        self._text = b""
        job = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self) -> None:
                body = job.metrics(int(self.path.strip("/")))
                self.send_response(200)
                self.send_header("Content-Type", CONTENT_TYPE)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = ranks

            def handle_error(self, request: object, client_address: object) -> None:
                """Prometheus hangs up on the targets that it drops."""

        self._server = Server(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def metrics(self, rank: int) -> bytes:
        return self._text.replace(b'rank="0"', b'rank="%d"' % rank)

    def live(self, attempt: int, seconds: float) -> None:
        started = time.time()
        self._text = exposition(started, "running")
        labels = ({"__metrics_path__": f"/{rank}", "instance": f"pod{attempt}:{rank}"} for rank in range(self._ranks))
        entries = [{"targets": [f"127.0.0.1:{self._server.server_port}"], "labels": each} for each in labels]
        self._targets.with_suffix(".tmp").write_text(json.dumps(entries))
        self._targets.with_suffix(".tmp").replace(self._targets)
        while (left := started + seconds - time.time()) > 0:
            due = time.time() + min(left, pushgateway.PUSH_SECONDS)
            self._push(attempt, exposition(started, "running"))
            time.sleep(max(0, due - time.time()))
        self._push(attempt, exposition(started, "failed"))

    def _push(self, attempt: int, text: bytes) -> None:
        self._text = text
        for rank in range(self._ranks):
            group = {"instance": f"node{attempt}:{rank}", "run": "large", "rank": str(rank), "model": "Net"}
            self._gateway.put(group, self.metrics(rank))


def measure(ranks: int, restarts: int) -> bool:
    """Prints the figures, and returns whether no scrape failed and the rules kept their interval."""
    config = read_config()
    with Stack() as stack:
        targets, gateway = stack.folder / "targets.json", f"http://{stack.addresses['pushgateway']}"
        config.scraping["gradwatch"]["file_sd_configs"] = [{"files": [str(targets)], "refresh_interval": "5s"}]
        config.scraping["prometheus"] = {}
        stack.start(config, [])
        print(f"{ranks} ranks and {restarts} restarts; Prometheus is at {stack.addresses['prometheus']}", flush=True)

        def keep_sweeping() -> None:
            while True:
                ages = pushgateway.ABANDONED_SECONDS, pushgateway.REPLACED_SECONDS
                pushgateway.sweep(GatewayClient(gateway, 60), *ages)
                time.sleep(pushgateway.SWEEP_SECONDS)

        threading.Thread(target=keep_sweeping, daemon=True).start()
        job = Job(ranks, gateway, targets)
        for attempt in range(restarts + 1):
            job.live(attempt, 3600 / (RESTARTS + 1))
        return report(stack)


def report(stack: Stack) -> bool:
    def figure(expression: str) -> float:
        return max(value for _, value in stack.query(expression))

    def spread(series: str) -> str:
        median, worst = (figure(f"quantile({share}, quantile_over_time({share}, {series}[1d]))") for share in (0.5, 1))
        return f"median {median:.3f} s, worst {worst:.3f} s"

    failed = int(figure("sum(count_over_time(up[1d]) - sum_over_time(up[1d]))"))
    lapses = {
        "rule evaluations missed": int(figure("prometheus_rule_group_iterations_missed_total")),
        "rules that failed": int(figure("prometheus_rule_evaluation_failures_total")),
    }
    rules, ranks, gateway = "prometheus_rule_group_last_duration_seconds", '{job="gradwatch"}', '{job="pushgateway"}'
    for name, value in {
        "series of a rank": int(figure(f"max_over_time(scrape_samples_scraped{ranks}[1d])")),
        "most series in the gateway": int(figure(f"max_over_time(scrape_samples_scraped{gateway}[1d])")),
        "most series in Prometheus": int(figure("max_over_time(prometheus_tsdb_head_series[1d])")),
        "Prometheus's memory, MiB": int(figure("max_over_time(process_resident_memory_bytes[1d])") / 2**20),
        "scrape of a rank": spread(f"scrape_duration_seconds{ranks}"),
        "scrape of the gateway": spread(f"scrape_duration_seconds{gateway}"),
        "scrapes that failed": f"{failed} of {figure('sum(count_over_time(up[1d]))'):.0f}",
        **{
            f"rules of {name}": spread(f'{rules}{{rule_group=~".*;{name}"}}')
            for name in ("gradwatch", "gradwatch-runs")
        },
        **lapses,
        "alerts firing at the end": int(figure('count(ALERTS{alertstate="firing"})')),
        "the Fleet dashboard's first row": f"{first_row_seconds(stack):.2f} s",
    }.items():
        print(f"  {name}: {value}", flush=True)
    in_time = figure(f"max_over_time({rules}[1d]) / prometheus_rule_group_interval_seconds") < 1
    return in_time and not failed and not any(lapses.values())


def first_row_seconds(stack: Stack) -> float:
    """Its queries one after another, where Grafana would send them together."""
    board = json.loads((assets.folder("dashboards") / "fleet.json").read_text())
    chosen = {"__range": "3h", "__rate_interval": "2m"}
    started = time.monotonic()
    for target in (each for panel in board["panels"] for each in panel.get("targets", ()) if each["instant"]):
        stack.query(re.sub(r"\$([a-z_]+)", lambda match: chosen.get(match[1], ".*"), target["expr"]))
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--restarts", type=int, default=RESTARTS, help="end after so many, at eight an hour")
    options = parser.parse_args()
    if options.ranks < 1 or not 0 <= options.restarts <= 100:
        parser.error("expected at least 1 rank, and from 0 to 100 restarts")
    raise SystemExit(not measure(options.ranks, options.restarts))


if __name__ == "__main__":
    main()
