"""Which run and rank this process is, according to its launcher."""

import hashlib
import os
import re
import socket
import sys
import time
from pathlib import Path

from gradwatch.records import Identity
from gradwatch.wording import printable

# (rank, world size) variables. torchrun comes first: inside a Slurm task or a pod, it is the inner launcher.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
)
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

# Process ids repeat, above all in containers.
_LOADED_AT = time.time_ns()


def identify(run: str | None, model: str) -> Identity:
    """`run` is the given name, else the scheduler's job id, else the script's name with a tag of this launch."""
    rank, world_size = _rank_and_world_size()
    name = run or _job_id() or f"{_script_name()}-{_launch_tag(world_size)}"
    return Identity(printable(name), rank, world_size, printable(model), time.time(), _launch(world_size))


def local_rank() -> int:
    """This process's place among the ranks of its machine."""
    for variable in _LOCAL_RANK_VARIABLES:
        if (number := _number(variable)) is not None:
            return number
    # torch.multiprocessing.spawn sets no variable; its ranks share one machine.
    return _rank_and_world_size()[0] if _spawning_process() else 0


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            return rank, max(_number(size_variable) or 0, rank + 1)
    return 0, 1


def _job_id() -> str | None:
    for variable in _JOB_VARIABLES:
        if job := os.environ.get(variable, "").strip():
            return job
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        # An Indexed Job names its hosts JOB-INDEX; a PyTorchJob, JOB-master-0 and JOB-worker-N.
        suffix = r"\d+" if "JOB_COMPLETION_INDEX" in os.environ else r"(?:master|worker)-\d+"
        if match := re.fullmatch(f"(.+)-{suffix}", os.environ.get("HOSTNAME", "")):
            return match[1]
    # Unless it was given --rdzv-id, torchrun says "none" or makes up a UUID.
    job = os.environ.get("TORCHELASTIC_RUN_ID", "")
    return None if re.fullmatch(f"|none|{_UUID}", job) else job


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and not name.startswith("-") else "python"


def _launch_tag(world_size: int) -> str:
    return hashlib.sha256(ascii(_launch_facts(world_size)).encode()).hexdigest()[:6]


def _launch(world_size: int) -> str | None:
    """Only where the ranks are sure to agree on it."""
    environment = os.environ
    by_torchrun = "TORCHELASTIC_RUN_ID" in environment and _number("LOCAL_WORLD_SIZE") == world_size
    if world_size == 1 or by_torchrun or re.fullmatch(_UUID, environment.get("TORCHELASTIC_RUN_ID", "")):
        return _launch_tag(world_size)
    job = next(filter(None, map(environment.get, _JOB_VARIABLES)), None)
    return job and printable(f"{job}.{_number('SLURM_RESTART_COUNT') or 0}")


def _launch_facts(world_size: int) -> tuple[object, ...]:
    """What every rank of this launch sees alike, and as few other launches as possible."""
    environment = os.environ
    host = socket.gethostname()
    if re.fullmatch(_UUID, environment.get("TORCHELASTIC_RUN_ID", "")):
        return (environment["TORCHELASTIC_RUN_ID"],)
    if world_size == 1:
        return host, os.getpid(), _LOADED_AT
    if _number("LOCAL_WORLD_SIZE") == world_size and "TORCHELASTIC_RUN_ID" in environment:
        # torchrun makes one log folder for each launch: FOLDER/attempt_N/RANK/error.json.
        folder, found, _ = environment.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
        return host, folder if found else os.getppid()
    master = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    if master[0] in ("localhost", "127.0.0.1", "::1"):
        return host, master, _spawning_process()
    if master[0]:
        return master
    return (environment.get("PMIX_NAMESPACE") or (host, os.getppid()),)


def _spawning_process() -> int | None:
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return parent.pid if parent else None
