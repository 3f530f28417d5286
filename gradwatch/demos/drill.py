"""A job of `gradwatch drill`. It attaches at its first line of input, and meets the fate in argv[1] at the second."""

import atexit
import importlib
import os
import signal
import sys
import threading
import time

import torch
from torch import nn

import gradwatch

fate = sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 8, 3, bias=False), nn.AdaptiveAvgPool2d(1))
convolution = model[0]
assert isinstance(convolution, nn.Conv2d)
trained: nn.Module = model
if fate.startswith("replica"):
    # Only DDP replicas have their shapes compared. The two fates differ in theirs.
    model.append(nn.Conv2d(8, len(fate), 1))
    torch.distributed.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=0, world_size=1)
    trained = nn.parallel.DistributedDataParallel(model)
if fate.startswith("ddp"):
    # The ranks of a scenario meet in the file that is argv[2].
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(os.environ["RANK"]), world_size=2)
    trained = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

# On a busy machine, loading the agent and unloading torch would make a restart outlast the quick drill's wait.
if fate == "crash":
    atexit.register(os._exit, 1)  # runs after the agent's own handler
importlib.import_module("gradwatch.core.start")
print("ready", flush=True)
if not os.read(0, 1):
    sys.exit()
gradwatch.attach(trained, optimizer)
due = threading.Event()


def listen() -> None:
    # Not sys.stdin, whose lock the interpreter wants at exit.
    while os.read(0, 1):
        due.set()
    # The drill has gone, perhaps killed, and nobody else would end this job.
    os._exit(1)


threading.Thread(target=listen, daemon=True).start()
epoch_total = torch.zeros(())
steps_since = 0
while True:
    steps_since += due.is_set()
    now = fate if steps_since == 1 else None
    if now == "finish":
        break
    if now == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if now == "hang" or (fate == "wait" and steps_since == 20):
        threading.Event().wait()
    if now == "ddp-barrier":
        torch.distributed.barrier()
    if fate == "ddp-mask" and steps_since:
        convolution.weight.data[0] = 0
    optimizer.zero_grad()
    if now == "desync":
        convolution.weight = nn.Parameter(convolution.weight.detach()[:7])
    if now == "crash":
        convolution.weight.data = convolution.weight.data[:7].clone()
    loss = trained(torch.randn(2, 1, 8, 8)).square().mean()
    if now == "nan":
        loss = loss + (loss - loss).sqrt()
    loss.backward()
    optimizer.step()
    if fate == "leak" and steps_since:
        epoch_total += loss
    time.sleep(0.1)
