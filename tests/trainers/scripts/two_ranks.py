"""Trains with each strategy unwatched and then watched, and leaves what happened in rankN.json."""

import datetime
import json
from pathlib import Path

import torch.distributed as dist
from strategies import STRATEGIES
from weights import digest

import gradwatch


def play(strategy, watched):
    watches = []
    before = dist.group.WORLD._get_sequence_number_for_group()
    model = strategy(lambda *given: watched and watches.append(gradwatch.attach(*given, sample_every=1)))
    for watch in watches:
        watch.detach()
    return {
        "weights": digest(model),
        "collectives": dist.group.WORLD._get_sequence_number_for_group() - before,
        "steps": [watch.latest and watch.latest.step for watch in watches],
        "findings": [str(finding) for watch in watches for finding in watch.findings],
    }


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
results = {strategy.__name__: [play(strategy, False), play(strategy, True)] for strategy in STRATEGIES}
Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
