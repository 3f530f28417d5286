"""Holds the profile against independent counts, and its advice against the saving that following it gives.

python -m benchmarks.profile_accuracy
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.plans import Lever
from gradwatch.profiles import Advice
from gradwatch.profiling.advice import LOSS_CHUNKS
from gradwatch.support.wording import size, table

WARM_UP_STEPS = 2


class Residual(nn.Module):
    def __init__(self, inner: int, outer: int) -> None:
        super().__init__()
        stride = outer // inner
        self.conv1, self.norm1 = nn.Conv2d(inner, outer, 3, stride, 1, bias=False), nn.BatchNorm2d(outer)
        self.conv2, self.norm2 = nn.Conv2d(outer, outer, 3, 1, 1, bias=False), nn.BatchNorm2d(outer)
        self.relu = nn.ReLU(inplace=True)
        self.skip = nn.Conv2d(inner, outer, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Any:
        return self.relu(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Lstm(nn.Module):
    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(3))

    def features(self, x: Tensor) -> Any:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)[0]
        return x

    def forward(self, x: Tensor) -> Any:
        return self.head(self.features(x))


@dataclass(frozen=True)
class Job:
    """A way to train a model. `loss` makes a batch of so many rows, and runs the model on it."""

    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, int], Tensor]
    batch: int
    autocast: bool = False
    foreach: bool = False
    # Otherwise just before the backward.
    clears_first: bool = True
    sets_to_none: bool = True
    checkpointed: tuple[str, ...] = ()
    fused: bool = False
    # The loss in chunks, for a job that can take it so.
    chunked_loss: Callable[[nn.Module, int], Tensor] | None = None

    def start(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = self.build().train()
        for name in self.checkpointed:
            block = model.get_submodule(name)
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return model, torch.optim.AdamW(trainable, 1e-4, foreach=self.foreach and not self.fused, fused=self.fused)

    def forward(self, model: nn.Module) -> Tensor:
        with torch.autocast("cpu", enabled=self.autocast):
            return self.loss(model, self.batch)

    def step(self, model: nn.Module, opt: torch.optim.Optimizer) -> None:
        if self.clears_first:
            opt.zero_grad(self.sets_to_none)
        loss = self.forward(model)
        if not self.clears_first:
            opt.zero_grad(self.sets_to_none)
        loss.backward()
        opt.step()

    def following(self, advice: Advice | Lever) -> "Job":
        changes: dict[str, dict[str, Any]] = {
            "checkpoint": {"checkpointed": advice.modules},
            "halve_batch": {"batch": self.batch // 2},
            "batch": {"batch": getattr(advice, "batch_size", None)},
            "loss_in_chunks": {"loss": self.chunked_loss},
            "mixed_precision": {"autocast": True},
            "no_foreach": {"foreach": False},
            "fused_update": {"fused": True},
            "free_gradients": {"clears_first": True, "sets_to_none": True},
        }
        return dataclasses.replace(self, **changes[advice.kind.partition("/")[0]])


def in_chunks(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    def part(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(hidden), targets, reduction="sum")

    chunks = zip(hidden.flatten(0, -2).chunk(LOSS_CHUNKS), targets.flatten().chunk(LOSS_CHUNKS), strict=True)
    return torch.stack([checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks]).sum() / targets.numel()


def language_model(build: Callable[[], nn.Module], words: int, length: int, batch: int, is_padded: bool = False) -> Job:
    def inputs(rows: int) -> tuple[dict[str, Any], Tensor]:
        tokens = torch.randint(words, (rows, length))
        mask = torch.arange(length) < torch.linspace(length // 2, length, rows)[:, None] if is_padded else None
        labels = tokens if mask is None else tokens.masked_fill(~mask, -100)
        return {"input_ids": tokens, "attention_mask": mask, "use_cache": False}, labels

    def loss(model: nn.Module, rows: int) -> Any:
        given, labels = inputs(rows)
        return model(**given, labels=labels).loss

    def chunked_loss(model: Any, rows: int) -> Tensor:
        given, labels = inputs(rows)
        return in_chunks(model.lm_head, model.base_model(**given)[0], labels.roll(-1, 1))

    return Job(build, loss, batch, chunked_loss=chunked_loss)


def resnet(width: int, side: int, batch: int) -> Job:
    def loss(model: nn.Module, rows: int) -> Tensor:
        return nn.functional.cross_entropy(model(torch.randn(rows, 3, side, side)), torch.randint(10, (rows,)))

    return Job(functools.partial(ResNet, width), loss, batch)


def lstm(width: int, words: int, length: int, batch: int) -> Job:
    def loss(model: nn.Module, rows: int) -> Tensor:
        tokens = torch.randint(words, (rows, length))
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    def chunked_loss(model: Any, rows: int) -> Tensor:
        tokens = torch.randint(words, (rows, length))
        return in_chunks(model.head, model.features(tokens), tokens)

    return Job(functools.partial(Lstm, width, words), loss, batch, chunked_loss=chunked_loss)


def profile_of(job: Job) -> gradwatch.Profile:
    model, opt = job.start()
    with gradwatch.attach(model, opt) as watch:
        for _ in range(WARM_UP_STEPS):
            job.step(model, opt)
        watch.profile_next_step()
        job.step(model, opt)
    assert watch.profile
    return watch.profile


def saved_by_hooks(job: Job) -> Counter[str]:
    """Bytes by the module that was running when autograd saved them, each storage once."""
    model, _ = job.start()
    running, totals = ["(outside)"], Counter[str]()
    seen = {each.untyped_storage().data_ptr(): each for each in (*model.parameters(), *model.buffers())}

    def pack(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen[storage.data_ptr()] = tensor.detach()
            totals[running[-1]] += storage.nbytes()
        return tensor.detach()

    def leave(*_: object) -> None:
        running.pop()

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name or "(model)"))
        module.register_forward_hook(leave)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        job.forward(model)
    return totals


def allocator_peak(job: Job) -> int:
    """Of the last step, in a job that torch's profiler follows from its first tensor on."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        model, opt = job.start()
        for _ in range(WARM_UP_STEPS):
            job.step(model, opt)
        with torch.profiler.record_function("last"):
            job.step(model, opt)
    results: Any = profiler.profiler and profiler.profiler.kineto_results
    live, level, peak = dict[int, int](), 0, 0
    for event in sorted(_descend(results.experimental_event_tree()), key=lambda event: event.start_time_ns):
        if event.name == "[memory]":
            address, amount = event.extra_fields.ptr, max(event.extra_fields.alloc_size, 0)
            level, live[address] = level + amount - live.get(address, 0), amount
        peak = level if event.name == "last" else max(peak, level)
    return peak


