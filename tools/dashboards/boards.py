"""What the Fleet, Run and Pruning dashboards show."""

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.builders.table import Panel as Table

from gradwatch.records import CHECKS
from gradwatch.rules import RULES
from tools.dashboards.parts import Panel, board, figure, graph, linked_to_runs, listing, named, stacked, worded
from tools.dashboards.queries import ALL_RUNS, CHOSEN_RANKS, ONE_RUN, RUN, WATCH, Scope
from tools.dashboards.verdict import CULPRIT, VALUES, VERDICTS, down, running, verdict

SEVERITY_COLORS = {"critical": ("critical", "red"), "warning": ("warning", "orange"), "info": ("info", "blue")}
DESYNC_KINDS, HEALTH_KINDS = (
    "|".join(rule.kind.name for rule in RULES if rule.kind.family == family) for family in ("desync", "health")
)


def fleet() -> Dashboard:
    runs = ALL_RUNS
    critical, warning = (runs.now("finding_info", f'severity="{level}"') for level in ("critical", "warning"))
    counts = {
        "Down": ("Runs that failed, were killed or are stalled.", down(runs), {1: "red"}),
        "Critical": ("Runs whose training is wrong or will die.", critical, {1: "red"}),
        "Warning": ("Runs that waste memory or are likely wrong.", warning, {1: "orange"}),
        "Running": ("Runs with a rank that is running.", running(runs), {}),
    }
    by_run = {
        "Retained graphs": ("Healthy runs stay at 0 to 2.", "short", runs.now("retained_graphs")),
        "Device memory": ("Allocated on each run's fullest accelerator.", "bytes", runs.now("device_allocated_bytes")),
        "Host memory": ("The largest rank of each run, with its workers.", "bytes", runs.now("host_used_bytes")),
        "Waiting for data": (
            "Share of the time, on the rank that waits most. By the accelerator's clock, if there is one.",
            "percentunit",
            runs.share_of("data"),
        ),
        "Saved for backward": ("By the rank that saves most.", "bytes", runs.now("saved_tensor_bytes")),
    }
    alerting = runs.now("finding_info", 'severity!="info"')
    rows: dict[str, list[Panel]] = {
        "Now": [
            linked_to_runs(_verdicts("Runs", "Every run of the last hour, worst first. Click a name or a rank.", runs)),
            *(
                figure(title, description, "none", _count_runs(series), colors=colors).span(5)
                for title, (description, series, colors) in counts.items()
            ),
            _time_left(runs).span(4),
            linked_to_runs(_findings(runs, ["run", "namespace"], 'severity!="info"')),
        ],
        "Trends": [
            graph(
                "Runs by kind of finding",
                "Runs with a warning or worse. Many at once point to code that they share.",
                "none",
                {"{{kind}}": f"count by (kind) (group by ({RUN}, kind) ({alerting}))"},
            ),
            *(
                graph(title, description, unit, {"{{run}} {{namespace}}": f"max by ({RUN}) ({series})"})
                for title, (description, unit, series) in by_run.items()
            ),
        ],
    }
    return board("Fleet", "All training runs, worst first.", runs, rows)


def _verdicts(title: str, description: str, runs: Scope) -> Table:
    columns = {
        "Health": ("none", verdict(runs)),
        "Ranks running": ("none", f"count by ({RUN}) (group by ({RUN}, rank) ({running(runs)}))"),
        "Memory runs out in": ("s", f"min by ({RUN}) ({runs.now('memory_time_left_seconds')})"),
        "Retained graphs": ("short", f"max by ({RUN}) ({runs.now('retained_graphs')})"),
        "Step time": ("s", f"max by ({RUN}) ({runs.step_seconds()})"),
        "Idle for": ("s", f"max by ({RUN}) (min by ({RUN}, rank) ({runs.now('idle_seconds')}))"),
    }
    details = ["rank", *CULPRIT.split(", ")]
    table = listing(title, description, ["run", "namespace"], columns, details=details, height=10)
    return worded(table, "Health", {VALUES[name]: (name, color) for name, color in VERDICTS.items()})


def run() -> Dashboard:
    rows: dict[str, list[Panel]] = {
        "Findings": _summary(),
        "Learning": _learning(),
        "Memory": _memory(),
        "Device allocator": _allocator(),
        "Autograd graph": _graphs(),
        "Speed": _speed(),
        "Profile": _profile(),
        "NVIDIA GPU": _gpu(),
        "Ranks compared": _ranks(),
    }
    return board("Run", "One run: what is wrong, and the curves behind it.", CHOSEN_RANKS, rows)


