"""`watch.peak` and the profile's stages against the kernel, in processes of their own, and under the real Trainer."""

import json
import re

import pytest

from tests.kit import MIB
from tests.system.forks import forked
from tests.system.scripts import GRADWATCH, RUN, write

LOOP = """
    import dataclasses, io, json, sys, torch, gradwatch

    model = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
    opt = torch.optim.AdamW(model.parameters())
    watch = gradwatch.attach(model, opt)
    for step in range(1, 401):
        now = sys.argv[1] if step == 333 else None
        opt.zero_grad()
        model.train()(torch.ones(50_000 if now == "train" else 8, 32)).mean().backward()
        opt.step()
        if now == "evaluate":
            with torch.no_grad():
                model.eval()(torch.ones(50_000, 32))
        if now == "other":
            torch.save(torch.ones(2**25), io.BytesIO())
    print(json.dumps(dataclasses.asdict(watch.peak)))
    print(open("/proc/self/status").read())
"""
TRAINER = """
    import sys, torch, transformers as hf

    def kernel(name):
        return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(name))

    class Sampling(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if way == "generate" and state.global_step == 3:
                model.eval().generate(torch.ones(512, 48, dtype=torch.long), max_new_tokens=6, pad_token_id=0)

    def rows(lengths):
        return [{"input_ids": (tokens := torch.arange(length) % 99), "labels": tokens} for length in lengths]

    way = sys.argv[1]
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=8000, n_positions=2048, n_embd=128, n_layer=2, n_head=2))
    options = {"eval_strategy": "steps", "eval_steps": 3} if way == "evaluate" else {}
    arguments = hf.TrainingArguments(
        "out", max_steps=5, per_device_train_batch_size=1, save_strategy="no", report_to=[], use_cpu=True, **options
    )
    lengths = [8, 9, 2000 if way == "lengths" else 8, 8, 8]
    metrics = lambda _: {"one": 1}
    trainer = hf.Trainer(
        model, arguments, train_dataset=rows(lengths), eval_dataset=rows([64] * 64), compute_metrics=metrics
    )
    trainer.add_callback(Sampling())
    before = kernel("VmRSS")
    trainer.train()
    print("kernel", before, kernel("VmHWM"), file=sys.stderr)
"""


@pytest.mark.parametrize(("stage", "line"), [("train", ":10"), ("evaluate", ":14"), ("other", None)])
def test_the_peak_is_the_kernels_with_its_stage_step_and_line(stage, line):
    first, _, status = forked(write("train.py", LOOP), stage).stdout.partition("\n")
    peak = json.loads(first)
    assert peak["bytes"] == pytest.approx(1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]), rel=0.02)
    assert (peak["stage"], peak["step"], peak["location"]) == (stage, 333, line and f"train.py{line}")


@pytest.mark.parametrize(("way", "stage"), [("evaluate", "evaluate"), ("generate", "evaluate"), ("lengths", "train")])
def test_under_the_trainer_the_peak_is_the_kernels_and_the_profile_leads_with_its_stage(way, stage):
    pytest.importorskip("transformers")
    done = forked(*RUN, "--log-dir", "logs", write("train.py", TRAINER), way)
    highest = int(re.search(r"kernel \d+ (\d+)", done.stderr)[1])
    peak = json.loads(forked(*GRADWATCH, "report", "logs", "--json").stdout)["watches"][0]["peak"]
    assert (peak["stage"], peak["bytes"]) == (stage, pytest.approx(highest, rel=0.02))
    assert "memory at most: " in done.stderr
    profile = json.loads(forked(*GRADWATCH, "profile", "--json", "train.py", way).stdout)
    assert profile["stages"][0]["stage"] == stage and profile["peak_bytes"] > 150 * MIB
    assert "batches vary in shape" in str(profile["notes"])
    assert (way == "lengths") == ("no evaluation" in str(profile))
    assert way != "evaluate" or "preprocess_logits_for_metrics" in str(profile["advice"])
