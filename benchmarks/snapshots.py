"""`python -m benchmarks.snapshots`: how long a snapshot pauses a job, and how its holders add up on the stand-in.

The job is distilgpt2 with AdamW and a list of cached features. It downloads that model.
"""

from __future__ import annotations

import argparse
import statistics
import time

import torch

import gradwatch
from tests.standins import device as stand_in

REPEATS = 7
OBJECTS = 10_000_000


def pauses(watch: gradwatch.Watch) -> str:
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        snapshot = watch.snapshot()
        seconds.append(time.perf_counter() - began)
    cut_short = f", cut short: {snapshot.cut_short}" if snapshot.cut_short else ""
    return f"{statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at most{cut_short}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("stand-in", "cuda"), default="stand-in")
    if parser.parse_args().device == "stand-in":
        stand_in.install("cuda")
    from transformers import AutoModelForCausalLM

    model = torch.nn.Module.to(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), "cuda")
    opt = torch.optim.AdamW(model.parameters())
    watch = gradwatch.attach(model, opt, port=0)
    features = []

    def train(steps: int) -> None:
        for _ in range(steps):
            tokens = torch.randint(50_000, (2, 32), device="cuda")
            output = model(tokens, labels=tokens, output_hidden_states=True)
            opt.zero_grad()
            output.loss.backward()
            opt.step()
            features.append(output.hidden_states[-1].detach())

    train(2)
    earlier = watch.snapshot()
    train(3)
    later = watch.snapshot()
    held = sum(holder.bytes for holder in later.holders if holder.device != "cpu")
    print(later, later - earlier, sep="\n")
    print(f"held {held:,}, unattributed {later.unattributed_bytes:,}, allocated {torch.cuda.memory_allocated():,}")
    print(f"grown {(later - earlier).holders[0].bytes:,}, appended {sum(tensor.nbytes for tensor in features[2:]):,}")
    print("pause:", pauses(watch))
    dataset = [[index] for index in range(OBJECTS)]
    print(f"pause beside {len(dataset):,} lists:", pauses(watch))


if __name__ == "__main__":
    main()
