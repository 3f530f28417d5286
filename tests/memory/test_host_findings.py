"""Real leaks of host memory against a stated limit, each in a fresh process, and their look-alikes."""

import json

import pytest

from gradwatch.detectors import worker_leak
from gradwatch.tracking.trend import Rise
from tests.memory.loops import run_script

STEPS_TO_THE_LIMIT = 300

SCRIPT = """
    import json, os, psutil, torch, gradwatch
    from tests.memory.loops import Loop, scrape

    MiB = 2**20

    class Clips(torch.utils.data.Dataset):
        def __init__(self):
            self.cache = {{}}

        def __len__(self):
            return 1000

        def __getitem__(self, index):
            self.cache[index % {cached}] = b"x" * 2 * MiB
            return torch.randn(16)

    loop = Loop()
    loop.run(3)
    batches = iter(torch.utils.data.DataLoader(Clips(), num_workers={workers}))
    loop.batch = next(batches)
    family = [psutil.Process(), *psutil.Process().children()]

    def used():
        "What the kernel would charge for, worked out apart from gradwatch."
        return 1024 * sum(
            int(line.split()[1])
            for process in family
            for line in open(f"/proc/{{process.pid}}/smaps_rollup")
            if line.startswith(("Pss_Anon", "Pss_Shmem"))
        )

    limit = used() + {steps} * 2 * MiB
    os.environ["GRADWATCH_HOST_MEMORY_LIMIT"] = str(limit)
    watch = gradwatch.attach(loop.model, loop.opt)
    first = None
    for step, loop.batch in zip(range(1, {steps} * 3 // 4), batches):
        loop.step()
        # Real steps take a while, and the workers are measured on a thread that waits its turn.
        sum(range(200_000))
        for finding in watch.findings:
            if finding.kind == "memory_exhaustion" and not first:
                first = finding.step, finding.message, (limit - used()) / (2 * MiB)
    print(json.dumps({{
        "first": first,
        "findings": {{finding.kind: str(finding) for finding in watch.findings if finding.severity != "info"}},
        "series": scrape(watch, device="cpu"),
    }}))
"""


def train(workers, cached):
    result = run_script(SCRIPT.format(workers=workers, cached=cached, steps=STEPS_TO_THE_LIMIT))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("workers", "culprit"), [(0, "cache"), (2, "Clips")], ids=["process", "workers"])
def test_a_leak_is_forecast_and_named(workers, culprit):
    outcome = train(workers, cached=1000)
    step, message, truly_left = outcome["first"]
    assert step <= STEPS_TO_THE_LIMIT / 2
    steps_left = int(message.partition("host memory runs out in about ")[2].split()[0])
    assert steps_left == pytest.approx(truly_left, rel=0.2)
    assert outcome["series"]["memory_growth_per_step_bytes"] == pytest.approx(2 * 2**20, rel=0.2)
    assert "GRADWATCH_HOST_MEMORY_LIMIT" in outcome["findings"]["memory_exhaustion"]
    assert culprit in outcome["findings"]["host_leak"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_capped_cache_is_quiet(workers):
    assert train(workers, cached=16)["findings"] == {}


def test_the_heap_of_a_new_image_worker_gives_no_warning():
    """Under glibc it grows steadily by over 100 MiB, and then stops."""
    source = """
        import torch, gradwatch
        from tests.memory.loops import Loop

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
    assert worker_leak.is_leak(rise)
    assert worker_leak.check(rise, 8, [], pressing=False).severity == severity
