"""Every strategy with no attach(), then a DDP loop in which only rank 1 keeps its losses."""

import datetime
import gc

import torch
import torch.distributed as dist
from strategies import STRATEGIES, network
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
for strategy in STRATEGIES:
    strategy(lambda *_: None)
    # Models that are alive together share a watch, and one that is sharded would switch off rules for the next.
    torch.compiler.reset()
    gc.collect()

model = DistributedDataParallel(network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses = []
for _ in range(200):
    loss = model(torch.randn(4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss if dist.get_rank() == 1 else loss.item())
dist.destroy_process_group()
