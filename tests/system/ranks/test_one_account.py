"""What the gate and the report say of a job of several ranks."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gradwatch.cli import main
from tests.support import wait_for
from tests.system.forks import forked
from tests.system.ranks.jobs import SCRIPTS, TORCHRUN, ranks
from tests.system.scripts import RUN, write

LOOP = SCRIPTS / "loop.py"
WATCHED = [*RUN, "--fail-on", "warning", "--log-dir", "logs", LOOP]
STORE = """
import time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
print(store.port, flush=True)
time.sleep(600)
"""


@pytest.fixture
def report(capsys):
    def read(*options):
        main(["report", *options, "logs"])
        printed = capsys.readouterr().out
        return json.loads(printed) if options else printed

    return read


def finish(fate, **options):
    with ranks([*WATCHED, fate], [*WATCHED, fate], **options) as both:
        return [rank.wait() for rank in both], [rank.said for rank in both]


def test_a_healthy_job_holds_its_check_though_rank_0_takes_the_store_with_it(report):
    statuses, said = finish("none", store="rank 0")
    assert statuses == [0, 0] and "TCPStore" not in "".join(said)
    data = report("--json")
    assert (data["verdict"], data["checks"]["replicas"]["state"]) == ("clean", "held")
    assert data["outliers"]["heaviest"]["rank"] is None


def test_a_diagnosis_names_its_rank():
    statuses, said = finish("leak")
    assert statuses == [0, 3] and "warning[graph_leak] rank 1, step " in said[1]


def test_the_report_leads_with_the_rank_that_was_killed(report):
    assert finish("killed")[0] == [1, -9]
    assert report().startswith("run job: failed: rank 1 died first: the log stops after 21 steps")


def test_the_report_leads_with_the_error_and_not_its_echo(report):
    assert finish("error")[0] == [1, 1]
    assert report().startswith("run job: failed: after 21 steps on rank 1, ValueError: bad batch")


def test_under_a_command_the_killed_rank_is_named_with_its_signal(report):
    done = forked(*RUN, "--log-dir", "logs", "--", sys.executable, *TORCHRUN, LOOP, "killed")
    assert done.returncode == 1 and "  rank 1 failed first: SIGKILL" in done.stderr
    assert "failed: after 21 steps on rank 1, SIGKILL" in report()


def test_a_killed_rank_of_spawn_is_named_with_its_signal(report):
    script = f"""
        import os, runpy, torch

        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MEET_AT="file://" + os.path.abspath("store"))
            runpy.run_path({str(LOOP)!r})

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    done = forked(*RUN, "--log-dir", "logs", write("spawn.py", script), "killed")
    assert "  rank 1 failed first: SIGKILL" in done.stderr
    assert "on rank 1, SIGKILL" in report()


def test_the_slowest_rank_is_the_one_that_waits_for_data(report):
    finish("slow")
    assert "slowest: rank 1 waits " in report() and "a step for data" in report()


def test_the_heaviest_rank_is_named(report):
    finish("heavy")
    assert "heaviest: rank 1 holds " in report()


def test_a_rank_that_is_not_watched_leaves_the_other_partial(report):
    with ranks([*WATCHED, "none"], [LOOP, "none"]) as (watched, bare):
        assert (watched.wait(), bare.wait()) == (4, 0)
        assert "verdict: partial" in watched.said and "rank 1 was not watched" in watched.said
    assert report("--json")["verdict"] == "partial" and "without log_dir" not in report()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_store_that_fails_in_mid_run_leaves_the_check_unchecked_and_harms_nothing(report, blow):
    with subprocess.Popen([sys.executable, "-c", STORE], stdout=subprocess.PIPE) as server:
        try:
            with ranks([*WATCHED, "pause"], [*WATCHED, "pause"], store=int(server.stdout.readline())) as both:
                wait_for(lambda: Path("paused0").exists() and Path("paused1").exists())
                server.send_signal(blow)
                Path("go").touch()
                assert [rank.wait() for rank in both] == [0, 0], both[0].said
                weights = {rank.said.partition("trained")[2].partition("\n")[0] for rank in both}
        finally:
            server.kill()
    data = report("--json")
    assert (data["verdict"], data["checks"]["replicas"]["state"]) == ("clean", "unchecked")
    assert "store" in data["checks"]["replicas"]["detail"]
    with ranks([LOOP, "pause"], [LOOP, "pause"]) as (bare, _):
        assert bare.wait() == 0 and weights == {bare.said.partition("trained")[2].partition("\n")[0]}
