"""Real jobs, through the shipped configuration, to a webhook and to the dashboards' queries.

The jobs run side by side, because the shipped intervals put half a minute between a fault and its notification.
"""

import json
import math
import re
import time
from contextlib import ExitStack

import pytest

from gradwatch.sinks.gateway_client import GatewayClient
from gradwatch.sinks.metrics import render
from tests.sinks.parts import Watched, everything_known, finding
from tests.sinks.servers import Stack
from tests.standins import fake_nvml
from tests.support import ROOT, needs_saved_tensors, program, wait_for
from tests.system.deploy.boards import BOARDS, panels, queries, variables
from tests.system.sinks.jobs import job

PATIENCE = 180


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.start("alertmanager", "pushgateway")
        # Real ranks push side by side. One client takes so long over them all that a scrape could come in between.
        push_a_leak_from_512_ranks(stack)
        yield stack.start("prometheus")


def push_a_leak_from_512_ranks(stack):
    gateway = GatewayClient(stack.url("pushgateway"))
    for rank in range(512):
        group = {"instance": f"node:{rank}", "run": "large", "rank": str(rank), "model": "Net"}
        gateway.put(group, render([Watched("large", rank, findings=(finding(),)).status()], reports_end=True))


@pytest.fixture(scope="module")
def jobs(stack):
    gateway, stop = stack.addresses["pushgateway"], stack.folder / "stop"
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-id=llama-ft")
    torchrun += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    with ExitStack() as running:

        def start(script, *arguments, **settings):
            return running.enter_context(job(script, *arguments, log_dir=stack.folder / "logs", **settings))

        nvml = fake_nvml.build(stack.folder, compiler=program("gcc"))
        yield {
            "llama-ft": start("leak_on_one_rank.py", stop, launcher=torchrun, discovery_dir=stack.targets),
            "healthy": start("healthy.py", run="healthy", metrics_port=stack.ports[0], sample_every=1),
            "healthy-pushed": start("healthy.py", run="healthy-pushed", pushgateway=gateway),
            "crash-pushed": start("pruning_crash.py", run="crash-pushed", pushgateway=gateway),
            "crash-found": start("pruning_crash.py", run="crash-found", discovery_dir=stack.targets),
            "gpu": start("on_a_gpu.py", nvml, run="gpu", discovery_dir=stack.targets, host_memory_limit="8GiB"),
        }


def value(stack, name, run, matchers=""):
    return [amount for _, amount in stack.query(f'last_over_time(gradwatch_{name}{{run="{run}"{matchers}}}[1h])')]


def notified(stack, run, alertname):
    """The receiver and the alerts of the one notification."""

    def matching():
        return [
            (to, body["alerts"]) for to, body in stack.told_about(run) if body["groupLabels"]["alertname"] == alertname
        ]

    (notification,) = wait_for(matching, PATIENCE)
    return notification


def line_of(script, text):
    lines = (ROOT / "tests/system/sinks/jobs" / script).read_text().splitlines()
    return next(f"{script}:{number}" for number, line in enumerate(lines, 1) if text in line)


def test_prometheus_returns_the_right_values_of_a_running_job(stack, jobs):
    facts = json.loads(jobs["healthy"].stdout.readline())
    wait_for(lambda: value(stack, "steps_total", "healthy") == [50], PATIENCE)
    expected = {**facts, "parameter_shape_changes_total": 0, "errors_total": 0, "world_size": 1}
    assert {name: value(stack, name, "healthy") for name in expected} == {n: [v] for n, v in expected.items()}
    assert value(stack, "retained_graphs", "healthy")[0] <= 2
    assert set(value(stack, "findings_active", "healthy")) == {0}
    assert set(value(stack, "probe_up", "healthy", ', probe!="saved_tensors"')) == {1}
    assert value(stack, "cuda_allocated_bytes", "healthy") == []


def test_a_fault_on_512_ranks_is_one_notification(stack, jobs):
    assert len(notified(stack, "large", "GradwatchLeak")[1]) == 512


def test_a_leak_on_one_rank_reaches_the_webhook_with_the_rank_and_the_holder(stack, jobs):
    receiver, (alert,) = notified(stack, "llama-ft", "GradwatchLeak")
    place = re.escape(line_of("leak_on_one_rank.py", "epoch_total += loss"))
    summary = rf"run llama-ft, rank 1: `epoch_total` \(.*{place}\) retains graphs \[graph_leak\]"
    assert re.fullmatch(summary, alert["annotations"]["summary"])
    assert receiver == "quiet"
    assert len({labels["instance"] for labels, _ in stack.query('gradwatch_steps_total{run="llama-ft"}')}) == 2


