"""A watched loop beside a faked GPU: its series, its forecast and the fragmentation rule."""

import mmap

import pytest
import torch

import gradwatch
from tests.memory.fake_cuda import GiB, MiB
from tests.memory.loops import Loop, found, scrape
from tests.support import needs_cuda_function, wait_for


@pytest.fixture
def loop(cuda, driver):
    # Until a test says otherwise, nothing but the allocator uses the device.
    driver.set(used_bytes=0)
    return Loop()


@pytest.fixture
def watch(loop):
    with gradwatch.attach(loop.model, loop.opt) as watch:
        yield watch


def test_every_record_and_scrape_has_the_devices_figures(cuda, loop, watch):
    needs_cuda_function("host_memory_stats_as_nested_dict")
    for step in range(1, 40):
        cuda.gpus[1].use(GiB + step % 3 * MiB, peak=3 * GiB)
        loop.step()
        assert [memory.allocated_bytes for memory in watch.latest.devices] == [torch.cuda.memory_allocated(1)]
    series = wait_for(lambda: "gpu_power_watts" in (series := scrape(watch, device="cuda:1")) and series)
    assert (series["cuda_allocated_bytes"], series["cuda_reserved_bytes"]) == (GiB, 3 * GiB)
    assert (series["gpu_temperature_celsius"], series["gpu_utilization_ratio"]) == (60, 0.9)
    assert scrape(watch)["host_pinned_bytes"] == 64 * MiB
    assert scrape(watch, device="cuda:0") == {}
    assert not watch.findings


def test_a_broken_driver_costs_only_its_own_series(cuda, driver, loop, watch):
    driver.set(init_error=9)
    cuda.gpus[0].use(GiB)
    loop.run(3)
    wait_for(lambda: scrape(watch, probe="nvml") == {"probe_up": 0})
    series = scrape(watch, device="cuda:0")
    assert series["cuda_allocated_bytes"] == GiB
    assert not [name for name in series if name.startswith("gpu_")]


def test_a_pluggable_allocator_turns_the_probe_off(cuda, loop, watch):
    cuda.backend = "pluggable"
    loop.run(3)
    assert scrape(watch, probe="cuda") == {"probe_up": 0}
    assert watch.latest.devices == ()
    assert watch.latest.host.used_bytes > 0


def test_the_drivers_own_reserve_is_taken_off_the_limit_once(cuda, driver, loop, watch):
    driver.set(total_bytes=81 * GiB, used_bytes=(1 + 10 + 30) * GiB)
    cuda.gpus[0].use(10 * GiB)
    wait_for(lambda: loop.run(1) or watch.latest.devices[0].limit_bytes != 80 * GiB)
    assert watch.latest.devices[0].limit_bytes == 50 * GiB


@pytest.mark.parametrize("resets", [False, True], ids=["peak kept", "peak reset"])
def test_a_leak_is_forecast_escalates_and_resolves(cuda, loop, watch, resets):
    """The peak meets 80 GiB in step 500."""
    levels = {}
    for step in range(1, 400):
        floor = 10 * GiB + step * GiB / 10
        cuda.gpus[0].use(floor, peak=floor + 20 * GiB)
        loop.step()
        if resets:
            torch.cuda.reset_peak_memory_stats(0)
        for finding in found(watch, "memory_exhaustion"):
            levels.setdefault(finding.severity, (step, finding.message))
    step, message = levels["warning"]
    assert step <= 250 < levels["critical"][0]
    assert f"memory on cuda:0 runs out in about {500 - step} steps" in message
    series = scrape(watch, device="cuda:0")
    assert series["memory_growth_per_step_bytes"] == pytest.approx(GiB / 10, rel=0.01)
    assert series["memory_time_left_seconds"] > 0

    cuda.gpus[0].use(10 * GiB)
    loop.run(2)
    (finding,) = found(watch, "memory_exhaustion")
    assert finding.resolved_step is not None
    assert "memory_time_left_seconds" not in scrape(watch, device="cuda:0")


def test_a_buffer_that_fills_and_stops_is_quiet(cuda, loop, watch):
    for step in range(400):
        floor = 10 * GiB + min(step, 120) * GiB / 10
        cuda.gpus[0].use(floor, peak=floor + (45 if step % 100 == 99 and step > 120 else 20) * GiB)
        loop.step()
    assert not found(watch, "memory_exhaustion")
    assert "memory_time_left_seconds" not in scrape(watch, device="cuda:0")


@pytest.mark.parametrize("device_grows", [True, False])
def test_device_growth_sets_off_the_holder_search(cuda, loop, watch, device_grows):
    """The tensors lie in pages that are never written, so no figure of the host gives them away."""
    features = []
    for step in range(200):
        features.append(torch.frombuffer(mmap.mmap(-1, 8 * MiB), dtype=torch.uint8))
        cuda.gpus[0].use(GiB + 8 * MiB * step * device_grows)
        loop.step()
    assert [finding.subject for finding in found(watch, "tensor_leak")] == ["features"] * device_grows


def retry(cuda, loop, steps, every, peak, ooms=0):
    for step in range(steps):
        cuda.gpus[0].use(10 * GiB, peak=peak * GiB, reserved=max(peak, 45) * GiB)
        if step % every == 0:
            cuda.gpus[0].retries += 1
            cuda.gpus[0].ooms += ooms
        loop.step()


@pytest.mark.parametrize(
    ("peak", "setting", "cause", "advice"),
    [
        (40, "", "its cache is full, not the GPU", "expandable_segments:True"),
        (40, "expandable_segments:True", "its cache is full, not the GPU", "already on"),
        (77, "", "the GPU is full", "smaller batch"),
    ],
)
def test_retries_are_blamed_on_the_cache_or_the_gpu(cuda, loop, watch, monkeypatch, peak, setting, cause, advice):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    retry(cuda, loop, 60, every=5, peak=peak)
    (finding,) = watch.findings
    assert (finding.kind, finding.severity, finding.subject) == ("fragmentation", "warning", "cuda:0")
    assert cause in finding.message
    assert advice in finding.fix
    loop.run(410)
    assert watch.findings[0].resolved_step is not None


def test_retries_beside_a_neighbour_are_blamed_on_it(cuda, driver, loop, watch):
    driver.set(used_bytes=79 * GiB)
    cuda.gpus[0].use(10 * GiB, peak=44 * GiB, reserved=45 * GiB)
    wait_for(lambda: loop.run(1) or watch.latest.devices[0].limit_bytes == 46 * GiB)
    retry(cuda, loop, 60, every=5, peak=44)
    (finding,) = found(watch, "fragmentation")
    assert "the GPU is full" in finding.message
    assert "what else uses this GPU" in finding.fix


@pytest.mark.parametrize(
    ("steps", "every", "ooms"), [(5, 1, 0), (500, 100, 0), (60, 5, 1)], ids=["warm-up", "rare", "caught errors"]
)
def test_harmless_retries_are_quiet(cuda, loop, watch, steps, every, ooms):
    retry(cuda, loop, steps, every, peak=40, ooms=ooms)
    cuda.gpus[0].retries = 0
    loop.run(20)
    assert not watch.findings
