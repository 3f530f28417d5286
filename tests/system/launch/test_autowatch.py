"""What `gradwatch run` watches, and how it ends."""

import os

from gradwatch.report.merge import jobs
from gradwatch.report.reader import read_logs
from tests.system.scripts import RUN, python, write

TRAIN = """
import torch
def train(leak, attach=lambda model: None):
    model = torch.nn.Linear(4, 4)
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    attach(model)
    history = []
    for _ in range(100):
        loss = model(torch.ones(4)).square().sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
        history.append(loss if leak else loss.item())
"""


def test_a_healthy_script_imports_torch_itself_and_leaves_no_file(tmp_path):
    before = """
    import importlib.util, sys
    assert importlib.util.find_spec("torch") and "torch" not in sys.modules
    """
    after = """
    assert not any("gradwatch" in repr(finder) for finder in sys.meta_path)
    train(leak=False)
    """
    write("train.py", before, TRAIN, after)
    result = python(*RUN, "--fail-on", "info", "train.py")
    assert result.returncode == 0, result.stderr
    assert "gradwatch: 100 steps watched, no findings; verdict: clean" in result.stderr.splitlines()[-3:]
    assert "gradwatch: watching Linear; live at http://127.0.0.1:" in result.stderr
    assert os.listdir(tmp_path) == ["train.py"]


def test_a_scripts_own_watch_keeps_its_model_and_counts_after_it_ends(tmp_path):
    own = """
    import gradwatch
    watches = []
    train(True, lambda model: watches.append(gradwatch.attach(model)))
    print(watches[0].latest.step)
    watches[0].detach()
    """
    write("train.py", TRAIN, own)
    result = python(*RUN, "--fail-on", "warning", "train.py")
    assert (result.returncode, result.stdout) == (3, "100\n"), result.stderr
    summary = result.stderr.partition("gradwatch: 100 steps watched")[2]
    assert summary.count("[graph_leak] history at train.py:13") == 1
    assert len(read_logs([tmp_path / "gradwatch-logs"], [])) == 1


def test_spawned_and_forked_workers_are_watched_and_gate_the_exit(tmp_path):
    workers = """
    if __name__ == "__main__":
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.map(train, [True])
        multiprocessing.get_context("fork").Process(target=train, args=[False]).start()
    """
    write("train.py", TRAIN, workers)
    (tmp_path / "temp").mkdir()
    result = python(*RUN, "--fail-on", "warning", "--log-dir", "logs", "train.py", TMPDIR=str(tmp_path / "temp"))
    assert result.returncode == 3, result.stderr
    assert "[graph_leak] history at train.py:13" in result.stderr.partition("steps watched")[2]
    forked = jobs(read_logs([tmp_path / "logs"], []))[-1][0].status
    assert (forked.state, forked.steps, forked.findings) == ("finished", 100, ())
    assert list((tmp_path / "temp").glob("gradwatch*")) == []


def test_the_off_switch_runs_the_script_unwatched(tmp_path):
    write("train.py", "import sys; print(any('gradwatch' in repr(finder) for finder in sys.meta_path))")
    result = python(*RUN, "--fail-on", "info", "train.py", GRADWATCH_DISABLE="1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "False\n", "")
