"""Starts the ranks of a real gloo job, each forked from a process that has imported torch."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from tests.system.forks import Child

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")


@dataclass
class Rank:
    child: Child
    output: Path

    @property
    def said(self):
        return self.output.read_text()

    def wait(self):
        return self.child.wait(180)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@contextlib.contextmanager
def ranks(*commands, store="agent", folder=".", **variables):
    """Yields a running rank for each command. The store is an "agent"'s, "rank 0"'s, a "file", or at a port."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if store == "agent" else None
    port = store if isinstance(store, int) else server.port if server else free_port()
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(len(commands))}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": str(store != "rank 0"), "GLOO_SOCKET_IFNAME": "lo"}
    # Older torch needs it beside an agent's store.
    variables["TORCHELASTIC_RESTART_COUNT"] = "0"
    variables["MEET_AT"] = f"file://{Path(folder, 'store').absolute()}" if store == "file" else "env://"
    started = []
    try:
        for rank, command in enumerate(commands):
            output = Path(folder, f"rank{rank}.out").absolute()
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "GRADWATCH_RUN": "job", **variables}
            with open(os.devnull) as stdin, open(output, "w") as stream:
                streams = [stdin.fileno(), stream.fileno(), stream.fileno()]
                started.append(Rank(Child(command, streams, own, folder), output))
        yield started
    finally:
        for rank in started:
            rank.child.kill()
            rank.wait()
