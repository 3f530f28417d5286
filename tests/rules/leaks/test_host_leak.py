import collections

import numpy as np
import pytest
import torch

from gradwatch.rules.leaks import host_leak
from gradwatch.tracking.trend import Rise
from tests.kit import MIB, expect, step
from tests.memory_kit import run_script


def test_arrays(watched, faulty):
    model, opt, watch = watched
    frames = [] if faulty else collections.deque(maxlen=150)
    for _ in range(200):
        step(model, opt)
        frames.append(np.ones(MIB, dtype=np.uint8))
    expect(watch, faulty, "host_leak", "frames", "frames.append")


def test_small_objects(watched):
    model, opt, watch = watched
    rows = []
    for _ in range(150):
        step(model, opt)
        rows.extend(torch.rand(40_000).tolist())
    expect(watch, True, "host_leak", "rows", "rows.extend")


def test_the_heap_of_a_new_image_worker_gives_no_warning():
    """Under glibc it grows steadily by over 100 MiB, and then stops."""
    source = """
        import torch, gradwatch
        from tests.memory_kit import Loop

        class Images(torch.utils.data.Dataset):
            def __len__(self):
                return 4 * 220

            def __getitem__(self, index):
                return torch.ones(3, 340, 340) * 2

        loop = Loop()
        watch = gradwatch.attach(loop.model, loop.opt, raise_on="warning")
        for batch in torch.utils.data.DataLoader(Images(), batch_size=4, num_workers=1):
            loop.step()
        assert watch.latest.step == 220
    """
    result = run_script(source)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("steps", "severity"), [(1000, "info"), (2100, "warning")])
def test_workers_that_never_settle_are_a_warning_even_with_room_to_spare(steps, severity):
    rise = Rise(0, steps, 2**20, 0.1, steps * 2**20, 2**32, 0)
    assert host_leak._is_leak(rise)
    assert host_leak._workers(rise, 8, [], pressing=False).severity == severity
