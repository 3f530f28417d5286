import dataclasses
import gzip
import json
import os
import re

import pytest

from gradwatch.cli import main
from gradwatch.records import DeviceMemory, ShapeChange
from gradwatch.report import notebook
from gradwatch.report.reader import read_log
from gradwatch.report.standing import standing_of
from gradwatch.report.summary import in_brief
from tests.report.samples import LEAK, NOTICE, PRUNED, STARTED, VERSION_1, Run, save

CLEAN = VERSION_1.read_bytes()


@pytest.fixture
def report(capsys):
    def call(*arguments):
        status = main(["report", *map(str, arguments)])
        return status, *capsys.readouterr()

    return call


def test_version_1_reads_as_it_was_written():
    problems = []
    recording = read_log(VERSION_1, problems)
    status = recording.status
    assert problems == []
    assert (status.identity.run, status.identity.rank, status.identity.model) == ("job", 0, "Net")
    assert (status.state, status.steps, status.parameters, status.probes) == ("failed", 3, 18, (("graph", True),))
    assert status.findings == (LEAK, dataclasses.replace(NOTICE, resolved_step=3))
    assert recording.changes[0] == (2, PRUNED)
    assert [record.retained_graphs for record in recording.steps] == [None, 1, 2]
    assert recording.steps[1].devices == (DeviceMemory("cuda:0", 1024, 4096, 1024, 1000, 0, 2048, 1, 0, 0, 8192),)
    assert recording.steps[1].memory[0].bytes == 72


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b"\n\n"),
        CLEAN.rstrip(),
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.decode().encode("utf-16"),
        CLEAN + b'{"type":"step","step":4,"ti',
        CLEAN + b'{"type":"finding","source":"\xc3',
        CLEAN + b"\0" * 100,
        CLEAN + b'{"type":"of a later release"}\n',
        CLEAN.replace(b'{"type":"step",', b'{"type":"step","added_later":[1],'),
    ],
    ids=range(11),
)
def test_harmless_variations_read_like_the_clean_file(report, tmp_path, content):
    (tmp_path / "log.jsonl").write_bytes(content)
    assert report(tmp_path, "--json") == report(VERSION_1, "--json")


def test_a_log_cut_at_any_byte_after_its_header_opens(tmp_path):
    for length in range(CLEAN.index(b"\n"), len(CLEAN), 7):
        (tmp_path / "cut").write_bytes(CLEAN[:length])
        problems = []
        steps = read_log(tmp_path / "cut", problems).steps
        whole_lines = [line for line in CLEAN.splitlines() if line in CLEAN[:length]]
        assert (problems, len(steps)) == ([], sum(b'"type":"step"' in line for line in whole_lines))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"loss": 0.5}\n', "does not start with a gradwatch header"),
        (b"step,loss\n1,0.5\n", "does not start with a gradwatch header"),
        (gzip.compress(CLEAN, mtime=0), "does not start with a gradwatch header"),
        (b"PK\x03\x04\xff\xfe", "does not start with a gradwatch header"),
        (b"<!doctype html>", "does not start with a gradwatch header"),
        (CLEAN[:70], "not the whole header"),
        (CLEAN.replace(b'"version":1', b'"version":2'), "log format 2, newer than this gradwatch reads"),
        (CLEAN.replace(b'"rank":0', b'"rank":"a"'), "`rank` must be a whole number"),
        (CLEAN + CLEAN.replace(b'"rank":0', b'"rank":1'), "holds several logs"),
    ],
    ids=range(10),
)
def test_another_kind_of_file_is_refused_with_the_cause(report, tmp_path, content, cause):
    (tmp_path / "other.jsonl").write_bytes(content)
    status, out, err = report(tmp_path)
    assert (status, out) == (2, "")
    assert cause in err and "other.jsonl" in err


