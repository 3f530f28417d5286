"""`gradwatch inspect`, on real second processes."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from gradwatch.cli import main
from tests.system.forks import started
from tests.system.scripts import write

JOB = """
    import sys, threading, time, torch, gradwatch
    from tests.kit import mlp, step

    story = sys.argv[1]
    model, features = mlp(), [torch.zeros(1000)]
    opt = torch.optim.Adam(model.parameters())
    if story != "unwatched":
        gradwatch.attach(model, opt, run=story)
    step(model, opt)
    print("training", flush=True)
    while True:
        step(model, opt)
        time.sleep(0.005)
        if story == "leaking":
            features.append(torch.zeros(1000))
        if story == "hung":
            threading.Event().wait()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ExitStack() as running:

        def start_job(story):
            job = running.enter_context(started(write("train.py", JOB), story, TMPDIR=str(tmp_path)))
            running.callback(job.kill)
            job.stdout.readline()
            return job

        yield start_job


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


def sizes(answer):
    return {holder["name"]: holder["bytes"] for holder in answer["holders"]}


def test_a_healthy_job_is_found_and_nothing_grows_in_it(start, inspect):
    job = start("healthy")
    text = inspect("--html", "answer.html")
    for words in ("run healthy", "which trains", "train.py", "model (parameters)", "opt (state)", "features"):
        assert words in text
    assert "model (parameters)" in Path("answer.html").read_text()
    assert inspect(job.pid, "--steps", 5, "--json")["holders"] == []


def test_a_leak_is_named_to_the_byte(start, inspect):
    assert sizes(inspect(start("leaking").pid, "--steps", 10, "--json")) == {"features": 10 * 4000}


def test_a_hung_job_gives_its_stack_and_says_why_there_is_no_more(start, inspect):
    job = start("hung")
    inspect(job.pid)
    text = inspect(job.pid)
    assert "threading.Event().wait()" in text
    assert "there is no snapshot: tensors are read on the training thread" in text


def test_several_jobs_are_listed_and_one_that_has_gone_is_not(start, inspect):
    jobs = [start("healthy"), start("leaking")]
    text = inspect(status=2)
    assert all(str(job.pid) in text for job in jobs)
    jobs[0].kill()
    jobs[0].wait()
    assert f"there is no process {jobs[0].pid}" in inspect(jobs[0].pid, status=2)
    assert "run leaking" in inspect()
    assert len(list(Path().glob("gradwatch-job-*"))) == 1


def test_a_job_without_gradwatch_is_entered_from_python_3_14(start, inspect):
    job = start("unwatched")
    if sys.version_info >= (3, 14):
        answer = inspect(job.pid, "--json")
        assert sizes(answer)["features"] == 4000
        assert "train.py" in str(answer["stacks"]) and "gradwatch-visit" not in str(answer["stacks"])
    else:
        assert "only Python 3.14 or later" in inspect(job.pid, status=2)
    assert "its steps are unknown" in inspect(job.pid, "--steps", 3, status=2)
    os.kill(job.pid, 0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((), "none of your processes"), (("ftp://x",), "a URL such as"), (("--steps", "-1"), "0 or more")],
)
def test_what_cannot_be_asked(start, inspect, arguments, words):
    assert words in inspect(*arguments, status=2)
