"""`promtool test rules` on the shipped rules. Series have a sample each minute, in promtool's notation."""

import json
import re
import subprocess

import pytest
import yaml

from gradwatch.kinds import KINDS
from gradwatch.sinks.metrics import HELP
from tests.support import ROOT, program

FILE = ROOT / "deploy/prometheus/alerts.yml"
GROUPS = yaml.safe_load(FILE.read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}
GiB = 2**30
FIX = "add loss.item() instead"


def series(name, values, rank=3, **labels):
    labels = {"instance": f"node:{rank}", "run": "llama-ft", "rank": rank, "model": "Llama", **labels}
    matchers = ",".join(f"{label}={json.dumps(str(value))}" for label, value in labels.items())
    name = name if name == "push_time_seconds" else f"gradwatch_{name}"
    return [{"series": f"{name}{{{matchers}}}", "values": values}]


def running(rank=3, minutes=200, then="", **labels):
    return (
        series("state", f"1x{minutes} {then}", rank, state="running", **labels)
        + series("state", f"0x{minutes} {then}", rank, state="finished", **labels)
        + series("reports_end", f"1x{minutes} {then}", rank, **labels)
    )


def found(
    kind, severity="warning", info="_ _ 1x60", start="7x62", subject="epoch_total", location="train.py:41", fix=FIX
):
    """By default, a finding that opens in minute 2. `start` is the start time of the process that answers."""
    labels = {"kind": kind, "severity": severity, "subject": subject, "location": location, "fix": fix}
    return series("finding_info", info, **labels) + series("start_time_seconds", start)


def firing(name, summary, severity="warning", **labels):
    annotations = {**ALERTS[name]["annotations"], "summary": summary}
    annotations |= {"fix": FIX} if "fix" in annotations else {}
    annotations["description"] = annotations["description"].replace("{{ $labels.kind }}", labels.get("kind", ""))
    labels = {"run": "llama-ft", "severity": severity, **labels}
    return name, {"exp_labels": labels, "exp_annotations": annotations}


def about(name, kind, text, severity="warning", subject="epoch_total", location="train.py:41"):
    labels = {"rank": "3", "model": "Llama", "kind": kind, "subject": subject}
    labels |= {"location": location} if location else {}
    return firing(name, f"run llama-ft, rank 3: {text}", severity, **labels)


