"""What an ordinary step costs, counted in bytecodes, and that the journal loses nothing by it."""

import contextlib
import sys
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradwatch
from gradwatch.core import journal
from gradwatch.events.subscriptions import Subscriptions
from gradwatch.patches.state import thread
from tests.kit import alarms, counting_bytecodes, expect, loss_of, mlp, notes_of, slice_units, step, train

# Steps 9 to 63 are not sampled.
SELDOM = 64
# A five-layer model runs about 870 on Python 3.11, which has more instructions for a call than any other release.
MOST_BYTECODES = 925


def five_layers():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))


@pytest.fixture
def in_batches(monkeypatch):
    """Steps count as quick and the run as old, however slow the machine is."""
    monkeypatch.setattr(journal, "_YOUNG_STEPS", 0)
    monkeypatch.setattr(journal, "_SLOW_SECONDS", 60)


@pytest.fixture
def steady():
    """A watched network, some steps after its last sample."""
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    train(model, opt, 12)
    return model, opt, watch


def assert_few(bytecodes):
    # Before torch 2.7 it takes a wrapper to keep Dynamo out of an event. One node in 32 gets a fuse.
    assert 200 < bytecodes.total() - bytecodes["uncompiled"] - bytecodes["fuse"] <= MOST_BYTECODES, bytecodes
    assert "handle" not in bytecodes


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_an_ordinary_step_runs_few_bytecodes(monkeypatch, in_batches, micro_batches):
    model = five_layers()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)

    def run_batch(index):
        loss_of(model).backward()
        if not index % micro_batches:
            opt.step()
            opt.zero_grad()

    for index in range(1, 12 * micro_batches + 1):
        run_batch(index)
    overhead = watch._agent.status().overhead_seconds
    monkeypatch.setattr(Subscriptions, "deliver", None)
    for index in range(1, 40 * micro_batches + 1):
        with counting_bytecodes() as bytecodes:
            run_batch(index)
        assert_few(bytecodes)
    monkeypatch.undo()
    assert (watch.latest.step, watch.latest.graph_nodes) == (52, None)
    assert watch._agent.status().overhead_seconds > overhead


def test_an_ordinary_step_runs_few_bytecodes_under_lightning(in_batches):
    import lightning

    counts, counting = [], contextlib.ExitStack()

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = five_layers()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, _):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_batch_start(self, *_):
            counting.close()
            counts.append(counting.enter_context(counting_bytecodes()))

    model = Regressor()
    watch = gradwatch.attach(model, sample_every=SELDOM)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with counting:
        lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(model, DataLoader(torch.randn(160, 6), 4))
    assert watch.latest.step == 40
    for bytecodes in counts[12:-1]:
        assert_few(bytecodes)


def test_a_step_beside_many_idle_watches_is_ordinary(in_batches):
    kept = []
    for _ in range(30):
        kept.append(model := five_layers())
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        watch = gradwatch.attach(model, opt, sample_every=SELDOM)
        step(model, opt)
    train(model, opt, 40)
    with counting_bytecodes() as bytecodes:
        step(model, opt)
    assert_few(bytecodes)
    assert watch.latest.step == 42


def test_nan_in_a_young_run_is_placed_at_its_step(steady):
    model, opt, watch = steady
    opt.zero_grad()
    (loss_of(model) * float("nan")).backward()
    opt.step()
    assert [(each.kind, each.step) for each in watch.findings] == [("nonfinite_gradient", 13)]
    assert "the update wrote" in watch.findings[0].message


def test_nan_between_two_checks_is_placed_between_them(in_batches):
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt, sample_every=1024)
    for number in range(1, 100):
        opt.zero_grad()
        (loss_of(model) * (float("nan") if number == 30 else 1)).backward()
        opt.step()
    (finding,) = watch.findings
    first, last = map(int, finding.message.partition("between steps ")[2].split(" and "))
    assert first < 30 <= last <= first + 65


@pytest.mark.parametrize("cut", ["data", "set_"])
def test_a_resize_just_before_the_update_is_explained(cut):
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    with pytest.raises(RuntimeError) as raised, gradwatch.attach(model, opt, sample_every=SELDOM) as watch:
        for number in range(20):
            opt.zero_grad()
            loss_of(model).backward()
            if number == 15 and cut == "data":
                slice_units(model, [0, 1])
            elif number == 15:
                with torch.no_grad():
                    model.body.weight.set_(model.body.weight[:2].clone())
            opt.step()
    assert "state_mismatch" in [finding.kind for finding in alarms(watch)]
    assert cut == "set_" or sys.version_info < (3, 11) or "state_mismatch" in notes_of(raised, watch)


def test_a_leak_that_begins_in_a_quiet_stretch_is_named(steady, faulty):
    model, opt, watch = steady
    total = 0
    for _ in range(40):
        loss = step(model, opt)
        total += loss if faulty else loss.detach()
    expect(watch, faulty, "graph_leak", "total", "total +=")


def test_a_torch_function_mode_sees_none_of_the_journals_reads(steady):
    class Listing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    model, opt, watch = steady
    counts = []
    for _ in range(2):
        seen = []
        with Listing():
            train(model, opt, 3)
        counts.append(len(seen))
        watch.detach()
    assert counts[0] == counts[1]


def test_a_compiled_model_has_ordinary_steps(in_batches):
    model = five_layers()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    compiled = torch.compile(model, backend="eager")
    train(compiled, opt, 12)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(compiled, opt, 3)
    assert thread.journal.module() is compiled
    assert thread.journal._first_step < 12
    assert watch.latest.step == 15


@pytest.mark.parametrize("change", ["state", "parameters"])
def test_an_edit_of_the_optimizer_is_seen_in_its_step(steady, change):
    model, opt, watch = steady
    if change == "state":
        opt.state = defaultdict(dict, opt.state)
        opt.state[model.head.bias]["exp_avg"] = torch.zeros(7)
    else:
        del opt.param_groups[0]["params"][-2:]
    with contextlib.suppress(RuntimeError):
        train(model, opt, 8)
    assert [each.kind for each in alarms(watch)] == ["state_mismatch" if change == "state" else "untracked_parameter"]


def test_a_failed_update_that_was_caught_is_explained_at_the_end():
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    with pytest.raises(RuntimeError):
        for number in range(20):
            opt.zero_grad()
            loss_of(model).backward()
            if number == 15:
                with torch.no_grad():
                    model.body.weight.set_(model.body.weight[:2].clone())
            opt.step()
    watch.detach()
    assert "state_mismatch" in [finding.kind for finding in alarms(watch)]


def test_optimizers_that_begin_to_step_inside_the_backward_make_one_step():
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    own = {parameter: torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()}
    watch = gradwatch.attach(model, opt, sample_every=SELDOM)
    for number in range(1, 31):
        if number == 20:
            for parameter in own:
                parameter.register_post_accumulate_grad_hook(lambda fed: own[fed].step())
        model.zero_grad()
        loss_of(model).backward()
        if number < 20:
            opt.step()
    assert watch.latest.step == 30
