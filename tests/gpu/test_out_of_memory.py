"""Real out-of-memory errors. A cap of 2 GiB makes them quick, and spares whoever shares the GPU."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.cuda import _memory_viz

import gradwatch
from tests.memory_kit import Loop, found, run_script, saved_logs


def test_a_leak_is_forecast_and_its_end_explained():
    source = """
        import atexit, torch, gradwatch
        from tests.memory_kit import Loop

        def allocations():
            return torch.cuda.memory_stats()["allocation.all.allocated"]

        # Registered first, so it runs after the post-mortem.
        atexit.register(lambda: print("allocated since:", allocations() - at_the_error))
        torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.get_device_properties(0).total_memory)
        loop = Loop("cuda")
        gradwatch.attach(loop.model, loop.opt)
        features = []
        try:
            for step in range(1000):
                loop.step()
                features.append(torch.ones(2**20, device="cuda"))
        finally:
            at_the_error = allocations()
    """
    result = run_script(source, GRADWATCH_OOM_SNAPSHOT="1")
    assert result.returncode == 1
    assert "OutOfMemoryError: CUDA out of memory" in result.stderr
    assert "allocated since: 0" in result.stdout
    forecast, _, post_mortem = result.stderr.partition("critical[out_of_memory]")
    assert "[memory_exhaustion]" in forecast
    for text in ("cuda:0 ran out on a request for", "largest holders: `features`", "trend: up 4.0 MiB a step"):
        assert text in post_mortem, result.stderr
    assert "cuda:0 ran out" in saved_logs()
    (path,) = Path().rglob("*-oom.pickle")
    snapshot = pickle.loads(path.read_bytes())
    assert 0 < len(snapshot["device_traces"][0]) <= 5000
    assert "total_allocated" in _memory_viz.segsum(snapshot)


def test_an_error_that_is_survived_is_only_counted():
    loop = Loop("cuda")
    with gradwatch.attach(loop.model, loop.opt) as watch:
        loop.run(10)
        before = watch.latest.devices[0].ooms
        with pytest.raises(torch.OutOfMemoryError):
            loop.model(loop.batch[:1].expand(2**34, 16))
        loop.run(10)
        assert watch.latest.devices[0].ooms > before
    assert not found(watch, "out_of_memory")
