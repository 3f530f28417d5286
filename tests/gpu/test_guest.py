"""Watching leaves training on a GPU as it was."""

import contextlib

import pytest
import torch

import gradwatch
from tests.kit import operators_run
from tests.memory_kit import Loop


def test_ordinary_steps_never_wait_for_the_device():
    """A read is an operator. The sync debug mode cannot show one, since gradwatch reads nothing while it is on."""
    loop = Loop("cuda")
    loop.run(2)
    bare = operators_run(lambda: loop.run(20))
    with gradwatch.attach(loop.model, loop.opt, sample_every=64) as watch:
        assert operators_run(lambda: loop.run(20)) != bare
        assert operators_run(lambda: loop.run(20)) == bare
        torch.cuda.set_sync_debug_mode("error")
        try:
            loop.run(280)
            with pytest.raises(RuntimeError, match="synchroniz"):
                loop.batch.sum().item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert (watch.latest.step, list(watch.findings)) == (320, [])


def weights_after_replays(watched):
    loop = Loop("cuda", capturable=True)
    # Every step is sampled, so the captured one is too.
    with gradwatch.attach(loop.model, loop.opt, sample_every=1) if watched else contextlib.nullcontext() as watch:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loop.run(3)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        loop.opt.zero_grad()
        with torch.cuda.graph(graph):
            loop.step()
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize()
        loop.run(2)
        if watched:
            # A replay runs no Python, so it closes no step.
            assert (watch.latest.step, list(watch.findings)) == (6, [])
    return torch.nn.utils.parameters_to_vector(loop.model.parameters())


def test_graph_capture_survives():
    assert torch.equal(weights_after_replays(watched=True), weights_after_replays(watched=False))


def test_the_users_peak_and_cache_are_left_alone():
    loop = Loop("cuda")
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
    with gradwatch.attach(loop.model, loop.opt):
        loop.run(40)
    assert torch.cuda.max_memory_allocated() >= peak >= 2**30
    assert torch.cuda.memory_reserved() >= reserved
