import pytest

import gradwatch
from tests.memory_kit import Loop, found
from tests.standins.fake_cuda import GiB
from tests.support import wait_for


@pytest.fixture
def loop(cuda, driver):
    # Until a test says otherwise, nothing but the allocator uses the device.
    driver.set(used_bytes=0)
    return Loop()


@pytest.fixture
def watch(loop):
    with gradwatch.attach(loop.model, loop.opt) as watch:
        yield watch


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
    monkeypatch.setattr("torch._C._accelerator_getAllocatorSettings", lambda: setting, raising=False)
    retry(cuda, loop, 60, every=5, peak=peak)
    (finding,) = watch.findings
    assert (finding.kind, finding.severity, finding.subject) == ("fragmentation", "warning", "cuda:0")
    assert cause in finding.message
    assert advice in finding.fix
    loop.run(410)
    assert watch.findings[0].resolved_step is not None


def test_a_driver_that_will_not_confirm_the_setting_costs_no_finding(cuda, loop, watch, monkeypatch):
    def refuse():
        raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr("torch._C._cuda_isHistoryEnabled", refuse)
    retry(cuda, loop, 60, every=5, peak=40)
    (finding,) = found(watch, "fragmentation")
    assert "expandable_segments:True" in finding.fix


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
