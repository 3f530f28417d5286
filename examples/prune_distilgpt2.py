"""distilgpt2 loses a quarter of its vocabulary and of its MLP units in mid-run, under AdamW, a schedule and an average.

It goes on three times: with nothing mended, after `resync()`, and with a fresh optimizer. The last two are plotted.
Needs `transformers` and `matplotlib`, and downloads distilbert/distilgpt2. The text is Python's own help topics.
"""

from __future__ import annotations

import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradwatch

MODEL = "distilbert/distilgpt2"
BEFORE, AFTER, ROWS, TOKENS, HELD_OUT = 30, 40, 2, 64, 4


class Job:
    def __init__(self, batches: Tensor) -> None:
        torch.manual_seed(0)
        self.batches, self.step = batches, 0
        self.model: Any = AutoModelForCausalLM.from_pretrained(MODEL).train()
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.build_optimizer()

    def build_optimizer(self) -> None:
        start = self.step
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 1 - (start + n) / (BEFORE + AFTER))

    def train(self, steps: int) -> None:
        for batch in self.batches[HELD_OUT + self.step :][:steps]:
            self.optimizer.zero_grad()
            self.model(batch, labels=batch).loss.backward()
            self.optimizer.step()
            self.schedule.step()
            self.step += 1
            for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
                if average.shape == weight.shape:
                    average.lerp_(weight.detach(), 0.05)

    @torch.no_grad()
    def held_out_loss(self, model: Any) -> float:
        batch = self.batches[:HELD_OUT].flatten(0, 1)
        loss = float(model.eval()(batch, labels=batch).loss)
        model.train()
        return loss

    def prune(self) -> None:
        model, table = self.model, self.model.transformer.wte
        # The text's own tokens stay, and then the commonest, which have the lowest numbers.
        unused = torch.ones(len(table.weight)).index_fill(0, self.batches.unique(), 0)
        words = unused.argsort(stable=True)[: len(unused) * 3 // 4].sort().values
        model.lm_head.weight = table.weight = nn.Parameter(table.weight.detach()[words])
        model.lm_head.out_features = table.num_embeddings = len(words)
        model.config.vocab_size = self.average.config.vocab_size = len(words)
        self.batches = torch.searchsorted(words, self.batches)
        for block in model.transformer.h:
            wide, narrow = block.mlp.c_fc, block.mlp.c_proj
            use = wide.weight.detach().norm(dim=0) * narrow.weight.detach().norm(dim=1)
            units = use.topk(wide.nf * 3 // 4).indices
            wide.weight = nn.Parameter(wide.weight.detach()[:, units])
            wide.bias = nn.Parameter(wide.bias.detach()[units])
            narrow.weight = nn.Parameter(narrow.weight.detach()[units])
            wide.nf = narrow.nx = len(units)


def pruned(batches: Tensor) -> tuple[Job, gradwatch.Watch]:
    job = Job(batches)
    watch = gradwatch.attach(job.model, job.optimizer)
    job.train(BEFORE)
    job.prune()
    return job, watch


def curve(job: Job) -> list[float]:
    losses = [job.held_out_loss(job.model)]
    for _ in range(AFTER // 2):
        job.train(2)
        losses.append(job.held_out_loss(job.model))
    return losses


def unmended(batches: Tensor) -> None:
    job, watch = pruned(batches)
    with watch:
        job.train(32)
        delays = {finding.kind: finding.step - BEFORE for finding in watch.findings}
        print(f"Unmended, the steps until each finding: {delays}")
        assert delays["stale_parameter"] <= 2 and delays["stale_copy"] <= 32
        watch.resync(copies=[job.average])
        job.train(2)
        assert all(finding.resolved_step for finding in watch.findings)


def with_resync(batches: Tensor) -> list[float]:
    job, watch = pruned(batches)
    with watch:
        done = watch.resync(copies=[job.average])
        print(done)
        losses = curve(job)
    assert len(done.state_carried) == len(done.copies_cut) == 19 and not watch.findings
    assert job.average.lm_head.weight is job.average.transformer.wte.weight
    print(f"The average's held-out loss is {job.held_out_loss(job.average):.3f}")
    return losses


def with_fresh_optimizer(batches: Tensor) -> list[float]:
    job, watch = pruned(batches)
    watch.detach()
    job.build_optimizer()
    return curve(job)


def main() -> None:
    text, length = " ".join(" ".join(topics.values()).split()), (HELD_OUT + BEFORE + AFTER) * ROWS * TOKENS
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=length, return_tensors="pt")
    rows = tokens.input_ids.view(-1, TOKENS)
    batches = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].view(-1, ROWS, TOKENS)
    unmended(batches)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot(
        title="distilgpt2, pruned by a quarter", xlabel="steps since pruning", ylabel="held-out loss"
    )
    for label, losses in (("resync()", with_resync(batches)), ("a fresh optimizer", with_fresh_optimizer(batches))):
        print(f"{label}: {' '.join(f'{loss:.3f}' for loss in losses)}")
        axes.plot(range(0, AFTER + 1, 2), losses, label=label)
    axes.legend()
    figure.savefig(Path(__file__).with_suffix(".png"))


if __name__ == "__main__":
    main()
