"""`gradwatch profile` on real scripts, and `gradwatch compare` on the logs that it leaves."""

import json
import os
from pathlib import Path

import psutil
import pytest
import torch

import gradwatch
from gradwatch.cli import main
from gradwatch.read import graph
from tests.kit import loss_of, mlp
from tests.report.samples import VERSION_1, Run, save
from tests.support import needs_saved_tensors, wait_for
from tests.system.forks import forked, run_forked
from tests.system.scripts import GRADWATCH, write

SCRIPT = """
    import atexit, os, signal, subprocess, sys, threading, time, torch
    from torch import nn

    def block(width):
        return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))

    def is_stopping():
        return sys.modules["gradwatch.launch.stopping"]._is_stopping

    def save(*_):
        open(f"{folder}/saved", "w").close()

    def write_slowly():
        with open(f"{folder}/model.pt", "wb") as file:
            begun.set()
            time.sleep(2)
            file.write(b"whole")

    def train(*_):
        try:
            take_steps()
        finally:
            save()

    def take_steps():
        open(f"{folder}/{os.getpid()}.pid", "w").close()
        if way == "loader":
            note = lambda _: open(f"{folder}/{os.getpid()}.pid", "w").close()
            next(batches := iter(torch.utils.data.DataLoader(range(99), num_workers=1, worker_init_fn=note)))
        model = nn.Sequential(*(block(128 if (index, way) == (2, "wide") else 64) for index in range(4)))
        opt = torch.optim.Adam(model.parameters())
        for step in range({"short": 2, "idle": 0, "whole": 8}.get(way, 10**9)):
            if (way, step) == ("saving", 4):
                threading.Thread(target=write_slowly).start()
                begun.wait()
            try:
                print("step", step)
                opt.zero_grad()
                model(torch.randn(100 + 100 * (step == 2), 32)).square().mean().backward()
                assert (way, step) != ("fails", 3)
                opt.step()
            except BaseException:
                if way != "stubborn":
                    raise

    way, folder = sys.argv[1], os.getcwd()
    begun = threading.Event()
    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    if way == "program":
        subprocess.run("sleep 600 & touch $!.pid", shell=True)
    os.chdir("/")
    if way == "producer":
        threading.Thread(target=threading.Event().wait).start()
    try:
        if way in ("worker", "ranks"):
            torch.multiprocessing.start_processes(train, nprocs=1 + (way == "ranks"), start_method="fork")
        elif way == "pool":
            torch.multiprocessing.get_context("fork").Pool(1).map(train, range(2))
        elif way == "impatient":
            torch.multiprocessing.start_processes(train, start_method="fork", join=False)
            # It goes on as soon as it sees the profile stop the job.
            while not is_stopping():
                time.sleep(0.001)
            time.sleep(0.1)
        elif way == "thread":
            (thread := threading.Thread(target=train)).start()
            thread.join()
        else:
            train()
    finally:
        save()
        print("cleaned up")
"""
STOPPED = (
    "plain",
    "stubborn",
    "worker",
    "ranks",
    "pool",
    "thread",
    "producer",
    "loader",
    "program",
    "saving",
    "impatient",
)
WAYS = (*STOPPED, "again", "wide", "short", "idle", "fails", "whole")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    script, jobs = write(folder / "train.py", SCRIPT), []
    for way in WAYS:
        output = ["--html", "page.html"] if way == "plain" else ["--json"]
        output += ["--steps", "0"] if way == "whole" else []
        jobs.append([str(folder / way), [*GRADWATCH, "profile", "--log-dir", "logs", *output, str(script), way], {}])
    run_forked(jobs)
    return folder


def outcome(runs, way):
    status, stdout, stderr = ((runs / way / name).read_text() for name in ("status", "stdout", "stderr"))
    return int(status), stdout, stderr


def test_it_stops_an_endless_script_cleanly_and_prints_the_profile(runs):
    status, stdout, stderr = outcome(runs, "plain")
    assert status == 0 and stdout.startswith("step 0\nstep 1\nstep 2\nstep 3\nstep 4\n\n")
    assert all(part in stdout for part in ("profile of step 3", "* (Sequential)", "backward", "peak: "))
    assert [line for line in stderr.splitlines() if "probe" not in line][1:] == [
        "gradwatch: 5 steps watched, no findings; verdict: clean",
        "gradwatch profile: so few steps may not show a leak; `gradwatch run` watches the whole script",
        "gradwatch profile: to include the script's evaluation, pass --steps 0, which runs it to its end",
        f"gradwatch profile: wrote {runs / 'plain' / 'page.html'}",
    ]
    assert '"peak_phase":"backward"' in (runs / "plain" / "page.html").read_text()


@pytest.mark.parametrize(
    ("way", "status", "step"), [("short", 0, 2), ("fails", 1, 3), ("worker", 0, 3), ("producer", 0, 3)]
)
def test_json_is_alone_on_stdout_and_is_of_the_highest_step(runs, way, status, step):
    code, stdout, stderr = outcome(runs, way)
    data = json.loads(stdout)
    assert (code, data["step"], data["model"], data["others"]) == (
        status,
        step,
        "Sequential",
        [],
    ) and "step 1" in stderr
    assert data["peak_bytes"] == max(phase["peak_bytes"] for phase in data["phases"])


