"""Real jobs that hang, and look-alikes that only wait. They mostly sleep, so all start together."""

import contextlib
import json
import re
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch

from gradwatch.cli import main
from tests.support import wait_for
from tests.system.ranks.jobs import SCRIPTS, ranks
from tests.system.scripts import RUN

# Each has the timeout, the store and the number of ranks.
JOBS = {
    "skip": (40, "agent", 2),
    "short": (40, "file", 2),
    "stuck": (20, "rank 0", 4),
    "frozen": (25, "agent", 2),
    "stuck before the model": (20, "agent", 2),
    "others make a group": (25, "agent", 2),
    "other groups": (25, "agent", 2),
    "both receive": (25, "agent", 2),
    "evaluates": (25, "agent", 2),
    "long wait": (20, "agent", 2),
    "pause": (600, "rank 0", 2),
}
HAS_RECORDER = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        started = {}
        for fate, (timeout, store, size) in JOBS.items():
            folder = tmp_path_factory.mktemp("hang")
            command = [*RUN, "--fail-on", "warning", "--log-dir", "logs", SCRIPTS / "loop.py", fate, timeout]
            started[fate] = folder, stack.enter_context(ranks(*[command] * size, store=store, folder=folder))
        yield started


def diagnosis(rank):
    """Returns the hang that a rank prints, which must come before the timeout's error."""
    wait_for(lambda: re.search(r"critical\[hang\].*help: .*\n|Traceback", rank.said, re.DOTALL), 90)
    before_error = rank.said.partition("Traceback")[0]
    assert "critical[hang]" in before_error, rank.said
    return before_error[before_error.index("critical[hang]") :]


def report(folder, capsys):
    main(["report", "--json", str(folder / "logs")])
    return json.loads(capsys.readouterr().out)


def test_a_skipped_batch_is_named_with_its_rank_and_its_step(jobs):
    for rank in jobs["skip"][1]:
        text = diagnosis(rank)
        assert (
            f"rank 1 waits in barrier, while rank 0 waits in {'all_reduce' if HAS_RECORDER else 'a collective'}" in text
        )
        assert "|     dist.barrier()" in text and re.search(r"rank 0, after 59 steps, at .*: loss.backward\(\)", text)
        assert "their counts differ since step 21" in text


def test_a_rank_with_fewer_batches_is_named_through_a_file_store(jobs):
    text = diagnosis(jobs["short"][1][0])
    assert "rank 1 waits in barrier" in text and "their counts were last equal at step 59" in text


def test_a_stuck_rank_is_named_by_its_two_neighbours_alone(jobs, capsys):
    folder, (first, second, third, _) = jobs["stuck"]
    for rank in (first, third):
        text = diagnosis(rank)
        assert "rank 3 is in no collective, while ranks 0-2 wait in" in text and "time.sleep(600)  # stuck" in text
    assert first.wait() == 1 and second.wait() == 1 and third.wait() == 1
    assert "[hang]" not in second.said
    assert re.match(r"the job hung in step 22: rank 3 .*loop.py:\d+\)", report(folder, capsys)["standing"]["detail"])


def test_a_frozen_rank_is_named_for_its_silence(jobs):
    assert "rank 1 does not answer, while rank 0 waits in" in diagnosis(jobs["frozen"][1][0])


def test_a_hang_is_named_before_any_rank_has_a_watch(jobs):
    assert "time.sleep(600)  # before the model" in diagnosis(jobs["stuck before the model"][1][0])


def test_a_hang_is_named_while_the_job_has_locked_its_client_of_the_store(jobs):
    text = diagnosis(jobs["others make a group"][1][0])
    assert "time.sleep(600)  # no group" in text and "waits in new_group" in text


@pytest.mark.skipif(not HAS_RECORDER, reason="only the flight recorder shows a wait's group")
def test_waits_in_different_groups_are_not_blamed_on_the_network(jobs):
    assert "help: they wait in different process groups" in diagnosis(jobs["other groups"][1][0])


@pytest.mark.skipif(not HAS_RECORDER, reason="only the flight recorder names the broadcast")
def test_a_rank_that_evaluates_alone_through_the_wrapper_is_told_to_use_the_module(jobs):
    text = diagnosis(jobs["evaluates"][1][0])
    assert "# alone" in text and "through `model.module`" in text


def test_two_receives_are_not_blamed_on_the_network(jobs):
    assert "help: each rank waits for the other" in diagnosis(jobs["both receive"][1][0])


def test_a_wait_in_a_group_with_a_longer_timeout_is_no_alarm(jobs):
    both = jobs["long wait"][1]
    assert [rank.wait() for rank in both] == [0, 0], both[0].said


def test_a_long_wait_is_info_with_the_other_ranks_line_and_is_withdrawn(jobs, capsys):
    folder, both = jobs["pause"]

    def hangs():
        return [finding for finding in report(folder, capsys)["findings"] if 0 in finding["ranks"]]

    wait_for(lambda: (folder / "paused0").exists() and hangs(), 90)
    (finding,) = hangs()
    assert (finding["kind"], finding["severity"], finding["subject"]) == ("hang", "info", "rank 1")
    url = re.search(r"http://\S+", both[0].said)[0]
    with urlopen(f"{url}/metrics") as answer:
        assert re.search(r'gradwatch_finding_info\{.*kind="hang".*subject="rank 1"', answer.read().decode())
    Path(folder, "go").touch()
    assert [rank.wait() for rank in both] == [0, 0], both[0].said
    after = report(folder, capsys)
    assert after["verdict"] == "clean" and all(finding["withdrawn"] for finding in after["findings"])
