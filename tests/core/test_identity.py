import os
import re
import subprocess
import sys

import pytest

from gradwatch.core.identity import identify, local_rank

TORCHRUN = {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
SLURM = {"SLURM_JOB_ID": "4711", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8"}
POD = {"KUBERNETES_SERVICE_HOST": "kubernetes"}
MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}
UNNAMED = "train-[0-9a-f]{6}"


@pytest.fixture
def launch(monkeypatch):
    def under(variables, run=None):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr(sys, "argv", ["src/train.py"])
            return identify(run, "Net"), local_rank()

    return under


@pytest.mark.parametrize(
    ("variables", "run", "place"),
    [
        ({}, UNNAMED, (0, 1, 0)),
        ({**TORCHRUN, "TORCHELASTIC_RUN_ID": "none"}, UNNAMED, (11, 16, 3)),
        ({**TORCHRUN, "TORCHELASTIC_RUN_ID": "llama-ft"}, "llama-ft", (11, 16, 3)),
        (SLURM, "4711", (5, 8, 1)),
        ({**SLURM, **TORCHRUN, "TORCHELASTIC_RUN_ID": "none"}, "4711", (11, 16, 3)),
        ({**POD, "HOSTNAME": "llama-ft-2", "JOB_COMPLETION_INDEX": "2"}, "llama-ft", (2, 3, 0)),
        ({**POD, **TORCHRUN, "HOSTNAME": "llama-ft-worker-1"}, "llama-ft", (11, 16, 3)),
        ({**POD, "HOSTNAME": "notebook-0"}, UNNAMED, (0, 1, 0)),
        (MPI, UNNAMED, (2, 4, 2)),
        ({"RANK": "first", "LOCAL_RANK": "-1", "SLURM_JOB_ID": " "}, UNNAMED, (0, 1, 0)),
    ],
)
def test_run_and_rank_come_from_the_launcher(launch, variables, run, place):
    identity, local = launch(variables)
    assert re.fullmatch(run, identity.run)
    assert (identity.rank, identity.world_size, local) == place


def test_a_given_name_wins(launch):
    assert launch(SLURM, "mine")[0].run == "mine"


def test_ranks_share_a_name_that_other_jobs_do_not(launch):
    job = {**TORCHRUN, "TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "node1", "MASTER_PORT": "29500"}
    name = launch(job)[0].run
    assert launch({**job, "RANK": "0", "LOCAL_RANK": "0"})[0].run == name
    assert launch({**job, "MASTER_ADDR": "node7"})[0].run != name


def test_two_launches_of_one_script_are_two_runs():
    command = [sys.executable, "-c", "from gradwatch.core.identity import identify; print(identify(None, 'Net').run)"]
    assert subprocess.check_output(command) != subprocess.check_output(command)