@pytest.mark.parametrize("way", STOPPED)
def test_a_script_that_is_stopped_saves_nothing_and_leaves_nothing_running(runs, capsys, way):
    def is_running(file):
        try:
            return psutil.Process(int(file.stem)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    status, stdout, stderr = outcome(runs, way)
    assert status == 0 and "verdict: clean" in stderr and "peak" in stdout, stderr
    wait_for(lambda: not any(map(is_running, (runs / way).glob("*.pid"))))
    assert not (runs / way / "saved").exists()
    assert compare(capsys, runs / "plain", runs / way, "--max-growth", "1000")[0] == 0


def test_a_checkpoint_that_is_being_written_is_finished(runs):
    assert (runs / "saving" / "model.pt").read_bytes() == b"whole"


RANKS = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 1)
    opt = torch.optim.SGD(model.parameters())
    try:
        while True:
            if dist.get_rank() == 0:
                model(torch.ones(2, 4)).sum().backward()
                opt.step()
            dist.broadcast(model.weight.data, 0)
    finally:
        open("saved", "w").close()
"""


def test_a_rank_that_does_not_step_stops_with_the_others():
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    done = forked(*launcher, "-m", "gradwatch", "profile", write("train.py", RANKS))
    assert done.returncode == 0 and "peak" in done.stdout and not Path("saved").exists(), done.stderr


@pytest.mark.parametrize(("way", "steps"), [("whole", 8), ("short", 2)])
def test_a_script_that_runs_to_its_own_end_is_not_cut_short(runs, way, steps):
    status, _, stderr = outcome(runs, way)
    assert status == 0 and f"cleaned up\ngradwatch: {steps} steps watched" in stderr
    assert (runs / way / "saved").exists()


def test_a_script_that_swallows_every_error_is_ended_all_the_same(runs):
    status, stdout, stderr = outcome(runs, "stubborn")
    assert status == 0 and json.loads(stdout)["peak_bytes"] and "step 5\n" not in stderr


def test_a_script_that_does_not_train_has_no_profile(runs):
    status, stdout, stderr = outcome(runs, "idle")
    assert (status, stdout) == (4, "") and "no optimizer step was seen" in stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--steps=-1", "train.py"], "must be 0 or more"),
        (["--html", "train.py"], "named like a script"),
        (["--html", "none/page.html", "train.py"], "there is no folder none"),
        (["torchrun", "train.py"], "-m gradwatch profile SCRIPT"),
    ],
)
def test_bad_arguments_are_refused_before_the_script_runs(arguments, cause, capsys):
    write("train.py", "raise AssertionError")
    with pytest.raises(SystemExit, match="2"):
        main(["profile", *arguments])
    assert cause in capsys.readouterr().err


def compare(capsys, *arguments):
    status = main(["compare", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_report_has_the_profile(runs, capsys):
    main(["report", str(runs / "plain")])
    assert capsys.readouterr().out.split("(Sequential): profile")[1] == outcome(runs, "plain")[1].split(": profile")[1]


def test_two_runs_of_one_script_differ_by_no_byte(runs, capsys):
    status, out, _ = compare(capsys, runs / "plain", runs / "again", "--max-growth", "0", "--json")
    (model,) = json.loads(out)["models"]
    assert (status, model["peak_bytes"]["change"], model["modules"]) == (0, 0, [])


def test_a_block_of_twice_the_width_fails_the_gate_and_is_named(runs, capsys):
    needs_saved_tensors()
    status, out, err = compare(capsys, runs / "plain", runs / "wide", "--max-growth", "5%")
    assert status == 3 and "the peak of Sequential grew" in err and "the saved bytes of Sequential grew" in err
    modules = out.split("changed most")[1].partition("note: ")[0].splitlines()[1:]
    assert {line.split()[0] for line in modules} == {"2.0", "2.1", "2.2"}
    assert compare(capsys, runs / "plain", runs / "wide", "--max-growth", "50")[0] == 0
    assert compare(capsys, runs / "plain", runs / "wide")[0] == 0
    assert compare(capsys, runs / "wide", runs / "plain", "--max-growth", "0")[0] == 0


def test_the_gate_does_not_pass_what_it_could_not_see(runs, capsys, tmp_path):
    status, _, err = compare(capsys, runs / "plain", runs / "fails", "--max-growth", "5")
    assert status == 2 and "the new run failed" in err
    status, _, err = compare(capsys, save(Run(8), tmp_path), runs / "plain", "--max-growth", "5")
    assert status == 2 and "no peak and no saved bytes in common" in err


def test_a_log_of_the_released_format_compares_on_what_it_has(runs, capsys):
    status, out, _ = compare(capsys, VERSION_1, runs / "plain", "--json")
    (model,) = json.loads(out)["models"]
    assert status == 0 and model["nodes"]["change"] is not None and model["peak_bytes"]["change"] is None
    assert "the modules cannot be compared, as the old run has no profile" in model["notes"]


def test_only_steps_that_both_runs_sampled_count(capsys):
    for name, every in (("old", 16), ("new", 1)):
        model = mlp()
        opt = torch.optim.SGD(model.parameters())
        with gradwatch.attach(model, opt, log_dir=name, sample_every=every):
            for number in range(1, 40):
                loss_of(model, rows=8 + 800 * (number == 21)).backward()
                opt.step()
    assert compare(capsys, "old", "new", "--max-growth", "0")[0] == (0 if graph.READS_SAVED else 2)


def test_runs_are_found_by_name_and_a_missing_one_is_named(capsys):
    os.mkdir("gradwatch-logs")
    for name in ("before", "after"):
        save(Run(8, run=name), Path("gradwatch-logs"))
    assert compare(capsys, "before", "after")[1].startswith("old: run before\nnew: run after\n")
    status, _, err = compare(capsys, "before", "later")
    assert status == 2 and "no run is named 'later'" in err


@pytest.mark.parametrize("percent", ["-1", "nan", "inf", "5,5", ""])
def test_a_limit_that_is_no_percentage_is_refused(percent, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", f"--max-growth={percent}"])
    assert "must be a percentage" in capsys.readouterr().err
