"""Watching leaves training on a device as it was, and an ordinary step never waits for it."""

import pytest
import torch

import gradwatch
from gradwatch.graphs.marks import Marks
from tests.kit import alarms, operators_run
from tests.memory_kit import Loop, scrape
from tests.system.device.kit import run_on_device
from tests.system.scripts import write

# Each is done to a weight as every step closes.
SABOTAGE = {
    "none": lambda weight: None,
    "read": lambda weight: weight.detach().cpu(),
    "kernel": lambda weight: weight.detach() + 1,
    "upload": lambda weight: torch.ones(1).to(weight.device),
}


def work_on(device, run):
    """By the stand-in's own counters; on hardware, by the operators that the profiler sees."""
    if not device.state:
        return operators_run(run)
    counters = ("reads", "launches", "uploads")
    before = [getattr(device.state, name) for name in counters]
    run()
    return [getattr(device.state, name) - start for name, start in zip(counters, before, strict=True)]


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_an_ordinary_step_adds_one_kernel_and_no_read_or_upload(device, monkeypatch, sabotage):
    loop, retire = Loop(device.name), Marks.retire
    loop.run(2)
    weight, sums = loop.model[0].bias, torch.empty(2, device=device.name)

    def step_and_latch():
        for _ in range(40):
            loop.step()
            torch.sum(weight.detach(), 0, dtype=torch.float32, out=sums[0])

    bare = work_on(device, step_and_latch)
    monkeypatch.setattr(Marks, "retire", lambda *args: (SABOTAGE[sabotage](loop.batch), retire(*args)))
    with gradwatch.attach(loop.model, loop.opt, sample_every=64) as watch:
        assert work_on(device, lambda: loop.run(20)) != bare
        assert (work_on(device, lambda: loop.run(40)) == bare) == (sabotage == "none")
        assert watch.latest.step == 60


def test_an_ordinary_step_runs_few_more_bytecodes_than_on_the_cpu():
    """Each in a process of its own, since a step on the CPU reads the allocator too once the device is in use."""
    source = """
        import gradwatch
        from tests.system.device.kit import open_device
        from tests.kit import counting_bytecodes
        from tests.memory_kit import Loop

        def bytecodes_of_a_step():
            with counting_bytecodes() as bytecodes:
                loop.step()
            return bytecodes.total()

        loop = Loop(%s)
        with gradwatch.attach(loop.model, loop.opt, sample_every=1024) as watch:
            loop.run(1100)
            counts = sorted(bytecodes_of_a_step() for _ in range(400))
            # Now and then a step also looks for new devices, or works out the trend.
            print(len(watch.latest.devices), counts[340])
    """
    cpu, device = (
        run_on_device(write("train.py", source % "'cpu'")),
        run_on_device(write("train.py", source % "open_device().name")),
    )
    assert cpu.returncode == device.returncode == 0, cpu.stderr + device.stderr
    none, on_cpu, one, on_device = map(int, (cpu.stdout + device.stdout).split())
    assert (none, one) == (0, 1)
    assert on_cpu < on_device <= on_cpu + 1050, (on_cpu, on_device)


def test_the_weights_are_those_of_an_unwatched_run(device):
    bare, loop = Loop(device.name), Loop(device.name)
    bare.run(40)
    with gradwatch.attach(loop.model, loop.opt, sample_every=1):
        loop.run(40)
    assert all(map(torch.equal, bare.model.parameters(), loop.model.parameters()))


def update_some_by_hand(loop, steps, forgets=False):
    loop.opt = torch.optim.SGD(loop.model[0].parameters(), lr=0.01)
    for _ in range(steps):
        loop.step()
        for tensor in loop.model[2].parameters():
            tensor.data -= 0.01 * tensor.grad * (not forgets)
            tensor.grad = None


@pytest.mark.parametrize(
    "forbidding",
    [
        pytest.param(lambda device: device.forbidding_waits(), marks=pytest.mark.cuda, id="sync debug mode"),
        pytest.param(lambda device: device.switched("capturing"), marks=pytest.mark.stand_in, id="capture"),
    ],
)
def test_checks_on_values_wait_while_reads_are_forbidden(device, forbidding, faulty):
    loop = Loop(device.name)
    loop.opt = None
    with gradwatch.attach(loop.model, sample_every=1) as watch:
        with forbidding(device):
            update_some_by_hand(loop, 40, forgets=faulty)
            with pytest.raises(RuntimeError, match=r"synchroniz|capturing"):
                loop.batch.sum().item()
        assert (alarms(watch), scrape(watch, probe="values")) == ([], {"probe_up": 0})
        update_some_by_hand(loop, 40, forgets=faulty)
        assert scrape(watch, probe="values") == {"probe_up": 1}
    assert [finding.kind for finding in alarms(watch)] == ["untracked_parameter"] * faulty


def test_the_users_peak_and_cache_are_left_alone(device):
    loop = Loop(device.name)
    torch.empty(2**28, dtype=torch.uint8, device=device.name)
    before = device.memory_stats()
    with gradwatch.attach(loop.model, loop.opt):
        loop.run(40)
    for figure in ("allocated_bytes.all.peak", "reserved_bytes.all.current"):
        assert device.memory_stats()[figure] >= before[figure] >= 2**28
