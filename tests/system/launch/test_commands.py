"""`gradwatch run -- COMMAND`, and the programs that a script starts."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gradwatch.support.processes import is_alive
from tests.support import ROOT, missing, wait_for
from tests.system.forks import forked, started
from tests.system.scripts import RUN, environment, python, write

GATE = (*RUN, "--fail-on", "warning")
TRAIN = """
    import os, sys, torch

    def train(leaks, steps=60):
        model, total = torch.nn.Linear(4, 1), 0
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(steps):
            opt.zero_grad()
            loss = model(torch.ones(2, 4)).mean()
            loss.backward()
            opt.step()
            total += loss if leaks else loss.item()
"""
SIGNALS = """
    import signal, sys, time
    heard = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: heard.append(number))
    print("ready", flush=True)
    while not heard:
        time.sleep(0.01)
    time.sleep(0.5)
    print("heard", *heard, flush=True)
    sys.exit(7)
"""


def shell(text, *options):
    write("job.sh", text.replace("python", sys.executable))
    return forked(*GATE, *options, "--", "bash", "job.sh")


def test_a_shell_script_has_one_summary_and_one_status_for_all_its_trainings():
    write("train.py", TRAIN, "    train(leaks=sys.argv[1] == 'leak')")
    done = shell("python train.py fine\npython train.py leak\n")
    assert done.returncode == 3, done.stderr
    assert done.stderr.count("steps watched") == 1 and "120 steps watched by 2 watches" in done.stderr
    assert "warning[graph_leak] total at train.py:" in done.stderr


def test_a_script_may_replace_pythonpath():
    if not any(Path(folder, "gradwatch.pth").exists() for folder in sys.path):
        missing("needs gradwatch to be installed, and not only on the path")
    write("train.py", TRAIN, "    train(leaks=True)")
    assert shell(f"export PYTHONPATH={ROOT}\npython train.py\n").returncode == 3


@pytest.mark.parametrize(("status", "expected"), [(0, 0), (5, 3)])
def test_a_script_learns_the_status_of_its_trial_though_it_does_not_look(status, expected):
    write(
        "trial.py",
        TRAIN,
        f"    def main():\n        train(False)\n        return {status} + len([])\n    raise SystemExit(main())",
    )
    done = forked(*GATE, write("sweep.py", "import subprocess, sys\nsubprocess.run([sys.executable, 'trial.py'])"))
    assert done.returncode == expected, done.stderr
    assert ("the process ended with status 5" in done.stderr) == bool(status)


def test_a_trial_that_is_killed_leaves_the_job_partial():
    write("train.py", TRAIN, "    train(False)\n    os.kill(os.getpid(), 9)")
    done = shell("python train.py || true\n")
    assert done.returncode == 4 and "was killed, or did not say how it ended" in done.stderr


@pytest.mark.parametrize("leave", ["os._exit(0)", "sys.exit()"])
def test_a_child_of_fork_is_watched(leave):
    done = forked(
        *GATE, write("train.py", TRAIN, f"    if os.fork() == 0:\n        train(True)\n        {leave}\n    os.wait()")
    )
    assert done.returncode == 3 and done.stderr.count("steps watched") == 1, done.stderr


def test_an_inner_gradwatch_run_reports_to_the_outer():
    write("train.py", TRAIN, "    train(leaks=True)")
    done = shell("python -m gradwatch run train.py\n")
    assert done.returncode == 3 and done.stderr.count("gradwatch warning[graph_leak]") == 1, done.stderr


def test_a_python_without_torch_loads_nothing_and_runs_the_users_sitecustomize():
    write("own/sitecustomize.py", "MARK = 'ran'")
    program = "import sys, sitecustomize; print(sitecustomize.MARK, sorted(sys.modules), sys.path)"
    path = f"{Path('own').absolute()}{os.pathsep}{ROOT}"
    bare = python("-c", program, PYTHONPATH=path).stdout
    watched = forked(*RUN, "--", sys.executable, "-c", program, PYTHONPATH=path).stdout
    assert bare.startswith("ran ") and watched.replace("'gradwatch_after_torch', ", "") == bare


def test_a_python_that_cannot_import_gradwatch_is_not_passed():
    write("other/torch.py", "")
    write("other/gradwatch.py", "raise ImportError('not installed')")
    done = shell("cd other && python -c 'import torch; print(\"ran\")'\n")
    assert (done.returncode, done.stdout) == (4, "ran\n")
    assert "imported torch, and could not import gradwatch (not installed)" in done.stderr


def test_a_python_on_another_machine_speaks_for_itself():
    write("train.py", "import socket; socket.gethostname = lambda: 'node2'\n", TRAIN, "    train(False)")
    done = shell("python train.py\n")
    assert done.returncode == 4 and "60 steps watched, no findings" in done.stderr


@pytest.mark.parametrize(("text", "status"), [("exit 9", 9), ("kill -TERM $$", 143), ("kill -INT $$", -2)])
def test_the_commands_status_is_passed_on(text, status):
    done = shell(text)
    assert done.returncode == status and "verdict: failed" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    with started(*RUN, "--", sys.executable, write("job.py", SIGNALS)) as job:
        assert job.stdout.readline() == "ready\n"
        job.send_signal(number)
        assert (job.stdout.readline(), job.wait()) == (f"heard {number}\n", 7)


@pytest.fixture
def group():
    """A command under gradwatch, in a process group of its own."""
    command = [sys.executable, *RUN, "--", sys.executable, write("job.py", SIGNALS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment(), start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        yield job


def test_a_signal_to_the_whole_group_reaches_the_command_once(group):
    os.killpg(group.pid, signal.SIGTERM)
    assert (group.stdout.readline(), group.wait()) == ("heard 15\n", 7)


def test_killing_gradwatch_leaves_nothing_running(group):
    children = psutil.Process(group.pid).children()
    group.kill()
    assert children
    wait_for(lambda: not any(is_alive(child.pid) for child in children))


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", sys.executable, *RUN, "--", sys.executable, write("job.py", SIGNALS)]
    with open("out", "w") as out, subprocess.Popen(command, stdin=theirs, stdout=out, env=environment()) as job:
        wait_for(lambda: "ready" in Path("out").read_text())
        os.write(ours, b"\x03")
        assert job.wait(60) == 7
    os.close(ours)
    os.close(theirs)
    assert Path("out").read_text() == "ready\nheard 2\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-program"], "neither a program on the PATH nor a file"),
        (["--", "A=1", "bash"], "set variables before `gradwatch`"),
        (["job.sh"], "write `gradwatch run -- bash job.sh`"),
        (["--", "./job.sh"], "write `gradwatch run -- bash ./job.sh`"),
        (["bash", "job.sh"], "write `gradwatch run -- bash ...`"),
    ],
)
def test_a_command_that_cannot_run_is_explained(arguments, cause):
    write("job.sh", "true")
    done = forked(*RUN, *arguments)
    assert done.returncode == 2 and cause in done.stderr


def test_a_script_may_still_follow_two_dashes():
    assert forked(*RUN, "--", write("job.py", "print(__name__)")).stdout == "__main__\n"


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
def test_a_leading_local_rank_goes_to_the_script(flag):
    done = forked("-m", "gradwatch", flag, "run", write("job.py", "import sys; print(*sys.argv[1:])"), "--lr", "3")
    assert done.stdout == f"{flag} --lr 3\n"


def test_under_pytest_each_test_has_its_own_watch_and_its_name_on_a_finding():
    tests = """
        import pytest
        from gradwatch.testing import expect_healthy

        @pytest.mark.parametrize("size", range(40))
        def test_short(size):
            train(leaks=True, steps=2)

        def test_leak():
            train(leaks=True)

        def test_same_leak_again():
            train(leaks=True)

        def test_healthy():
            with expect_healthy():
                train(leaks=False)

        def test_fine():
            train(leaks=False)
    """
    write("test_it.py", TRAIN, tests)
    done = shell("python -m pytest -q -p no:cacheprovider test_it.py\n")
    assert done.returncode == 3 and "44 passed" in done.stdout, done.stdout + done.stderr
    named = [line.rpartition("::")[2] for line in done.stderr.splitlines() if line.startswith("  warning[")]
    assert named == ["test_leak", "test_same_leak_again"] and "note:" not in done.stderr
