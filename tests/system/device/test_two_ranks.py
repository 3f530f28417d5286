"""Under NCCL on two GPUs, replicas are compared, and a stuck rank is named before the timeout."""

import subprocess
import sys

import pytest
import torch

from gradwatch.ranks.checksums import Reading, bits, norm
from tests.system.ranks.jobs import SCRIPTS, TORCHRUN
from tests.system.scripts import RUN, environment


def run_job(device, *arguments):
    if device.module.device_count() < 2:
        pytest.skip("needs two GPUs")
    # A fork of a process that has used CUDA cannot use it, so this starts anew.
    command = [sys.executable, *RUN, "--fail-on", "warning", "--", sys.executable, *TORCHRUN, SCRIPTS / "loop.py"]
    variables = environment(BACKEND="nccl")
    return subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True, timeout=100)


@pytest.mark.hardware
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("fate", "status", "words"), [("none", 0, "replicas and exit held"), ("mask", 3, "[replica_drift]")]
)
def test_replicas_are_compared(device, fate, status, words):
    done = run_job(device, fate)
    assert done.returncode == status and words in done.stderr, done.stderr


@pytest.mark.hardware
@pytest.mark.cuda
def test_a_stuck_rank_is_named(device):
    said = run_job(device, "stuck", "20").stderr
    assert "critical[hang]" in said and "waits in all_reduce" in said and "time.sleep(600)  # stuck" in said, said


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_on_the_device_is_that_on_the_host(device, dtype):
    weight = torch.randn(64, 64).to(dtype)
    on_device = {"weight": weight.to(device.name)}
    assert Reading(on_device, bits).numbers() == {"weight": bits(weight).item()}
    assert Reading(on_device, norm).numbers() == {"weight": pytest.approx(norm(weight).item(), rel=1e-4)}
