"""What gradwatch says of the device is what torch and the driver say."""

import pytest
import torch

import gradwatch
from tests.memory_kit import Loop, run_script, scrape
from tests.support import wait_for

GiB = 2**30


def test_figures_equal_torchs():
    loop = Loop("cuda")
    with gradwatch.attach(loop.model, loop.opt, sample_every=1) as watch:
        loop.run(5)
        loop.loss().backward()
        loop.opt.step()
        stats, record, series = torch.cuda.memory_stats(0), watch.latest, scrape(watch, device="cuda:0")
    expected = {
        "allocated_bytes": stats["allocated_bytes.all.current"],
        "reserved_bytes": stats["reserved_bytes.all.current"],
        "active_bytes": stats["active_bytes.all.current"],
        "requested_bytes": stats["requested_bytes.all.current"],
        "peak_bytes": stats["allocated_bytes.all.peak"],
        "segments": stats["segment.all.current"],
    }
    assert {name: getattr(record.devices[0], name) for name in expected} == expected
    assert {name: series[f"cuda_{name}"] for name in expected} == expected
    assert (record.devices[0].retries, record.devices[0].ooms) == (stats["num_alloc_retries"], stats["num_ooms"])
    uses = {use.category: use.bytes for use in record.memory if use.device == "cuda:0"}
    weights = sum(parameter.nbytes for parameter in loop.model.parameters())
    assert (uses["parameters"], uses["gradients"], uses["optimizer"]) == (weights, weights, 2 * weights)
    assert uses["activations"] > 0


def test_pinned_memory_is_seen():
    loop, pinned = Loop("cuda"), torch.empty(2**24, pin_memory=True)
    with gradwatch.attach(loop.model, loop.opt) as watch:
        loop.run(2)
        assert watch.latest.pinned_bytes >= pinned.nbytes


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators(setting):
    source = """
        import torch, gradwatch
        from tests.memory_kit import Loop

        loop = Loop("cuda")
        watch = gradwatch.attach(loop.model, loop.opt)
        loop.run(40)
        loop.loss().backward()
        loop.opt.step()
        (memory,) = watch.latest.devices
        assert memory.allocated_bytes == torch.cuda.memory_allocated() > 0, memory
        assert (memory.retries is None) == (torch.cuda.get_allocator_backend() != "native"), memory
        assert not watch.findings
    """
    result = run_script(source, PYTORCH_CUDA_ALLOC_CONF=setting)
    assert result.returncode == 0, result.stderr


def test_nvml_finds_the_device_that_we_fill():
    """With several GPUs it is the last, which tells a match by UUID from the first that NVML lists."""
    device = f"cuda:{torch.cuda.device_count() - 1}"
    loop = Loop(device)
    torch.cuda.empty_cache()
    with gradwatch.attach(loop.model, loop.opt) as watch:
        loop.run(5)
        before = wait_for(lambda: scrape(watch, device=device).get("gpu_memory_used_bytes"), 20)
        block = torch.ones(2 * GiB, dtype=torch.uint8, device=device)
        wait_for(lambda: scrape(watch, device=device)["gpu_memory_used_bytes"] > before + 0.9 * block.nbytes, 20)
        series = scrape(watch, device=device)
    total = torch.cuda.get_device_properties(device).total_memory
    assert series["gpu_memory_capacity_bytes"] == pytest.approx(total, rel=0.1)


def test_no_context_is_made_where_the_job_has_none():
    source = """
        import torch, gradwatch
        from tests.memory_kit import Loop

        loop = Loop()
        with gradwatch.attach(loop.model) as watch:
            loop.model(loop.batch)
        assert not torch.cuda.is_initialized()

        last = torch.cuda.device_count() - 1
        torch.cuda.set_device(last)
        loop = Loop(f"cuda:{last}")
        with gradwatch.attach(loop.model, loop.opt) as watch:
            loop.run(40)
            assert [memory.device for memory in watch.latest.devices] == [f"cuda:{last}"]
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(last)))
    """
    result = run_script(source)
    assert result.returncode == 0, result.stderr
