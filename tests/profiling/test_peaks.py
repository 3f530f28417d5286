"""`profile_next_step()`: the peak of each phase, and that measuring it disturbs nothing."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import gradwatch
from gradwatch.patches import hooks
from tests.kit import MIB, loss_of, mlp, replace_units, step, train
from tests.support import wait_for


@pytest.fixture(autouse=True)
def profiler_is_left_off():
    entry = torch.autograd.profiler._enable_profiler
    yield
    assert not torch.autograd._profiler_enabled() and torch.autograd.profiler._enable_profiler is entry


def spike(*_):
    torch.empty(8 * MIB, dtype=torch.uint8)


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "update"])
def test_a_spike_is_put_in_its_phase(watched, phase):
    model, opt, watch = watched
    hook_on = {"forward": model.act.register_forward_hook, "backward": model.body.bias.register_hook}
    hook_on.get(phase, opt.register_step_pre_hook if phase == "update" else id)(spike)
    train(model, opt, 20)
    watch.profile_next_step()
    if phase == "data":
        spike()
    step(model, opt)
    profile = watch.profile
    assert (profile.step, profile.peak_phase, profile.peak_is_bound) == (21, phase, False)
    assert [each.peak_bytes // MIB for each in profile.phases] == [8 * (each.name == phase) for each in profile.phases]


def test_the_last_steps_output_counts_while_it_lives_and_a_data_set_does_not(watched):
    model, opt, watch = watched
    data, kept = torch.empty(64 * MIB, dtype=torch.uint8), torch.empty(8 * MIB, dtype=torch.uint8)
    step(model, opt)
    watch.profile_next_step()
    loss = loss_of(model)
    del kept
    loss.backward()
    opt.step()
    assert [each.peak_bytes // MIB for each in watch.profile.phases] == [8, 8, 0, 0] and len(data)


def test_the_peaks_stay_until_the_model_changes(watched):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    step(model, opt)
    peak = watch.profile.peak_bytes
    step(model, opt)
    assert (watch.profile.step, watch.profile.peak_step, watch.profile.peak_bytes) == (3, 2, peak)
    replace_units(model, [0, 1])
    watch.resync()
    step(model, opt)
    assert watch.profile.peak_bytes is None


def test_a_request_in_the_middle_of_a_step_is_for_the_next(watched):
    model, opt, watch = watched
    loss_of(model).backward()
    watch.profile_next_step()
    opt.step()
    assert watch.profile.peak_bytes is None
    step(model, opt)
    assert watch.profile.peak_bytes


@pytest.mark.parametrize("compiled", [False, True])
def test_training_stays_the_same_to_the_bit(compiled):
    def weights(profiled):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = torch.nn.Sequential(mlp(), torch.nn.Dropout(0.1), torch.nn.Softplus())
        call = torch.compile(model, backend=lambda graph, _: graphs.append(0) or graph) if compiled else model
        opt, graphs = torch.optim.Adam(model.parameters()), []
        watch = gradwatch.attach(model, opt) if profiled else None
        for _ in range(6):
            profiled and watch.profile_next_step()
            opt.zero_grad()
            # Under a dispatch mode, torch takes another formula for the gradient of a product.
            (call(torch.randn(16, 6)) + 0.5).prod().backward()
            opt.step()
        assert not profiled or watch.profile.peak_bytes
        return [each.tolist() for each in model.parameters()], graphs

    assert weights(True) == weights(False)


def test_nothing_is_kept_alive():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt)
    train(model, opt, 2)
    watch.profile_next_step()
    gc.disable()
    try:
        loss = step(model, opt)
        references = [weakref.ref(each.untyped_storage()) for each in (loss, model.body.weight, model.body.weight.grad)]
        del loss, model, opt
        assert watch.profile.peak_bytes and [each() for each in references] == [None] * 3
    finally:
        gc.enable()


def operators(profiler):
    return sum(event.name == "aten::tanh" for event in profiler.events())


def test_inside_the_users_profiler_it_says_that_it_cannot_run(watched, caplog):
    model, opt, watch = watched
    with torch.profiler.profile() as profiler:
        watch.profile_next_step()
        train(model, opt, 2)
    assert operators(profiler) == 2 and watch.profile.peak_bytes is None
    assert "the peak was not measured, as torch's profiler is in use" in caplog.text


def test_it_gives_way_to_a_profiler_that_starts_later_and_then_tries_again(watched):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    with torch.profiler.profile() as profiler:
        loss_of(model).backward()
    opt.step()
    assert operators(profiler) == 1 and "profiler is in use" in watch.profile.notes[-1]
    watch.profile_next_step()
    loss = loss_of(model)
    with torch.profiler.profile():
        loss.backward()
    opt.step()
    assert "started during the step" in watch.profile.notes[-1]
    step(model, opt)
    assert watch.profile.peak_bytes


def test_a_request_that_no_step_follows_stops_recording_by_itself(watched):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    assert torch.autograd._profiler_enabled()
    wait_for(lambda: not torch.autograd._profiler_enabled())
    step(model, opt)
    assert watch.profile.peak_bytes and watch.profile.phases[0].peak_bytes is None


def test_a_long_validation_is_recorded_only_at_first(watched):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    with torch.no_grad():
        for _ in range(20):
            loss_of(model.eval(), rows=MIB // 8)
    assert not torch.autograd._profiler_enabled()
    step(model.train(), opt)
    peaks = {peak.stage: peak.bytes for peak in watch.profile.stages}
    assert peaks["train"] < MIB < peaks["evaluate"] == watch.profile.peak_bytes
    assert "only the start of a long evaluation" in watch.profile.notes[-1]


@pytest.mark.parametrize("more", [{}, {"acc_events": True}] if torch.__version__ >= "2.5" else [{}])
def test_a_profiler_on_a_schedule_gets_every_trace(watched, more):
    model, opt, watch = watched
    traces, schedule = [], torch.profiler.schedule(wait=2, warmup=1, active=2)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda each: traces.append(operators(each)), **more
    ) as theirs:
        for _ in range(10):
            watch.profile_next_step()
            step(model, opt)
            theirs.step()
    watch.detach()
    assert traces == [2, 4 if more or torch.__version__ < "2.5" else 2]


def test_it_does_not_start_inside_a_range_that_an_earlier_profiler_saw_begin(watched):
    model, opt, watch = watched
    with torch.profiler.profile() as profiler:
        (open_range := torch.profiler.record_function("epoch")).__enter__()
    watch.profile_next_step()
    step(model, opt)
    open_range.__exit__(None, None, None)
    assert profiler and "profiler is in use" in watch.profile.notes[-1]


class AsksTheProfiler(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.autograd._profiler_enabled()


def test_a_forked_worker_does_not_inherit_the_profiler(watched):
    model, opt, watch = watched
    step(model, opt)
    watch.profile_next_step()
    for is_enabled in DataLoader(AsksTheProfiler(), num_workers=1, multiprocessing_context="fork"):
        assert not is_enabled
        step(model, opt)
        assert watch.profile.peak_bytes


def test_a_step_that_never_ends_is_not_recorded_for_ever(watched):
    model, _, watch = watched
    watch.profile_next_step()
    with torch.no_grad():
        for _ in range(2100):
            loss_of(model)
    assert not torch.autograd._profiler_enabled()


def test_another_thread_may_ask_and_may_detach(watched):
    model, opt, watch = watched
    step(model, opt)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch.profile_next_step).result()
        step(model, opt)
        assert watch.profile.peak_bytes
        watch.profile_next_step()
        pool.submit(watch.detach).result()
    step(model, opt)
    assert not hooks.watchers.all
    with pytest.raises(RuntimeError, match="has been detached"):
        watch.profile_next_step()


def test_a_request_before_training_starts_on_another_thread(watched):
    model, opt, watch = watched
    watch.profile_next_step()
    trainer = threading.Thread(target=train, args=(model, opt, 2))
    trainer.start()
    trainer.join()
    assert watch.profile.peak_bytes