def pruning() -> Dashboard:
    ranks = CHOSEN_RANKS
    changes = f"increase({ranks.raw('parameter_shape_changes_total')}[$__rate_interval])"
    digests = f'count_values by (model) ("digest", {ONE_RUN.now("parameter_shape_digest")})'
    rows: dict[str, list[Panel]] = {
        "Desyncs": [_findings(ranks, ["rank"], f'kind=~"{DESYNC_KINDS}"')],
        "Model": [
            graph(
                "Parameters",
                "Elements in the model. Structured pruning lowers it; masks do not.",
                "short",
                {"{{model}}": f"max by (model) ({ranks.now('parameters')})"},
                width=12,
            ),
            graph(
                "Shape changes",
                "Parameters whose shape changed around that time.",
                "short",
                {"{{model}}": f"max by (model) ({changes})"},
                width=12,
            ),
            graph(
                "Sparsity",
                "Share of weights that are zero. A fall means that pruned weights are coming back.",
                "percentunit",
                {"{{model}}": f"min by (model) ({ranks.now('sparsity_ratio')})"},
            ),
            _coverage(),
            graph(
                "Shapes across DDP ranks",
                "Different sets of parameter shapes. More than 1 for long means that the ranks pruned differently.",
                "none",
                {"{{model}}": f"count by (model) ({digests})"},
            ),
        ],
    }
    return board("Pruning", "Whether the optimizer and autograd keep up with a changing model.", ranks, rows)


def _count_runs(series: str) -> str:
    # None out of some runs is 0; with no run at all it is unknown.
    return f"count(group by ({RUN}) ({series})) or group({ALL_RUNS.now('world_size')}) * 0"


def _time_left(scope: Scope) -> Panel:
    return figure(
        "Memory runs out in",
        "The soonest that a device or host reaches its limit at the present rate.",
        "s",
        f"min({scope.now('memory_time_left_seconds')})",
        colors={0: "red", 3600: "orange", 86400: "green"},
        absent="no forecast",
    )


def _findings(scope: Scope, leading: list[str], *matchers: str) -> Table:
    # The fleet counts a finding's ranks, where a run lists them.
    labels = [*leading, "severity", "kind", "subject", "location", "model"]
    by = ", ".join(labels)
    seen = f"max_over_time({scope.raw('finding_info', *matchers)}[$__range])"
    state = f"group by ({by}) ({scope.now('finding_info', *matchers)}) or group by ({by}) ({seen}) * 0"
    # One of them, if its wording has changed.
    fix = f"topk by ({by}) (1, group by ({by}, fix) ({seen}))"
    columns = {"State": ("none", f"({state}) * on ({by}) group_left (fix) {fix}")}
    if "rank" not in labels:
        columns["Ranks"] = ("none", f"count by ({by}) (group by ({by}, rank) ({seen}))")
    description = "Findings in the time range, so that a crashed run keeps its own. The job's log has each in full."
    table = listing("Findings", description, labels, columns, details=["fix"])
    states = {1: ("open", "orange"), 0: ("resolved, or the run ended", "transparent")}
    table.no_value("none")
    return worded(worded(table, "severity", SEVERITY_COLORS), "State", states)


def _largest(title: str, description: str, unit: str, metrics: dict[str, str]) -> Panel:
    lines = {legend: f"max({CHOSEN_RANKS.now(metric)})" for legend, metric in metrics.items()}
    return graph(title, f"{description} The largest of the chosen ranks.", unit, lines)


def _summary() -> list[Panel]:
    ranks = CHOSEN_RANKS
    return [
        _verdicts("Verdict", "Over all ranks, if the run was seen in the last hour.", ONE_RUN).height(4),
        _findings(ranks, ["rank"]),
        *map(_check, CHECKS),
        _ranks_heard(),
        _time_left(ranks),
        figure(
            "Retained graphs",
            "Graphs of earlier steps that are still alive. Healthy runs stay at 0 to 2.",
            "short",
            f"max({ranks.now('retained_graphs')})",
            colors={3: "orange"},
            last_known=True,
        ),
        figure("Idle for", "Time since a forward, backward or step.", "s", f"min({ranks.now('idle_seconds')})"),
        figure(
            "Probes off",
            "Probes that cannot see. Their faults go unreported.",
            "none",
            f"sum(1 - min by (probe) ({ranks.now('probe_up')}))",
            colors={1: "orange"},
            last_known=True,
        ),
    ]