@pytest.fixture
def check(tmp_path):
    def run(inputs, expected):
        """`expected` maps minutes to the one alert that fires then, or None. Every other alert must be silent."""
        tests = [
            {
                "eval_time": f"{minute}m",
                "alertname": name,
                "exp_alerts": [alert[1]] if alert and alert[0] == name else [],
            }
            for minute, alert in expected.items()
            for name in ALERTS
        ]
        case = {"interval": "1m", "input_series": inputs, "alert_rule_test": tests}
        (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(FILE)], "tests": [case]}))
        done = subprocess.run([program("promtool"), "test", "rules", "case.yml"], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


LEAK = about("GradwatchLeak", "graph_leak", "`epoch_total` (train.py:41) retains graphs [graph_leak]")
VANISHED = firing(
    "GradwatchVanished", "run llama-ft: 1 of its ranks went away without finishing; rank 3 was killed or is unreachable"
)
LEAK_WORDS = {
    "graph_leak": "retains graphs",
    "graph_growth": "makes each backward longer",
    "tensor_leak": "piles up tensors",
    "host_leak": "piles up host memory",
    "hook_leak": "piles up hooks",
    "model_leak": "keeps finished models",
    "slowdown": "makes each step slower",
}
HEALTH_WORDS = {
    "hang": "holds up the whole job",
    "disconnected_parameter": "gets no gradient",
    "gradient_buildup": "has a gradient that is never cleared",
    "nonfinite_gradient": "has become NaN or infinite",
    "stalled_update": "is not being updated",
}


def kinds(*families):
    return [kind for kind, rule in KINDS.items() if rule.family in families]


@pytest.mark.parametrize("kind", kinds("leak"))
def test_leak(check, kind):
    alert = about("GradwatchLeak", kind, f"`epoch_total` (train.py:41) {LEAK_WORDS.get(kind, 'leaks')} [{kind}]")
    check(running() + found(kind), {1: None, 2: alert})


@pytest.mark.parametrize("kind", kinds("desync"))
def test_desync(check, kind):
    words = "differs between ranks" if kind == "replica_drift" else "is out of step with training"
    text = f"`conv1.weight` (train.py:41) {words} [{kind}]"
    alert = about("GradwatchDesync", kind, text, "critical", "conv1.weight")
    check(running() + found(kind, "critical", subject="conv1.weight"), {1: None, 2: alert})


@pytest.mark.parametrize("kind", kinds("health"))
def test_not_learning(check, kind):
    text = f"`conv1.weight` (train.py:41) {HEALTH_WORDS[kind]} [{kind}]"
    alert = about("GradwatchNotLearning", kind, text, "critical", "conv1.weight")
    check(running() + found(kind, "critical", subject="conv1.weight"), {1: None, 2: alert})


def test_a_finding_without_a_location(check):
    alert = about("GradwatchLeak", "graph_leak", "`epoch_total` retains graphs [graph_leak]", location="")
    check(running() + found("graph_leak", location=""), {2: alert})


def test_info_alerts_nobody(check):
    check(running() + found("tensor_leak", "info"), {2: None, 30: None})


def test_a_resolved_finding_clears_and_does_not_come_back_when_the_job_ends(check):
    check(found("graph_leak", info="1 1 stale", start="7 7 7 stale"), {1: LEAK, 2: None, 3: None, 4: None})


def test_a_finding_seen_in_one_scrape_alerts_for_five_minutes(check):
    check(found("graph_leak", info="_ 1 stale", start="_ 7 stale"), {0: None, 1: LEAK, 5: LEAK, 7: None})


@pytest.mark.parametrize("start", ["7 7 8x30", "7 7 stale 8x30", "7 7 8 9 stale"], ids=["at once", "soon", "twice"])
def test_a_restart_on_the_same_port_does_not_cut_a_crashs_alert_short(check, start):
    check(found("graph_leak", info="_ 1 stale", start=start), {1: LEAK, 2: LEAK, 3: LEAK, 5: LEAK, 7: None})


@pytest.mark.parametrize(
    ("info", "start"), [("1 1 stale", "7 7 7 8x9"), ("_ 1 stale", "7 8x9")], ids=["before a restart", "after one"]
)
def test_a_finding_that_its_process_resolved_stays_resolved(check, info, start):
    check(found("graph_leak", info=info, start=start), {1: LEAK, **dict.fromkeys(range(2, 8))})


def test_a_finding_that_opens_again_before_a_crash_is_held(check):
    check(found("graph_leak", info="1 stale 1 stale", start="7 7 7 8x9"), {1: None, 2: LEAK, 5: LEAK, 8: None})


def test_an_agent_that_exports_no_fix_still_alerts(check):
    alert = LEAK[0], {**LEAK[1], "exp_annotations": {**LEAK[1]["exp_annotations"], "fix": ""}}
    check(found("graph_leak", fix=""), {2: alert})


def test_a_fix_that_is_reworded_is_the_same_alert(check):
    earlier, _ = found("graph_leak", info="1 1 stale", fix="zero it")
    check([earlier, *found("graph_leak")], {2: LEAK, 9: LEAK})


def test_a_subject_is_text_in_the_query_for_its_fix(check):
    subject = 'losses["a\\b"]}'
    text = f"`{subject}` (train.py:41) retains graphs [graph_leak]"
    check(found("graph_leak", subject=subject), {2: about("GradwatchLeak", "graph_leak", text, subject=subject)})


def test_a_dead_jobs_pushed_finding_stops_alerting(check):
    check(found("graph_leak") + series("push_time_seconds", "0 60 120x60"), {2: LEAK, 6: LEAK, 8: None, 50: None})


def test_a_job_that_is_both_scraped_and_pushed_alerts_once(check):
    pushed = series(
        "finding_info",
        "1x9",
        instance="pid",
        fix=FIX,
        **{n: LEAK[1]["exp_labels"][n] for n in ("kind", "severity", "subject", "location")},
    )
    check(found("graph_leak") + pushed, {2: LEAK})


def test_memory_exhaustion_gives_the_time_left(check):
    def alert(text):
        return about("GradwatchMemoryExhaustion", "memory_exhaustion", f"{text}: `cuda:0`", "critical", "cuda:0", "")

    inputs = running(minutes=3, then="stale") + series("memory_time_left_seconds", "1500x3 stale", device="cuda:0")
    inputs += found("memory_exhaustion", "critical", "_ _ 1 1 stale", "7x3 stale", "cuda:0", "")
    check(inputs, {1: None, 2: alert("memory runs out in 25m 0s"), 4: alert("memory was running out")})


def test_out_of_memory(check):
    alert = about(
        "GradwatchOutOfMemory", "out_of_memory", "out of memory: `cuda:0` (train.py:41)", "critical", "cuda:0"
    )
    check(found("out_of_memory", "critical", subject="cuda:0"), {1: None, 2: alert})


def test_fragmentation(check):
    text = "the allocator retries on `cuda:0` with memory to spare"
    alert = about("GradwatchFragmentation", "fragmentation", text, subject="cuda:0")
    check(running() + found("fragmentation", subject="cuda:0"), {1: None, 2: alert})


def test_stalled(check):
    alert = firing(
        "GradwatchStalled",
        "run llama-ft: no forward, backward or step for 15 minutes on 1 of its ranks; rank 3 stopped first",
    )
    check(running() + series("idle_seconds", "1+60x20 0"), {14: None, 15: alert, 21: None})


def test_a_stall_is_told_with_its_line(check):
    summary = "run llama-ft: no forward, backward or step for 15 minutes on 1 of its ranks; rank 3 stopped first"
    inputs = running() + series("idle_seconds", "1+60x20") + found("hang", "info")
    check(inputs, {15: firing("GradwatchStalled", f"{summary}, at train.py:41")})


def test_the_rank_that_stopped_first_is_named_however_old_its_last_push(check):
    summary = "run llama-ft: no forward, backward or step for 15 minutes on 2 of its ranks; rank 5 stopped first"
    inputs = running(2) + series("idle_seconds", "0+60x20", 2) + series("push_time_seconds", "0+60x20", 2)
    inputs += running(5) + series("idle_seconds", "-8+60x20", 5) + series("push_time_seconds", "-9+60x20", 5)
    check(inputs, {16: firing("GradwatchStalled", summary)})


def test_a_resting_teacher_or_a_long_validation_is_no_stall(check):
    inputs = running() + series("idle_seconds", "1x60") + series("steps_total", "5x60")
    check(inputs + running(model="Teacher") + series("idle_seconds", "0+60x60", model="Teacher"), {40: None})


def test_vanished(check):
    check(running(minutes=9, then="stale"), {12: None, 13: VANISHED, 23: VANISHED, 25: None})


def test_a_killed_job_that_pushed_vanishes_and_does_not_stall(check):
    inputs = running() + series("push_time_seconds", "0+60x9 541x99") + series("idle_seconds", "1x99")
    check(inputs, {14: None, 15: VANISHED, 23: VANISHED, 25: None, 90: None})


@pytest.mark.parametrize("pushed", [False, True])
def test_a_run_that_finishes_alerts_nobody(check, pushed):
    end = "x60" if pushed else " stale"
    inputs = series("state", f"1x9 0{end}", state="running") + series("state", f"0x9 1{end}", state="finished")
    inputs += series("reports_end", f"1x9 1{end}") + series("probe_up", f"1x9 0{end}", probe="nvml")
    inputs += series("push_time_seconds", "0+60x10 600x60") if pushed else []
    check(inputs, dict.fromkeys(range(40)))


def test_a_job_scraped_too_seldom_to_report_its_end_has_not_vanished(check):
    check(series("state", "0x9 stale", state="finished") + series("reports_end", "0x9 stale"), {15: None})


def test_a_crash_that_was_seen_counts_even_if_the_job_could_not_promise_that(check):
    summary = "run llama-ft: 1 of its ranks went away without finishing; rank 3 ended with an error"
    inputs = series("state", "0 stale", state="finished") + series("state", "1 stale", state="failed")
    check(inputs + series("reports_end", "0 stale"), {2: None, 4: firing("GradwatchVanished", summary)})


@pytest.mark.parametrize("killed_last", [True, False])
def test_of_two_jobs_with_one_name_the_later_counts(check, killed_last):
    def job(instance, first_minute, finishes):
        def lasting(before, last):
            return f"{'_ ' * first_minute}{before} {last} stale"

        inputs = series("state", lasting(1, int(not finishes)), state="running", instance=instance)
        inputs += series("state", lasting(0, int(finishes)), state="finished", instance=instance)
        inputs += series("start_time_seconds", lasting(first_minute, first_minute), instance=instance)
        return inputs + series("reports_end", lasting(1, 1), instance=instance)

    check(job("a", 0, killed_last) + job("b", 2, not killed_last), {8: VANISHED if killed_last else None})


def test_a_namesake_in_another_namespace_neither_disagrees_nor_hides_a_death(check):
    def job(namespace, digest, minutes):
        where = {"namespace": namespace, "instance": f"{namespace}-pod"}
        shapes = series("parameter_shape_digest", f"{digest}x{minutes} stale", **where)
        return running(minutes=minutes, then="stale", **where) + shapes

    vanished = VANISHED[0], {**VANISHED[1], "exp_labels": {**VANISHED[1]["exp_labels"], "namespace": "speech"}}
    check(job("speech", 1, 9) + job("vision", 2, 30), {8: None, 13: vanished})


def test_no_rule_or_route_groups_by_run_without_the_namespace():
    groupings = [labels.split(", ") for labels in re.findall(r"\b(?:by|on) \((.*?)\)", FILE.read_text())]
    groupings.append(yaml.safe_load((ROOT / "deploy/alertmanager/alertmanager.yml").read_text())["route"]["group_by"])
    assert len(groupings) > 20
    assert [labels for labels in groupings if "run" in labels and "namespace" not in labels] == []


def test_a_crash_alerts_for_longer_than_alertmanager_takes_to_look_again(check):
    route = yaml.safe_load((ROOT / "deploy/alertmanager/alertmanager.yml").read_text())["route"]
    minutes = max(int(each.get("group_interval", "0m").removesuffix("m")) for each in (route, *route["routes"]))
    check(found("graph_leak", info="1 stale", start="7 stale"), {minutes + 1: LEAK})


def test_a_prompt_restart_has_not_vanished(check):
    restarted = series("state", "_x12 1x30", state="running", instance="other:3")
    check(running(minutes=9, then="stale") + restarted, dict.fromkeys(range(30)))


def digests(*by_rank):
    return [
        each
        for rank, values in enumerate(by_rank)
        for each in running(rank) + series("parameter_shape_digest", values, rank)
    ]


def test_ranks_disagree(check):
    summary = "run llama-ft: the DDP ranks of Llama hold 2 different sets of parameter shapes"
    alert = firing("GradwatchRanksDisagree", summary, "critical", model="Llama")
    check(digests("7x30", "7x30", "7x9 8x20"), {13: None, 15: alert})


def test_ranks_that_prune_alike_a_scrape_apart_agree(check):
    check(digests("7x9 8x20", "7x10 8x20"), dict.fromkeys(range(25)))
    check(digests("0+1x30", "1+1x30"), dict.fromkeys(range(25)))


def memories(*by_rank, metric="host_used_bytes"):
    return [each for rank, values in enumerate(by_rank) for each in running(rank) + series(metric, values, rank)]


@pytest.mark.parametrize(("metric", "memory"), [("host_used_bytes", "host"), ("cuda_allocated_bytes", "GPU")])
def test_a_rank_grows_while_its_peers_do_not(check, metric, memory):
    summary = f"run llama-ft, rank 1: {memory} memory grew 50% in an hour while its peers stayed flat"
    alert = firing("GradwatchRankGrowing", summary, rank="1", memory=memory)
    check(memories(f"{40 * GiB}x99", f"{4 * GiB}x69 {6 * GiB}x30", metric=metric), {83: None, 85: alert})


@pytest.mark.parametrize(
    "by_rank",
    [
        (f"{GiB}x120", f"{40 * GiB}x120"),
        (f"{4 * GiB}+{GiB // 10}x120",) * 2,
        (f"{4 * GiB}x120", f"{4 * GiB}x69 {9 * GiB}x5 {4 * GiB}x50"),
        (f"{GiB}x120", f"{GiB // 10}x69 {GiB // 5}x50"),
    ],
    ids=["pipeline stages", "all grow", "a checkpoint's spike", "a small rank doubles"],
)
def test_ranks_that_differ_for_good_reasons(check, by_rank):
    check(memories(*by_rank), dict.fromkeys(range(60, 120, 3)))


def test_blind(check):
    alert = firing("GradwatchBlind", "run llama-ft: the graph probe is off on 1 of its ranks", probe="graph")
    check(running() + series("probe_up", "1 1 0x30", probe="graph"), {11: None, 12: alert})


def test_an_older_torch_is_not_blind(check):
    check(running() + series("probe_up", "0x32", probe="saved_tensors"), {12: None, 30: None})


def test_the_rules_cover_each_kind_and_name_only_exported_metrics():
    rules = FILE.read_text()
    alerting = {kind for kinds in re.findall(r'kind=~?"(.*?)"', rules) for kind in kinds.split("|")}
    assert alerting == set(kinds("leak", "desync", "health", "memory"))
    assert set(re.findall(r"gradwatch_(\w+)", rules)) <= set(HELP)


def test_each_alert_has_its_runbook_entry():
    assert set(re.findall(r"^## (.*)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)) == set(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