def _descend(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _descend(event.children)


def module_error(job: Job, profile: gradwatch.Profile) -> float:
    """The largest over the modules, as a share of that module's saved bytes."""
    true, told = saved_by_hooks(job), Counter({each.name: each.saved_bytes or 0 for each in profile.modules})
    return max(abs(told[name] - true[name]) / max(true[name], 1) for name in {*true, *told})


def main() -> None:
    import transformers

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
    distilgpt2 = language_model(lambda: load().apply(own_memory), 50257, 128, 8)
    models = {"distilgpt2": distilgpt2, "ResNet-18": resnet(64, 32, 64), "LSTM": lstm(512, 2000, 100, 48)}
    counts, promises = (
        [["job", "peak", "in", "off by", "worst module off by"]],
        [["job", "advice", "promised", "saved"]],
    )
    for name, job in variants(models):
        profile, peak = profile_of(job), allocator_peak(job)
        off = f"{(profile.peak_bytes or 0) / peak - 1:+.3%}"
        counts.append([name, size(peak), str(profile.peak_phase), off, f"{module_error(job, profile):.3%}"])
        for advice in profile.advice:
            if promise := advice.saves_bytes:
                saved = peak - allocator_peak(job.following(advice))
                promises.append([name, advice.kind, size(promise), f"{size(saved)} ({saved / promise - 1:+.1%})"])
    print(*table(counts), "", *table(promises), sep="\n")


def variants(models: dict[str, Job]) -> Iterator[tuple[str, Job]]:
    """Each piece of advice applies to some of these."""
    for name, job in models.items():
        yield name, job
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            yield f"{name}, autocast", dataclasses.replace(job, autocast=True)
        else:
            print(f"{name} under autocast is left out: it would take hours on a processor without bfloat16")
        yield f"{name}, gradients zeroed", dataclasses.replace(job, sets_to_none=False)
        yield f"{name}, foreach, batch of 2", dataclasses.replace(job, foreach=True, batch=2)


def own_memory(module: nn.Module) -> None:
    """Loaded weights may be mapped from their file, where the allocator does not count them."""
    for parameter in module.parameters(recurse=False):
        parameter.data = parameter.data.clone()


if __name__ == "__main__":
    main()
