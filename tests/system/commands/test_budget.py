"""`gradwatch profile --budget`, and the stages under `compare`."""

import json

import pytest

from gradwatch.cli import main
from gradwatch.commands.profile import _budget
from tests.support import needs_saved_tensors
from tests.system.forks import forked
from tests.system.scripts import GRADWATCH, write

SCRIPT = """
    import sys, torch

    rows, scored = map(int, sys.argv[1:])
    model = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
    opt = torch.optim.AdamW(model.parameters())
    for step in range(1, 5):
        opt.zero_grad()
        model.train()(torch.ones(1, 32).expand(rows if step > 2 else 8, 32)).mean().backward()
        opt.step()
    with torch.no_grad():
        model.eval()(torch.ones(scored, 32))
"""


def profile(*arguments):
    return forked(*GRADWATCH, "profile", *arguments[:-2], write("train.py", SCRIPT), *arguments[-2:])


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("24GB", 24 * 10**9),
        (" 24 gib", 24 * 2**30),
        ("1.5G", 15 * 10**8),
        (".5GB", 5 * 10**8),
        ("0.9", 0.9),
        ("90%", 0.9),
        ("1", 1.0),
    ],
)
def test_sizes_as_people_type_them(text, budget):
    assert (_budget(text), type(_budget(text))) == (budget, type(budget))


@pytest.mark.parametrize("text", ["24", "0", "-1GB", "nan", "24,5GB", "150%", "9" * 400])
def test_a_size_that_is_unclear_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["profile", f"--budget={text}", "train.py"])
    assert "a size with its unit" in capsys.readouterr().err


def test_a_job_that_follows_the_plan_for_both_stages_passes():
    needs_saved_tensors()
    over = profile("--json", "--budget", "10MB", 4096, 16384)
    plan = json.loads(over.stdout)["plan"]
    assert (over.returncode, plan["fits"]) == (3, True)
    scored, rows = (move["lever"]["batch_size"] for move in plan["moves"])
    within = profile("--json", "--budget", "10MB", rows, scored)
    assert within.returncode == 0
    assert json.loads(within.stdout)["peak_bytes"] == pytest.approx(plan["moves"][-1]["peak_bytes"], rel=0.1)


def test_a_budget_that_nothing_fits_and_a_share_of_the_machine():
    assert "no change with a known saving" in profile("--budget", "150KB", 64, 64).stdout
    assert "fits, with" in profile("--budget", "0.9", 64, 64).stdout


def test_a_plan_says_that_it_has_seen_no_evaluation():
    early = profile("--steps", "3", "--budget", "60MB", 64, 64).stdout
    assert "(60 MB)" in early and early.endswith("no evaluation was measured\n") and "should fit in" not in early
    assert profile("--budget", "60MB", 64, 64).stdout.endswith("to spare\n")


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_baseline_before_the_first_step_is_measured(mode):
    needs_saved_tensors()
    baseline = f"    torch.{mode}()(model)(torch.ones(16384, 32))\n    for step"
    script = write("baseline.py", SCRIPT.replace("    for step", baseline))
    data = json.loads(forked(*GRADWATCH, "profile", "--json", script, 64, 64).stdout)
    highest = data["stages"][0]
    assert (highest["stage"], highest["step"]) == ("evaluate", 0)
    assert highest["bytes"] == pytest.approx(16384 * 4 * (32 + 512 + 512), rel=0.05)
    assert data["modules"] == json.loads(profile("--json", 64, 64).stdout)["modules"]
    assert not any("ran before" in note for note in data["notes"])


def test_a_profile_says_that_it_missed_a_baseline_before_the_optimizer():
    baseline = "    torch.no_grad()(model)(torch.ones(scored, 32))\n    opt = "
    script = write("baseline.py", SCRIPT.replace("    opt = ", baseline))
    assert "ran before it was watched" in forked(*GRADWATCH, "profile", script, 64, 64).stdout
    assert "ran before" not in profile(64, 64).stdout


def test_a_profile_says_that_it_missed_a_baseline_before_attach():
    baseline = "    torch.no_grad()(model)(torch.ones(scored, 32))\n"
    attach = "    import gradwatch; gradwatch.attach(model, opt)\n"
    script = write("baseline.py", SCRIPT.replace("    for step", f"{baseline}{attach}    for step"))
    result = forked(*GRADWATCH, "profile", script, 64, 64)
    assert "ran before it was watched" in result.stdout
    assert "verdict: clean" in result.stderr and "no update" not in result.stderr


def test_a_plan_that_does_not_fit_points_to_advice_with_no_number():
    script = write("graphs.py", SCRIPT.replace("no_grad", "enable_grad"))
    printed = forked(*GRADWATCH, "profile", "--budget", "10MB", script, 8, 16384).stdout
    assert "also try: run the evaluation under torch.no_grad()" in printed


def test_compare_says_that_it_has_seen_no_evaluation(capsys):
    profile("--steps", "3", "--log-dir", "early", 64, 64)
    assert main(["compare", "early", "early"]) == 0
    assert "neither run has an evaluation" in capsys.readouterr().out


def test_a_job_that_runs_out_of_memory_has_the_profile_so_far():
    done = profile("--budget", "1GB", 2**45, 8)
    assert done.returncode == 1 and "peak: " in done.stdout and "step 3 did not end" in done.stdout
    assert "fits, with" not in done.stdout


def test_compare_gates_a_stage_that_is_not_the_highest(capsys):
    for name, scored in (("old", 64), ("new", 640)):
        assert profile("--log-dir", name, 4096, scored).returncode == 0
    assert main(["compare", "old", "new", "--max-growth", "2"]) == 3
    assert "the peak in evaluation of" in capsys.readouterr().err