def _check(name: str) -> Panel:
    """A check is broken if it is so on any rank, and has held only if it has in each watch that steps."""
    held = CHOSEN_RANKS.now("check_held", f'check="{name}"')
    # A rank that has died keeps its last word, while the others go on.
    last = f"""last_over_time({CHOSEN_RANKS.raw("check_held", f'check="{name}"')}[$__range])"""
    unchecked = f"{CHOSEN_RANKS.now('nodes_built')} unless on ({WATCH}) {held}"
    state = f"(min({last}) == 0) or (group({unchecked}) * -1) or min({held})"
    description = "Over the chosen ranks. The job's page and its report say what was measured, or why it was not."
    panel = figure(f"Check: {name}", description, "none", state, absent="unchecked", last_known=True)
    return named(panel.span(3).height(3), {1: ("held", "green"), 0: ("broken", "red"), -1: ("unchecked", "text")})


def _ranks_heard() -> Panel:
    heard = f"count(group by (rank) ({ONE_RUN.now('world_size')}))"
    missing = f"clamp_min(max({ONE_RUN.now('world_size')}) - {heard}, 0)"
    description = "Ranks of the run that Prometheus does not hear: they have died, have ended, or are not watched."
    return figure("Ranks not heard", description, "none", missing, colors={1: "orange"}).span(3).height(3)


def _learning() -> list[Panel]:
    ranks = CHOSEN_RANKS
    health = ranks.now("findings_active", f'kind=~"{HEALTH_KINDS}"')
    return [
        graph(
            "Health findings",
            "Ranks that hang, or whose weights are NaN, are not moving, get no gradient or get old ones.",
            "none",
            {"{{kind}}": f"sum by (kind) (max by (kind, rank) ({health}) > bool 0)"},
            width=12,
        ),
        _coverage().span(12),
    ]


def _coverage() -> Panel:
    return graph(
        "Optimizer coverage",
        "Share of trainable elements that an optimizer updates. It should not fall after pruning.",
        "percentunit",
        {"{{model}}": f"min by (model) ({CHOSEN_RANKS.now('optimizer_coverage_ratio')})"},
    )


def _memory() -> list[Panel]:
    ranks = CHOSEN_RANKS
    own = f"max by (rank) ({ranks.now('host_used_bytes')})"
    # Older agents do not say what others take, but the run's other ranks on the same host are most of it.
    hosted = f"""label_replace({ONE_RUN.now("host_used_bytes")}, "host", "$1", "instance", "(.*):.*")"""
    by_host = f"max by (host, rank) ({hosted})"
    peers = f"max by (rank) (sum by (host) ({by_host}) - on (host) group_right () {by_host}) and on (rank) {own}"
    others = f"(max by (rank) ({ranks.now('host_others_bytes')}) or {peers})"
    allocated = f"max by (rank, device) ({ranks.now('device_allocated_bytes')})"
    return [
        _against_limit("Device memory", 'device!="cpu"', "rank, device", allocated, "device_limit_bytes", {}),
        _against_limit(
            "Host memory",
            'device="cpu"',
            "rank",
            f"({own} + {others})",
            "host_limit_bytes",
            {"other ranks and processes": f"max({others})"},
        ),
        graph(
            "The job's peak",
            "The last record that each stage has set: of the device's allocator, or else of the process on the host.",
            "bytes",
            {"{{stage}}": f"max by (stage) ({ranks.now('peak_bytes')})"},
            width=24,
        ),
    ]


def _against_limit(title: str, device: str, by: str, used: str, limit_metric: str, more: dict[str, str]) -> Panel:
    ranks = CHOSEN_RANKS
    limit = f"max by ({by}) ({ranks.now(limit_metric)})"
    time_left = f"min by ({by}) ({ranks.now('memory_time_left_seconds', device)})"
    lines = {
        "{{category}}": f"max by (category) ({ranks.now('memory_bytes', device)})",
        **more,
        "in use": f"max({used})",
        "forecast for an hour later": f"max({used} + ({limit} - {used}) * clamp_max(3600 / {time_left}, 1))",
        "limit": f"min({limit})",
    }
    description = "Memory by category, each the largest of the chosen ranks. A forecast shows while growth is steady."
    dashed = {"in use": "text", "forecast for an hour later": "orange", "limit": "red"}
    return stacked(graph(title, description, "bytes", lines, width=12), dashed=dashed)


def _allocator() -> list[Panel]:
    ranks = CHOSEN_RANKS
    cached = f"{ranks.now('device_reserved_bytes')} - {ranks.now('device_allocated_bytes')}"
    return [
        _largest(
            "Allocated and reserved",
            "What tensors occupy, and what the allocator holds.",
            "bytes",
            {"allocated": "device_allocated_bytes", "reserved": "device_reserved_bytes", "peak": "device_peak_bytes"},
        ),
        graph(
            "Reserved but free",
            "Cached memory. With retries, a lot of it means fragmentation.",
            "bytes",
            {"cached": f"max({cached})", "in split blocks": f"max({ranks.now('device_inactive_split_bytes')})"},
        ),
        graph(
            "Retries and failures",
            "Allocations a minute that flushed the cache, and that failed even then.",
            "short",
            {
                "retries": f"max({ranks.rate('device_allocation_retries_total')}) * 60",
                "out of memory": f"max({ranks.rate('device_ooms_total')}) * 60",
            },
        ),
    ]


