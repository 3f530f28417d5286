"""Follows the plans of `gradwatch profile --budget` to the letter, and holds each promise against the allocator.

python -m benchmarks.plans [MODEL ...]
"""

import argparse
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

import gradwatch
from benchmarks.profile_accuracy import WARM_UP_STEPS, Job, allocator_peak, language_model, lstm, own_memory, resnet
from gradwatch.plans import Plan
from gradwatch.profiles import plan_for
from gradwatch.support.wording import size, table


class WithLora(nn.Module):
    def __init__(self, frozen: Any, rank: int = 8) -> None:
        super().__init__()
        inputs, outputs = frozen.weight.shape
        self.frozen, self.down, self.up = frozen, nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)

    def forward(self, x: Tensor) -> Any:
        return self.frozen(x) + 2 * self.up(self.down(x))


def distilgpt2(with_lora: bool) -> Any:
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").apply(own_memory)
    model.requires_grad_(not with_lora)
    for block in model.transformer.h if with_lora else ():
        block.attn.c_attn = WithLora(block.attn.c_attn)
    return model


# Each job has its budgets, as shares of its peak.
JOBS = {
    "distilgpt2": (language_model(functools.partial(distilgpt2, False), 50257, 128, 16, is_padded=True), (0.8, 0.52)),
    "LoRA": (language_model(functools.partial(distilgpt2, True), 50257, 128, 8, is_padded=True), (0.75, 0.4)),
    "ResNet-18": (resnet(64, 32, 64), (0.85, 0.55)),
    "LSTM": (lstm(512, 2000, 100, 48), (0.85, 0.5)),
}


def plans_for(job: Job, shares: tuple[float, ...]) -> Iterator[Plan]:
    model, opt = job.start()
    with gradwatch.attach(model, opt) as watch:
        for _ in range(WARM_UP_STEPS):
            job.step(model, opt)
        assert watch._agent
        watch._agent.profile_next(1, ends_job=True)
        job.step(model, opt)
    profile = watch.profile
    assert profile and profile.peak_bytes
    return (plan_for(profile, int(share * profile.peak_bytes)) for share in shares)


def followed(job: Job, plan: Plan) -> Job:
    return functools.reduce(Job.following, (move.lever for move in plan.moves), job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    rows = [["job", "peak", "budget", "plan", "promised", "measured", "fits"]]
    for name in parser.parse_args().models:
        job, shares = JOBS[name]
        for plan in plans_for(job, shares):
            promised, peak = plan.moves[-1].peak_bytes, allocator_peak(followed(job, plan))
            moves = ", ".join(move.lever.kind for move in plan.moves) + ("" if plan.fits else " (none fits)")
            figures = [size(promised), f"{size(peak)} ({peak / promised - 1:+.1%})", str(peak <= plan.budget_bytes)]
            rows.append([name, size(plan.peak_bytes), size(plan.budget_bytes), moves, *figures])
    print(*table(rows, words=(0, 3)), sep="\n")


if __name__ == "__main__":
    main()