def test_damage_is_named_and_the_rest_is_kept(report, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(CLEAN.replace(b'"seconds":0.5', b'"seconds":"slow"', 1))
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    status, out, err = report(tmp_path)
    assert status == 0 and str(LEAK) in out
    assert "skipped 1 damaged line (line 2: `seconds` must be a number" in err
    assert "metrics.jsonl is not a gradwatch run log" in err


def test_a_last_line_that_was_finished_but_spoiled_is_not_taken_for_a_cut(report, tmp_path):
    (tmp_path / "log.jsonl").write_bytes(CLEAN.rstrip() + b",\n")
    assert "skipped 1 damaged line (line 11: it is not a JSON object)" in report(tmp_path)[2]


def test_bad_paths_are_named(report, tmp_path):
    assert "holds no run log" in report(tmp_path)[2]
    assert "there is no gradwatch-logs. A healthy run" in report()[2]
    assert "cannot write no/page.html" in report(VERSION_1, "--html", "no/page.html")[2]
    log = save(Run(1), tmp_path)
    content = log.read_bytes()
    assert report(VERSION_1, "--html", log)[0] == 2
    assert log.read_bytes() == content


def test_ranks_are_merged(report, tmp_path):
    milder = dataclasses.replace(LEAK, severity="warning", step=9)
    findings = {0: [milder], 1: [LEAK], 2: [dataclasses.replace(LEAK, resolved_step=15)], 3: [LEAK, NOTICE]}
    for rank, found in findings.items():
        save(Run(20, found, [(7, PRUNED)], rank=rank, world_size=5), tmp_path)
    data = json.loads(report(tmp_path, "--json")[1])
    assert [(each["subject"], each["severity"], each["ranks"]) for each in data["findings"]] == [
        ("total", "critical", [0, 1, 3]),
        ("replay", "info", [3]),
    ]
    assert [(each["name"], each["ranks"]) for each in data["shape_changes"]] == [("conv.weight", [0, 1, 2, 3])]
    text = report(tmp_path)[1]
    assert f"{LEAK}\n  on ranks 0-1, 3" in text
    assert "there is no log from rank " in text


def test_the_latest_run_is_shown_and_the_others_are_offered(report, tmp_path):
    save(Run(5, [LEAK], run="old"), tmp_path)
    save(Run(6, run="new", started=STARTED + 50), tmp_path)
    _, out, err = report(tmp_path)
    assert out.startswith("run new: finished clean") and "--run: old" in err
    assert report(tmp_path, "--run", "old")[1].startswith("run old: 1 critical finding open")
    assert report(tmp_path, "--run", "nope")[::2] == (
        2,
        "gradwatch report: no run is named 'nope'; the latest here: new, old\n",
    )


def test_a_rerun_under_the_same_name_does_not_inherit_old_findings(report, tmp_path):
    (tmp_path / "first.jsonl").write_bytes(CLEAN)
    save(Run(6, started=STARTED + 10), tmp_path)
    _, out, err = report(tmp_path)
    assert out.startswith("run job: finished clean") and "first.jsonl" in err


def test_blind_probes_are_said_and_control_characters_are_defused(report, tmp_path):
    run = Run(5, changes=[(1, ShapeChange("\x1b[2J", "added", None, (1,)))])
    run.probes = (("graph", False),)
    out = report(save(run, tmp_path))[1]
    assert "probes that could not see: graph" in out
    assert "\x1b" not in out and r"\x1b[2J added" in out


def test_the_closing_summary_says_whose_findings_it_lists():
    healthy, leaking = Run(20, world_size=2).status(), Run(30, [LEAK], rank=1, world_size=2).status()
    assert in_brief([healthy], "clean") == "gradwatch, rank 0: 20 steps watched, no findings; verdict: clean"
    assert in_brief([healthy, leaking], "findings").splitlines() == [
        "gradwatch: 30 steps watched on the longest rank, 1 critical finding open; verdict: findings",
        "  critical[graph_leak] total at train.py:31, step 12, on rank 1",
    ]


def test_a_notebook_shows_findings_as_text():
    finding = dataclasses.replace(LEAK, source="<script>alert(1)</script>", subject="<img>", resolved_step=13)
    html = notebook.render(Run(20, [finding, NOTICE], model="<b>Net").status(), "http://127.0.0.1:1", "findings")
    assert html.index("`replay` grows") < html.index("&lt;script&gt;alert(1)")
    assert not any(markup in html for markup in ("<script>", "<img>", "<b>Net"))
    assert 'href="http://127.0.0.1:1"' in html


def test_the_list_has_each_run_with_its_date_steps_and_verdict(report, tmp_path):
    first = save(Run(5, [LEAK]), tmp_path)
    save(Run(7, run="a sweep", started=STARTED + 1000), tmp_path, "failed")
    save(Run(9, started=STARTED + 2000), tmp_path)
    first.write_text(first.read_text().replace(f'"pid":{os.getpid()}', '"pid":1'))
    status, out, _ = report(tmp_path, "--list")
    assert status == 0 and [re.split("  +", line)[1:] for line in out.splitlines()[1:]] == [
        ["job", "1", "9", "finished clean", "--run job"],
        ["a sweep", "1", "7", "failed", "--run 'a sweep'"],
        ["job", "1", "5", "findings", str(first)],
    ]
    assert out.splitlines()[1].startswith("2025-10-") and len(json.loads(report(tmp_path, "--list", "--json")[1])) == 3
    assert report(tmp_path, "--html", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert "this is the latest run" in page and "with --run" not in page


def test_a_log_that_stops_short_is_running_only_while_it_is_fresh(tmp_path):
    recording = dataclasses.replace(read_log(save(Run(5), tmp_path, "running"), []), host="another machine")
    recording = dataclasses.replace(
        recording, status=dataclasses.replace(recording.status, last_activity=recording.updated)
    )
    words = [standing_of([recording], recording.updated + age).word for age in (5, 600)]
    assert words == ["running", "killed or unreachable"]
