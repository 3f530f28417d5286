"""A DDP loop with no attach(), whose last rank meets the fate in argv[1] at step 21. argv[2] is the timeout."""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
fate = sys.argv[1] if rank == size - 1 else None
timeout = datetime.timedelta(seconds=float(sys.argv[2]) if sys.argv[2:] else 120)
backend = os.environ.get("BACKEND", "gloo")
device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend, os.environ.get("MEET_AT"), timeout, size, rank)
torch.manual_seed(0)
if fate == "stuck before the model":
    time.sleep(600)  # before the model
net = nn.Linear(8, 1)
if sys.argv[1] == "evaluates":
    net.register_buffer("scale", torch.ones(1))
model = nn.parallel.DistributedDataParallel(net.to(device))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(rank)
kept = []
if sys.argv[1] in ("other groups", "long wait"):
    side = dist.new_group(timeout=timeout * (100 if sys.argv[1] == "long wait" else 1))
for step in range(1, 60 if fate == "short" else 61):
    now = fate if step == 21 else None
    if fate == "slow":
        time.sleep(0.03)
    opt.zero_grad()
    loss = model(torch.randn(4, 8, device=device)).square().mean()
    if now == "skip":
        continue
    loss.backward()
    opt.step()
    if fate == "leak":
        kept.append(loss)
    if fate == "mask":
        model.module.weight.data[:, 0] = 0
    if fate == "heavy":
        kept.append(torch.ones(2**19))
    if now == "stuck":
        time.sleep(600)  # stuck
    if now == "frozen":
        os.kill(os.getpid(), signal.SIGSTOP)
    if now == "killed":
        time.sleep(2.5)
        os.kill(os.getpid(), signal.SIGKILL)
    if now == "error":
        raise ValueError("bad batch")
    if step == 21 and sys.argv[1] == "others make a group" and not fate:
        dist.new_group()
    if now == "others make a group":
        time.sleep(600)  # no group
    if now == "other groups":
        dist.all_reduce(torch.ones(1), group=side)
    elif step == 21 and sys.argv[1] == "other groups":
        dist.all_reduce(torch.ones(1))
    if step == 21 and sys.argv[1] == "both receive":
        dist.recv(torch.ones(1), 1 - rank)
    if step == 21 and sys.argv[1] == "long wait":
        time.sleep(timeout.total_seconds() + 2 if fate else 0)
        (dist.send if fate else dist.recv)(torch.ones(1), 1 - rank, group=side)
    if step == 21 and sys.argv[1] == "pause":
        Path(f"paused{rank}").touch()
        while fate and not Path("go").exists():
            time.sleep(0.05)  # paused
if fate == "evaluates":
    with torch.no_grad():
        model(torch.randn(4, 8, device=device))  # alone
dist.barrier()
print("trained", model.module.weight.tolist(), flush=True)
dist.destroy_process_group()
