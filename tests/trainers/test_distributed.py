"""Two ranks on gloo."""

import json
from pathlib import Path

from gradwatch.probes import private
from gradwatch.report.merge import jobs, merge_findings
from gradwatch.report.reader import read_logs
from tests.launch.launch import RUN, python

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")


def test_every_strategy_is_quiet_and_bit_identical_with_no_added_collective(tmp_path):
    result = python(*TORCHRUN, SCRIPTS / "two_ranks.py")
    assert result.returncode == 0, result.stderr
    lacking = ["saved_tensors"] if private.missing("saved_tensors") else []
    for rank in (0, 1):
        results = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert results["ddp"][0]["collectives"] > 0
        for name, (bare, attached, found) in results.items():
            blind = lacking + (["parameters"] if name.startswith(("fsdp1", "zero3")) else [])
            assert attached == found == {**bare, "steps": [40], "blind": blind}, name


def test_torchrun_runs_gradwatch_on_each_rank_and_the_leaking_one_is_named(tmp_path):
    result = python(*TORCHRUN, *RUN, "--log-dir", "logs", SCRIPTS / "one_rank_leaks.py")
    assert result.returncode == 0, result.stderr
    assert "gradwatch, rank 0:" in result.stderr and "gradwatch, rank 1:" in result.stderr
    (job,) = jobs(read_logs([tmp_path / "logs"], []))
    assert {recording.status.identity.rank for recording in job} == {0, 1}
    found = merge_findings(recording.status for recording in job)
    assert [(each.finding.kind, each.finding.subject, each.ranks) for each in found] == [("graph_leak", "losses", (1,))]
