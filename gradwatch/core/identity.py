"""Which run and rank this process is, according to its launcher."""

import hashlib
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gradwatch.status import Identity
from gradwatch.support.wording import printable

# (rank, world size) variables. torchrun comes first: inside a Slurm task or a pod, it is the inner launcher.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
)
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
# The last is SageMaker's.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TRAINING_JOB_NAME")
_UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"

# This tells apart launches with the same process id, which is common in containers.
_LOADED_AT = time.time_ns()


def identify(run: str | None, model: str) -> Identity:
    """Returns a new watch's identity. Its run is `run`, else the scheduler's job id, else the script with a tag."""
    rank, world_size = _rank_and_world_size()
    name = run or _job_name(world_size) or f"{_script_name()}-{_launch_tag(world_size)}"
    return Identity(printable(name), rank, world_size, printable(model), time.time(), _launch_id(world_size))


def local_rank() -> int:
    """Returns this process's place among the ranks of its machine."""
    if (index := _worker_index()) is not None:
        return index
    for variable in _LOCAL_RANK_VARIABLES:
        if (number := _number(variable)) is not None:
            return number
    # Ranks that were started with multiprocessing itself have no variable, and share one machine.
    return _rank_and_world_size()[0] if _spawning_process() else 0


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _worker_index() -> int | None:
    """Returns the index that torch.multiprocessing.spawn passed to this worker.

    That launcher sets no variables, so any in the environment may be the parent's.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    process = multiprocessing.current_process() if multiprocessing else None
    target = getattr(process, "_target", None)
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn":
        return None
    arguments: Sequence[object] = getattr(process, "_args", ())
    index = arguments[1] if len(arguments) > 1 else None
    return index if isinstance(index, int) else None


def _group() -> tuple[int, int] | None:
    """Returns the rank and the world size of the process group, if there is one yet."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _early_worker_index() -> int | None:
    """Returns a spawned worker's index, while nothing else tells its rank."""
    return None if _group() or _number("RANK") is not None else _worker_index()


def _rank_and_world_size() -> tuple[int, int]:
    if group := _group():
        return group
    if (index := _early_worker_index()) is not None:
        return index, max(_number("WORLD_SIZE") or 0, index + 1)
    for rank_variable, size_variable in _RANK_VARIABLES:
        if (rank := _number(rank_variable)) is not None:
            return rank, max(_number(size_variable) or 0, rank + 1)
    return 0, 1


def _job_name(world_size: int) -> str | None:
    """Returns the scheduler's name for this run.

    A job may hold several trainings, so its id is extended by whatever tells them apart and all ranks share.
    """
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "")
    # Unless it was given --rdzv-id, torchrun says "none" or, with --standalone, makes up a UUID.
    is_standalone = _is_standalone_torchrun()
    given_id = None if is_standalone or run_id in ("", "none") else run_id
    is_on_one_node = is_standalone or (run_id == "none" and _number("LOCAL_WORLD_SIZE") == world_size)
    for variable in _JOB_VARIABLES:
        if job := os.environ.get(variable, "").strip():
            if given_id:
                return job if given_id == job else f"{job}-{given_id}"
            if variable == "TRAINING_JOB_NAME":
                return job
            if is_on_one_node:
                return f"{job}-{_launch_tag(world_size)}"
            step = _slurm_step(world_size)
            return job if step is None else f"{job}.{step}"
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        # An Indexed Job names its hosts JOB-INDEX; a PyTorchJob, JOB-master-0 and JOB-worker-N.
        is_indexed = "JOB_COMPLETION_INDEX" in os.environ
        suffix = r"\d+" if is_indexed else r"(?:master|worker)-\d+"
        host = os.environ.get("HOSTNAME", "")
        if match := re.fullmatch(f"(?P<job>.+)-{suffix}", host):
            # The host's name outlasts a restart of the pod, where a tag of the launch would not.
            return host if is_standalone or (is_indexed and is_on_one_node) else match["job"]
    return given_id


def _is_standalone_torchrun() -> bool:
    return bool(re.fullmatch(_UUID, os.environ.get("TORCHELASTIC_RUN_ID", "")))


def _is_torchrun_on_one_node(world_size: int) -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and _number("LOCAL_WORLD_SIZE") == world_size


def _slurm_step(world_size: int) -> int | None:
    """Returns the Slurm step's id if it holds every rank. Some scripts start a step on each node, as mpirun does."""
    tasks = _number("SLURM_STEP_NUM_TASKS") or 0
    nodes = _number("SLURM_STEP_NUM_NODES")
    if _worker_index() is not None:
        is_whole = nodes is not None and nodes == _number("SLURM_JOB_NUM_NODES")
    elif "TORCHELASTIC_RUN_ID" in os.environ and (agents := _number("GROUP_WORLD_SIZE")):
        is_whole = agents <= tasks
    else:
        is_whole = world_size <= tasks
    return _number("SLURM_STEP_ID") if is_whole else None


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name and not name.startswith("-") else "python"


def _launch_tag(world_size: int) -> str:
    return hashlib.sha256(ascii(_launch_facts(world_size)).encode()).hexdigest()[:6]


def _launch_id(world_size: int) -> str | None:
    """Returns a name for this launch, or None unless all its ranks are sure to agree on one."""
    if _early_worker_index() is not None:
        return None
    if world_size == 1 or _is_torchrun_on_one_node(world_size) or _is_standalone_torchrun():
        return _launch_tag(world_size)
    for variable in _JOB_VARIABLES:
        if job := os.environ.get(variable):
            return printable(f"{job}.{_number('SLURM_RESTART_COUNT') or 0}")
    return None


def _launch_facts(world_size: int) -> tuple[object, ...]:
    """Returns facts that every rank of this launch sees alike, and as few other launches as possible."""
    host = socket.gethostname()
    if _is_standalone_torchrun():
        return (os.environ["TORCHELASTIC_RUN_ID"],)
    if _early_worker_index() is not None:
        return host, _spawning_process()
    if world_size == 1:
        return host, os.getpid(), _LOADED_AT
    if _is_torchrun_on_one_node(world_size):
        # torchrun makes one log folder for each launch: FOLDER/attempt_N/RANK/error.json.
        folder, separator, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
        return (host, folder) if separator else (host, os.getppid())
    master_address = os.environ.get("MASTER_ADDR")
    master = (master_address, os.environ.get("MASTER_PORT"))
    if master_address in ("localhost", "127.0.0.1", "::1"):
        return host, master, _spawning_process()
    if master_address:
        return master
    return (os.environ.get("PMIX_NAMESPACE") or (host, os.getppid()),)


def _spawning_process() -> int | None:
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing else None
    return parent.pid if parent else None
