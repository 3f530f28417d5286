"""Whole jobs of two ranks, each started by its own launcher under one `gradwatch run`."""

import sys
from pathlib import Path

import pytest
import torch.distributed.fsdp

from tests.support import cases
from tests.system.forks import forked
from tests.system.ranks.jobs import TORCHRUN, free_port
from tests.system.scripts import RUN

SCRIPT = Path(__file__).with_name("scripts") / "whole_job.py"
EVERY_JOB = [(trainer, strategy) for trainer in ("torch", "accelerate", "lightning") for strategy in ("ddp", "fsdp2")]
# Each job starts nine interpreters or so. These three have every launcher and both strategies.
JOBS = cases([("torch", "fsdp2"), ("accelerate", "ddp"), ("lightning", "ddp")], EVERY_JOB)


def launch(trainer, *arguments, **variables):
    # On a CPU, `accelerate launch` starts several processes only through its launcher for GPUs.
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launchers = {
        "torch": ["--", sys.executable, *TORCHRUN],
        "accelerate": ["--", sys.executable, *accelerate, "--main_process_port", free_port()],
        "lightning": [],
    }
    done = forked(*RUN, "--fail-on", "warning", *launchers[trainer], SCRIPT, trainer, *arguments, **variables)
    return done, [Path(f"weights{rank}").read_text() for rank in (0, 1) if done.returncode in (0, 3)]


@pytest.mark.parametrize(("trainer", "strategy"), JOBS)
def test_a_leak_on_rank_1_fails_the_gate_and_the_correct_job_is_clean_with_the_same_bits(trainer, strategy):
    if strategy == "fsdp2" and not hasattr(torch.distributed.fsdp, "fully_shard"):
        pytest.skip("before FSDP2 was public it needed a GPU")
    leaking, _ = launch(trainer, strategy, "leak")
    assert leaking.returncode == 3, leaking.stderr
    assert leaking.stderr.count("steps watched") == 1 and "warning[graph_leak] rank 1, step" in leaking.stderr
    correct, weights = launch(trainer, strategy)
    assert correct.returncode == 0 and "verdict: clean" in correct.stderr, correct.stderr
    assert ("replicas unchecked (the parameters are sharded)" in correct.stderr) == (strategy == "fsdp2")
    assert ("replicas and exit held" in correct.stderr) == (strategy == "ddp")
    _, unwatched_weights = launch(trainer, strategy, GRADWATCH_DISABLE="1")
    assert weights == unwatched_weights
