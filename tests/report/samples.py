"""Hand-built runs, shared by the tests of the log, the report and the page."""

import dataclasses
from pathlib import Path

from gradwatch.config import Settings
from gradwatch.records import DeviceMemory, Finding, HostMemory, MemoryUse, ShapeChange, StepRecord
from gradwatch.sinks.runlog import RunLog
from gradwatch.status import Identity, Status
from gradwatch.support.guard import Guard

VERSION_1 = Path(__file__).with_name("version1.jsonl")
STARTED = 1_760_000_000.0
MIB = 2**20

LEAK = Finding(
    "graph_leak",
    "critical",
    "total",
    "`total` keeps 12 graphs alive",
    "add `loss.item()` instead",
    location="train.py:31",
    step=12,
    notes=("it grows by 1.0 MiB a step",),
    function="train",
    source="total += loss  # größe",
    number=1,
)
NOTICE = Finding("tensor_leak", "info", "replay", "`replay` grows", "cap it", step=3, number=2)
PRUNED = ShapeChange("conv.weight", "resized", (8, 3), (6, 3))


def step(number, started=STARTED):
    record = StepRecord(
        number,
        started + number,
        0.25,
        nodes_built=9,
        retained_graphs=number,
        devices=(DeviceMemory("cuda:0", (100 + number) * MIB, 512 * MIB),),
    )
    if number % 4:
        return record
    memory = (MemoryUse("cuda:0", "parameters", 40 * MIB), MemoryUse("cuda:0", "retained", number * MIB))
    host = HostMemory(900 * MIB, 700 * MIB, 200 * MIB, 2)
    return dataclasses.replace(record, graph_nodes=11, parameters=1000, host=host, memory=memory)


class Run:
    """A records.Source that a test advances by hand."""

    def __init__(self, steps=0, findings=(), changes=(), run="job", rank=0, world_size=1, model="Net", started=STARTED):
        self.identity = Identity(run, rank, world_size, model, started)
        self.steps = steps
        self.findings = list(findings)
        self.shape_changes = list(changes)
        self.state = "running"
        self.probes = (("graph", True),)
        self.checks = ()

    def status(self):
        return Status(
            self.identity,
            self.state,
            self.steps,
            0.25 * self.steps,
            current=self._step(self.steps) if self.steps else None,
            retained_graphs=self.steps,
            parameters=1000,
            shape_changes_total=len(self.shape_changes),
            findings=tuple(self.findings),
            probes=self.probes,
            checks=self.checks,
        )

    def recent(self):
        return tuple(map(self._step, range(max(1, self.steps - 1023), self.steps + 1)))

    def timeline(self, known=()):
        stride = 1
        while self.steps // stride > 1024:
            stride *= 2
        return tuple(self._step(each) for each in range(stride, self.steps + 1, stride) if each not in known)

    def changes(self):
        return tuple(self.shape_changes)

    def _step(self, number):
        return step(number, self.identity.started)


def save(run, folder, state="finished"):
    """Writes the run's log as a watch would, and returns the file."""
    before = set(folder.glob("*.jsonl"))
    log = RunLog(run, Settings(log_dir=folder), Guard())
    run.state = state
    log.close()
    (path,) = set(folder.glob("*.jsonl")) - before
    return path