def _graphs() -> list[Panel]:
    return [
        _largest(
            "Graph nodes",
            "If backward walks more and more nodes than a step builds, it runs through past steps.",
            "short",
            {"in the backward graph": "graph_nodes", "built in the step": "nodes_built"},
        ),
        _largest(
            "Retained graphs and tensors",
            "What earlier steps left alive.",
            "short",
            {"graphs": "retained_graphs", "tensors": "retained_tensors"},
        ),
        _largest(
            "Saved and retained bytes",
            "Saved tensors are freed by each backward; retained ones are not.",
            "bytes",
            {"saved for backward": "saved_tensor_bytes", "retained": "retained_tensor_bytes"},
        ),
    ]


def _speed() -> list[Panel]:
    ranks = CHOSEN_RANKS
    return [
        graph(
            "Step time",
            "Mean time of a step.",
            "s",
            {"slowest rank": f"max({ranks.step_seconds()})", "fastest rank": f"min({ranks.step_seconds()})"},
        ),
        graph(
            "Steps a second",
            "Optimizer steps of the slowest rank. It drops to 0 during validation.",
            "short",
            {"{{model}}": f"min by (model) ({ranks.rate('steps_total')})"},
        ),
        graph(
            "Cost of gradwatch",
            "Share of the time that the agent spends on its own work.",
            "percentunit",
            {"{{model}}": f"max by (model) ({ranks.rate('overhead_seconds_total')})"},
        ),
    ]


def _profile() -> list[Panel]:
    ranks = CHOSEN_RANKS
    steps = f"({ranks.rate('steps_total')} > 0)"
    per_step = f"{ranks.rate('phase_seconds_total')} / ignoring (phase) group_left () {steps}"
    by_host = graph(
        "Time by phase, on the host",
        "Of a step, averaged over the chosen ranks. An accelerator's work shows in whichever phase waits for it.",
        "s",
        {"{{phase}}": f"avg by (phase) ({per_step})"},
    )
    by_device = graph(
        "Time by phase, on the device",
        "Of the last sampled step, by the accelerator's own clock. Time under data is time that it stood idle.",
        "s",
        {"{{phase}}": f"avg by (phase) ({ranks.now('phase_device_seconds')})"},
    )
    modules = graph(
        "Modules that save most",
        "What each keeps for the backward, without its children. A `*` stands for repeated blocks, which are summed.",
        "bytes",
        {"{{module}}": f"max by (module) ({ranks.now('module_saved_bytes')})"},
    )
    return [stacked(by_host, dashed={}), stacked(by_device, dashed={}), modules]


def _gpu() -> list[Panel]:
    readings = {
        "Utilisation": ("Share of time in which a kernel ran.", "percentunit", "gpu_utilization_ratio"),
        "Memory in use": ("By all processes on the GPU.", "bytes", "gpu_memory_used_bytes"),
        "Temperature": ("A hot GPU slows itself down.", "celsius", "gpu_temperature_celsius"),
        "Power": ("Low power at high utilisation suggests waiting on other ranks.", "watt", "gpu_power_watts"),
    }
    return [
        graph(title, description, unit, _spread(CHOSEN_RANKS.now(metric)), width=6)
        for title, (description, unit, metric) in readings.items()
    ]


def _spread(series: str) -> dict[str, str]:
    return {"highest": f"max({series})", "mean": f"avg({series})", "lowest": f"min({series})"}


def _ranks() -> list[Panel]:
    ranks = CHOSEN_RANKS
    compared = {
        "Device memory by rank": ("bytes", ranks.now("device_allocated_bytes")),
        "Host memory by rank": ("bytes", ranks.now("host_used_bytes")),
        "Retained graphs by rank": ("short", ranks.now("retained_graphs")),
        "Step time by rank": ("s", ranks.step_seconds()),
        "Waiting for data by rank": ("percentunit", ranks.share_of("data")),
        "Time in backward by rank": ("percentunit", ranks.share_of("backward")),
        "Idle time by rank": ("s", ranks.now("idle_seconds")),
        "Parameters by rank": ("short", ranks.now("parameters")),
    }
    description = "The eight highest and the eight lowest of the chosen ranks. Look for one that leaves the others."
    return [
        graph(title, description, unit, {"rank {{rank}}": _extremes(f"max by (rank) ({series})")})
        for title, (unit, series) in compared.items()
    ]


def _extremes(series: str) -> str:
    return f"topk(8, {series}) or bottomk(8, {series})"
