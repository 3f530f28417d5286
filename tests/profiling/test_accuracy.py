"""Small forms of the three networks in benchmarks/profile_accuracy.py, against counts that gradwatch has no part in."""

import dataclasses

import pytest
import torch
from torch import nn

from benchmarks import profile_accuracy as bench
from gradwatch.read import graph
from tests.support import needs_saved_tensors


def gpt():
    import transformers

    sizes = {"vocab_size": 1000, "n_positions": 64, "n_embd": 96, "n_layer": 3, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


MODELS = {"gpt": bench.language_model(gpt, 1000, 48, 12), "resnet": bench.resnet(16, 32, 12)}
MODELS["lstm"] = bench.lstm(128, 300, 40, 12)
JOBS = dict(bench.variants(MODELS))
JOBS["resnet, gradients cleared late"] = dataclasses.replace(MODELS["resnet"], clears_first=False, batch=6)
# Of the batch's size, like the table of positions.
JOBS["gpt, 64 tokens"] = bench.language_model(gpt, 1000, 16, 4)
WITH_NUMBERS = {
    **{name: {"checkpoint", "halve_batch"} for model in MODELS for name in (model, f"{model}, autocast")},
    **{f"{model}, gradients zeroed": {"free_gradients"} for model in MODELS},
    "resnet, gradients cleared late": {"free_gradients"},
    "resnet, foreach, batch of 2": {"no_foreach"},
}


@pytest.mark.parametrize("name", JOBS)
def test_the_figures_are_right_and_the_advice_keeps_its_promise(name):
    job = JOBS[name]
    if job.autocast and not torch.ops.mkldnn._is_mkldnn_bf16_supported() and name.startswith("lstm"):
        job = dataclasses.replace(job, autocast=False)  # this CPU has no such kernel
    profile, peak = bench.profile_of(job), bench.allocator_peak(job)
    assert profile.peak_bytes == pytest.approx(peak, rel=0.001)
    assert profile.peak_bytes == max(phase.peak_bytes for phase in profile.phases) == max(n for _, n in profile.levels)
    if not graph.READS_SAVED:
        return
    assert bench.module_error(job, profile) < 0.01
    kinds = {each.kind for each in profile.advice}
    assert not kinds & {"mixed_precision" * job.autocast, "no_foreach" * (not job.foreach)}
    assert "free_gradients" not in kinds or not (job.clears_first and job.sets_to_none)
    promises = [each.saves_bytes for each in profile.advice if each.saves_bytes]
    assert promises == sorted(promises, reverse=True)
    expected = WITH_NUMBERS.get(name, set())
    # Where no kernel for bfloat16 exists, torch's own takes scratch space of no known size. So do some builds' LSTMs.
    if job.autocast:
        expected = expected - {"halve_batch"}
    elif name == "lstm":
        assert "halve_batch" in kinds
        expected = expected - {"halve_batch"}
    assert {each.kind for each in profile.advice if each.saves_bytes} >= expected
    for advice in (each for each in profile.advice if each.kind not in ("largest_batch", "data", "smaller_state")):
        if advice.saves_bytes:
            assert peak - bench.allocator_peak(job.following(advice)) == pytest.approx(advice.saves_bytes, rel=0.1)
        elif name in ("gpt", "resnet"):
            assert bench.allocator_peak(job.following(advice)) < peak


def test_without_kernels_that_take_scratch_space_the_peak_is_that_of_torchs_memtracker():
    tracker = pytest.importorskip("torch.distributed._tools.mem_tracker").MemTracker()
    job = MODELS["gpt"]
    model, opt = job.start()
    job.step(model, opt)
    opt.zero_grad()
    tracker.track_external(model, opt)
    with tracker:
        job.step(model, opt)
    expected = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert bench.profile_of(job).peak_bytes == pytest.approx(expected, rel=0.02)


def test_the_largest_batch_fits_and_leaves_little_room(monkeypatch):
    needs_saved_tensors()
    job, room = MODELS["gpt"], 120 * 2**20
    monkeypatch.setattr("gradwatch.memory.readings.Memory.limit", lambda *_: (room, 0))
    largest = bench.profile_of(job).largest_batch
    assert 0.8 * room < bench.allocator_peak(dataclasses.replace(job, batch=largest)) <= room


def rows_of(build, loss, batch=256):
    return bench.Job(build, lambda model, rows: loss(model(torch.randn(rows, 32))), batch)


def test_a_batch_by_batch_matrix_is_taken_to_grow_with_the_square(monkeypatch):
    needs_saved_tensors()
    job, room = rows_of(lambda: nn.Linear(32, 32), lambda z: (z @ z.T).log_softmax(1).trace()), 40 * 2**20
    monkeypatch.setattr("gradwatch.memory.readings.Memory.limit", lambda *_: (room, 0))
    largest = bench.profile_of(job).largest_batch
    assert 0.6 * room < bench.allocator_peak(dataclasses.replace(job, batch=largest)) <= room


@pytest.mark.parametrize("in_place", [True, False])
def test_a_block_that_writes_to_its_input_is_not_to_be_checkpointed(in_place):
    needs_saved_tensors()

    def build():
        parts = ([nn.ReLU(in_place), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)] for _ in range(4))
        return nn.Sequential(nn.Linear(32, 32), *(nn.Sequential(*each) for each in parts))

    advice = bench.profile_of(rows_of(build, torch.sum, 1000)).advice
    assert any(each.modules == ("1", "2", "3", "4") for each in advice) != in_place