@pytest.mark.parametrize("run", ["crash-pushed", "crash-found"])
def test_a_pruning_crash_in_the_first_second_pages(stack, jobs, run):
    assert jobs[run].wait(PATIENCE) == 1
    receiver, (alert,) = notified(stack, run, "GradwatchDesync")
    assert (receiver, alert["labels"]["kind"], alert["labels"]["rank"]) == ("page", "stale_graph", "0")
    assert "0.weight" in alert["labels"]["subject"]
    assert "pruning_crash.py:" in alert["annotations"]["summary"]
    assert value(stack, "state", run, ', state="failed"') == [1]


@pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)
def test_every_dashboard_query_returns_data(stack, jobs, board):
    needs_saved_tensors()

    def filled(expression, run):
        chosen = {"job": ".+", "instance": ".+", "rank": ".+", "namespace": ".*", "run": run}
        chosen |= {"__rate_interval": "2m", "__range": "1h"}
        return re.sub(r"\$([a-z_]+)", lambda match: chosen[match[1]], expression)

    def has_data(expression, instant):
        if instant:
            return any(math.isfinite(amount) for _, amount in stack.query(expression))
        result = stack.api("query_range", query=expression, start=time.time() - 60, end=time.time(), step=5)["result"]
        return any(math.isfinite(float(amount)) for series in result for _, amount in series["values"])

    # Only DDP ranks have shapes to compare, and a faked GPU has no clock. Its job must fill everything else.
    group = {"instance": "node:0", "run": "timed", "rank": "0", "model": "Net"}
    timed = Watched("timed", 0, **{**everything_known(), "findings": ()}).status()
    GatewayClient(stack.url("pushgateway")).put(group, render([timed], reports_end=True))
    empty = {
        where: (
            filled(expression, "llama-ft" if "DDP" in where else "timed" if "on the device" in where else "gpu"),
            instant,
        )
        for where, expression, instant in queries(board)
    }
    deadline = time.monotonic() + PATIENCE
    while empty := {where: query for where, query in empty.items() if not has_data(*query)}:
        assert jobs["gpu"].poll() is None
        assert time.monotonic() < deadline, f"no data for {list(empty)}"
        time.sleep(1)
    for name, variable in variables(board).items():
        # Only Kubernetes has namespaces.
        if variable["type"] == "query" and name != "namespace":
            series = re.fullmatch(rf"label_values\((.*), {name}\)", variable["query"])[1]
            assert stack.api(f"label/{name}/values", **{"match[]": filled(series, "gpu")})


def test_the_fleet_gives_real_jobs_their_verdicts(stack, jobs):
    health = next(query for where, query, _ in queries(BOARDS["fleet"]) if where == "Runs A")
    health = re.sub(r"\$(job|instance|namespace)", ".*", health)
    overrides = panels(BOARDS["fleet"])[0]["fieldConfig"]["overrides"]
    (words,) = (each["value"][0]["options"] for o in overrides for each in o["properties"] if each["id"] == "mappings")
    expected = {"crash-found": "failed", "gpu": "findings: critical", "llama-ft": "findings: warning"}
    expected |= dict.fromkeys(("healthy", "healthy-pushed"), "running")

    def verdicts():
        return {labels["run"]: words[f"{level:.0f}"]["text"] for labels, level in stack.query(health)}

    wait_for(lambda: expected.items() <= verdicts().items(), PATIENCE)


def test_healthy_jobs_send_nothing_during_or_after(stack, jobs):
    runs = ("healthy", "healthy-pushed")
    for run in runs:
        # From here on, an end that went unreported would count as vanishing.
        wait_for(lambda run=run: value(stack, "reports_end", run) == [1], PATIENCE)
    (stack.folder / "stop").touch()
    for run in runs:
        jobs[run].stdin.close()
    for run in (*runs, "llama-ft"):
        assert jobs[run].wait(PATIENCE) == 0
        wait_for(lambda run=run: set(value(stack, "state", run, ', state="finished"')) == {1}, PATIENCE)
    wait_for(lambda: not stack.query('gradwatch_state{run="healthy"}'), PATIENCE)

    # An alert that waits before firing is pending meanwhile. The crashed job's is the proof that it would show.
    ended = time.time()
    wait_for(lambda: stack.query(f'timestamp(ALERTS{{alertname="GradwatchVanished", run="crash-pushed"}}) > {ended}'))
    ever = {(labels["run"], labels["alertname"]) for labels, _ in stack.query("last_over_time(ALERTS[1h])")}
    assert [(run, name) for run, name in ever if run in runs and name != "GradwatchVanished"] == []
    # A late or failed scrape makes that one pending for a moment, which its wait is for. An unreported end would last.
    vanished = 'ALERTS{alertname="GradwatchVanished", run=~"healthy|healthy-pushed|llama-ft"'
    assert not stack.query(vanished + "}")
    assert not stack.query(f'last_over_time({vanished}, alertstate="firing"}}[1h])')
    assert [stack.told_about(run) for run in runs] == [[], []]
