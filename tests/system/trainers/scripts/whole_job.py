"""Two ranks, with no attach(). Its arguments: torch, accelerate or lightning; ddp or fsdp2; and perhaps `leak`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from weights import digest

trainer, strategy = sys.argv[1:3]
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
loader = DataLoader(TensorDataset(torch.randn(480, 8)), 4)
losses = []


def loss_of(model, batch):
    loss = model(batch[0] + dist.get_rank()).square().mean()
    losses.append(loss if "leak" in sys.argv and dist.get_rank() == 1 else loss.item())
    return loss


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, opt, batches, backward=torch.Tensor.backward):
    for batch in batches:
        opt.zero_grad()
        backward(loss_of(model, batch))
        opt.step()


if trainer == "torch":
    dist.init_process_group("gloo")
    model = shard(net) if strategy == "fsdp2" else nn.parallel.DistributedDataParallel(net)
    train(model, torch.optim.AdamW(model.parameters()), loader)
elif trainer == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    # Accelerate's own FSDP needs a GPU.
    model = shard(net) if strategy == "fsdp2" else accelerator.prepare(net)
    train(model, *accelerator.prepare(torch.optim.AdamW(model.parameters()), loader), accelerator.backward)
else:
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def configure_model(self):
            if strategy == "fsdp2":
                shard(self.net)

        def training_step(self, batch, _):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if strategy == "fsdp2" else "ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), loader)
Path(f"weights{os.environ['LOCAL_RANK']}").write_text(digest(net))
