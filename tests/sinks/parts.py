"""A watch whose status a test sets by hand, and a client for what it serves."""

import http.client
import socket
import time
from dataclasses import replace
from typing import get_args
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from gradwatch.module_tree import ModuleProfile
from gradwatch.profiles import PHASES, Peak, Phase, Profile, Stage
from gradwatch.records import (
    DeviceMemory,
    Finding,
    Forecast,
    GpuReading,
    HostMemory,
    MemoryCategory,
    MemoryUse,
    StepRecord,
)
from gradwatch.status import Identity, Status

AWKWARD = 'a "b"\\\nç/模型'
AWKWARD_LABEL = AWKWARD.replace("\n", "\\n")
AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "5"}


class Watched:
    """A records.Source."""

    def __init__(self, run="job", rank=0, model="Net", **fields):
        self._status = Status(Identity(run, rank, rank + 1, model, time.time()), **fields)

    def set(self, **fields):
        self._status = replace(self._status, **fields)

    def status(self):
        return self._status

    def recent(self):
        return ()

    timeline = changes = recent


def finding(kind="graph_leak", severity="warning", subject="total", location="train.py:41", **fields):
    return Finding(kind, severity, subject, "a message", "a fix", location, **fields)


def everything_known(gpus=1):
    """The fields of a status in which nothing is unknown. No two figures are alike."""
    devices = [f"cuda:{index}" for index in range(gpus)]
    places = ["cpu", *devices]
    record = StepRecord(
        step=7,
        time=time.time(),
        seconds=0.5,
        nodes_built=11,
        retained_graphs=2,
        devices=tuple(DeviceMemory(name, *range(101, 112)) for name in devices),
        pinned_bytes=12,
        graph_nodes=13,
        saved_tensors=14,
        saved_bytes=15,
        retained_tensors=16,
        retained_bytes=17,
        parameters=18,
        optimizer_coverage=0.75,
        sparsity=0.25,
        host=HostMemory(201, 202, 203, 204, 205, "machine", 206),
        memory=tuple(MemoryUse(place, category, 19) for place in places for category in get_args(MemoryCategory)),
    )
    return {
        "steps": 7,
        "step_seconds_total": 3.5,
        "current": record,
        "retained_graphs": 2,
        "parameters": 18,
        "shape_changes_total": 4,
        "shape_digest": 21,
        "findings": (finding(),),
        "probes": (("graph", True), ("nvml", False)),
        "overhead_seconds": 0.125,
        "errors": 3,
        "phase_seconds": (0.5, 1.0, 1.25, 0.75),
        "profile": Profile(
            7,
            tuple(ModuleProfile(f"layer_{index}", 3, 501 + index) for index in range(40)),
            tuple(Phase(name, 0.1, device_seconds=0.2) for name in PHASES),
        ),
        "peaks": tuple(Peak(601 + index, places[-1], stage, 5) for index, stage in enumerate(get_args(Stage))),
        "last_activity": time.time(),
        "gpus": tuple(GpuReading(name, time.time(), 301, 302, 303, 0.9, 61.0, 305.5) for name in devices),
        "forecasts": tuple(Forecast(place, 401.0, 402.0, 403.0, 404) for place in places),
    }


def samples(text):
    return [sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples]


def values(text, name, **labels):
    return [each.value for each in samples(text) if each.name == name and labels.items() <= each.labels.items()]


def get(url, headers=None, method="GET", body=None):
    """The status and the body, past any proxy that the environment names."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    try:
        connection.request(method, parts._replace(scheme="", netloc="").geturl() or "/", body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()


def scrape(url, headers=None):
    status, body = get(f"{url}/metrics", headers)
    assert status == 200, body
    return body


def connect(url):
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port), timeout=30)


def exchange(url, request):
    """Sends raw bytes, and returns all that comes back."""
    with connect(url) as connection, connection.makefile("rb") as answer:
        connection.sendall(request)
        return answer.read()


def reserve(port=0):
    """A socket that keeps a port from others. It refuses connections, and a server with SO_REUSEADDR can bind too."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", port))
    return holder


def address(holder):
    return "{}:{}".format(*holder.getsockname())
