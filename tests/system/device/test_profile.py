"""A step's peak and its advice are right, and leave the user's counter alone."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import gradwatch
from tests.kit import MIB
from tests.memory_kit import found
from tests.system.device.kit import deep, loop_of


def counter(device):
    return device.memory_stats()["allocated_bytes.all.peak"]


def reset(device):
    (torch.cuda if device.name == "cuda" else torch.accelerator).reset_peak_memory_stats(0)


# Where a peak comes from: the allocator's history, torch's profiler as under `gradwatch profile`, or the counters.
RECORDINGS = [pytest.param("history", marks=pytest.mark.cuda), "profiler"]
SOURCES = [*RECORDINGS, "counters"]


@contextlib.contextmanager
def users_history():
    torch.cuda.memory._record_memory_history("all", context=None)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(None)


def measure(device, source, loop, before=lambda: None):
    with gradwatch.attach(loop.model, loop.opt) as watch, contextlib.ExitStack() as switches:
        if source == "counters" and device.name == "cuda":
            switches.enter_context(users_history())
        if source == "profiler" and device.state:
            switches.enter_context(device.switched("reports_blocks"))
        loop.run(3)
        before()
        watch._agent.profile_next(1, ends_job=source == "profiler")
        loop.step()
    return watch.profile


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("resets", [True, False])
def test_the_peak_is_the_allocators(device, source, resets):
    reset(device)
    profile = measure(device, source, deep(device), lambda: resets and reset(device))
    assert profile.peak_bytes == pytest.approx(counter(device), abs=0 if resets else 4096)
    assert (profile.device, profile.peak_phase, profile.peak_is_bound) == (device.first, "backward", False)
    assert bool(profile.levels) == (source != "counters")


@pytest.mark.parametrize("source", RECORDINGS)
def test_a_higher_peak_from_before_is_left_in_the_counter(device, source):
    def spike():
        torch.empty(512 * MIB, dtype=torch.uint8, device=device.name)

    reset(device)
    exact = measure(device, source, deep(device), spike)
    assert exact.peak_bytes < 256 * MIB and counter(device) > 512 * MIB and not exact.peak_is_bound
    bound = measure(device, "counters", deep(device))
    assert exact.peak_bytes < bound.peak_bytes <= counter(device) and bound.peak_is_bound
    assert "peak: at most" in str(bound) and not any(each.saves_bytes for each in bound.advice)


@pytest.mark.parametrize("source", RECORDINGS)
def test_stepping_without_foreach_saves_what_it_promises(device, source):
    def profile(foreach):
        device.free_up()
        return measure(device, source, loop_of(device, [nn.Linear(512, 512) for _ in range(12)], 2, foreach=foreach))

    before, after = profile(True), profile(False)
    assert (before.peak_phase, before.advice[0].kind, before.advice[1].kind) == ("update", "fused_update", "no_foreach")
    assert before.peak_bytes - after.peak_bytes == pytest.approx(before.advice[1].saves_bytes, rel=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "keeps_gradients"), [(16384, False), (8, True)])
def test_the_history_and_the_profiler_give_the_same_advice(device, rows, keeps_gradients):
    def savings(source):
        device.free_up()
        loop = deep(device, rows, foreach=False)
        loop.opt.zero_grad = functools.partial(loop.opt.zero_grad, set_to_none=not keeps_gradients)
        return {advice.kind: advice.saves_bytes or 0 for advice in measure(device, source, loop).advice}

    from_history = savings("history")
    assert from_history == pytest.approx(savings("profiler"), rel=0.02)
    assert keeps_gradients or from_history["checkpoint"] > 32 * MIB


@pytest.mark.parametrize("source", SOURCES)
def test_the_largest_batch_fits_and_half_as_much_again_does_not(device, source):
    with device.room(200 * MIB):
        reset(device)
        largest = measure(device, source, deep(device)).largest_batch
        device.free_up()
        deep(device, largest).run(2)
        with pytest.raises(torch.OutOfMemoryError):
            deep(device, largest * 3 // 2).run(2)


@pytest.mark.parametrize("steps_before", [0, 20])
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_the_post_mortem_names_the_module_that_was_running(device, part, steps_before):
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            torch.empty(wanted["forward"], device=x.device)
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            torch.empty(wanted["backward"], device=gradient.device)
            return gradient

    loop, wanted = deep(device), {"forward": 0, "backward": 0}
    loop.model[5][1].forward = Greedy.apply
    with (
        device.room(128 * MIB),
        pytest.raises(torch.OutOfMemoryError),
        gradwatch.attach(loop.model, loop.opt, sample_every=16) as watch,
    ):
        loop.run(steps_before)
        wanted[part] = 24 * MIB
        loop.step()
    (finding,) = found(watch, "out_of_memory")
    assert f"running: the {part} of `5.1` (GELU)" in finding.notes, finding
    assert "checkpoint the model's layers `{1-6}` (6 blocks), whose activations take" in finding.fix, finding


@pytest.mark.cuda
def test_the_post_mortem_repeats_the_profiles_advice(device):
    loop = deep(device)
    with (
        device.room(128 * MIB),
        pytest.raises(torch.OutOfMemoryError),
        gradwatch.attach(loop.model, loop.opt) as watch,
    ):
        watch.profile_next_step()
        loop.step()
        advice, loop.batch = watch.profile.advice, loop.batch.repeat(4, 1)
        loop.step()
    (finding,) = found(watch, "out_of_memory")
    assert str(advice[0]) in str(finding) and "a batch of up to" in str(finding), finding
