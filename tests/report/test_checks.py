"""The checks of a job, from the logs of its watches."""

import dataclasses
import json

import pytest

from gradwatch.cli import main
from gradwatch.records import CHECKS, Check
from gradwatch.report import notebook
from gradwatch.report.summary import in_brief
from tests.report.samples import LEAK, VERSION_1, Run, save
from tests.sinks.parts import Watched, finding

TOO_FEW = Check("unchecked", "too few steps: it takes 40")
ALONE = Check("unchecked", "one rank")


def measured(steps=50, checks=None, **options):
    run = Run(steps, **options)
    held = {name: Check("held", f"{name} was measured") for name in CHECKS if name != "exit"}
    if options.get("world_size", 1) == 1:
        held["replicas"] = ALONE
    run.checks = tuple((held | (checks or {})).items())
    return run


@pytest.fixture
def checks_in(capsys):
    def read(path):
        assert main(["report", str(path), "--json"]) == 0
        return {name: Check(**check) for name, check in json.loads(capsys.readouterr().out)["checks"].items()}

    return read


def test_a_check_holds_only_if_it_does_on_every_rank(tmp_path, checks_in):
    save(measured(rank=0, world_size=2, checks={"graphs": TOO_FEW}), tmp_path)
    save(measured(rank=1, world_size=2, checks={"memory": TOO_FEW}, findings=[LEAK]), tmp_path)
    checks = checks_in(tmp_path)
    assert checks["graphs"] == Check("broken", "graph_leak (total) since step 12")
    assert checks["memory"] == Check("unchecked", "too few steps: it takes 40, on rank 1")
    assert {checks[name].state for name in ("updates", "gradients", "speed", "replicas", "exit")} == {"held"}


def test_a_missing_rank_leaves_all_unchecked(tmp_path, checks_in):
    save(measured(world_size=2), tmp_path)
    for check in checks_in(tmp_path).values():
        assert check.state == "unchecked" and "no log from rank 1" in check.detail


def test_a_watch_that_never_stepped_has_no_say(tmp_path, checks_in):
    save(measured(), tmp_path)
    save(measured(0, dict.fromkeys(CHECKS, TOO_FEW), model="Teacher"), tmp_path)
    assert {check.state for check in checks_in(tmp_path).values() if check != ALONE} == {"held"}


def test_a_withdrawn_finding_breaks_nothing(tmp_path, checks_in):
    withdrawn = dataclasses.replace(LEAK, severity="info", resolved_step=20, withdrawn=True)
    save(measured(findings=[withdrawn]), tmp_path)
    assert checks_in(tmp_path)["graphs"].state == "held"


@pytest.mark.parametrize(("state", "check"), [("finished", "held"), ("failed", "broken"), ("running", "unchecked")])
def test_exit_follows_the_end_of_the_log(tmp_path, checks_in, state, check):
    path = save(measured(), tmp_path, state)
    assert checks_in(tmp_path)["exit"].state == check
    statuses = [line for line in map(json.loads, path.read_text().splitlines()) if line["type"] == "status"]
    assert dict(statuses[-1]["checks"])["exit"]["state"] == check


def test_a_log_of_an_earlier_release_holds_nothing(tmp_path, checks_in):
    save(Run(50), tmp_path)
    assert set(checks_in(tmp_path).values()) == {Check("unchecked", "the log does not say"), ALONE}
    assert "held" not in {check.state for check in checks_in(VERSION_1).values()}


def test_a_log_that_has_lost_a_finding_does_not_hold_its_check(tmp_path, checks_in):
    path = save(measured(findings=[LEAK]), tmp_path)
    path.write_text("".join(line for line in path.read_text().splitlines(True) if '"type":"finding"' not in line))
    assert checks_in(tmp_path)["graphs"].state == "unchecked"


def test_the_summary_and_the_notebook_have_one_line_on_them():
    run = measured(20, {"updates": TOO_FEW, "memory": TOO_FEW}, findings=[LEAK])
    run.state = "finished"
    line = "checks: graphs broken; gradients, speed and exit held; updates and memory unchecked (too few steps)"
    assert in_brief([run.status()], "findings").splitlines()[2:] == [f"  {line}"]
    assert line in notebook.render(run.status(), None, "findings")


def test_the_report_gives_each_detail(tmp_path, capsys):
    save(measured(checks={"memory": TOO_FEW}), tmp_path)
    main(["report", str(tmp_path)])
    assert "  memory     unchecked  too few steps: it takes 40\n" in capsys.readouterr().out


def test_the_summary_names_info_that_is_still_open():
    still_open = finding(severity="info", subject="cache")
    resolved = finding(severity="info", subject="buffer", resolved_step=40)
    summary = in_brief([Watched(findings=(still_open, resolved)).status()], "clean")
    assert "info[graph_leak] cache" in summary and "buffer" not in summary
