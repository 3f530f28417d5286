import collections
import contextvars
import dataclasses
import functools
import itertools
import queue
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import gradwatch
from gradwatch.read import graph
from tests.kit import alarms, expect, loss_of, mlp, step, train
from tests.support import needs_output_shapes, needs_saved_tensors


def test_the_diagnosis_reads_as_documented(watched, caplog):
    needs_saved_tensors()
    model, opt, watch = watched
    epoch_total = 0
    for _ in range(40):
        loss = step(model, opt)
        epoch_total += loss
        line = sys._getframe().f_lineno - 1
    assert [record.getMessage() for record in caplog.records if "[graph_leak]" in record.getMessage()] == [
        f"""gradwatch warning[graph_leak] step 33: `epoch_total` keeps the graphs of 32 earlier steps alive
  --> {__file__}:{line} in test_the_diagnosis_reads_as_documented
{line:>5} |     epoch_total += loss
  test: tests/rules/leaks/test_graph_leak.py::test_the_diagnosis_reads_as_documented
  note: each step leaves 9 graph nodes in host memory; no activations are held
  help: add loss.item() or loss.detach() instead"""
    ]
    assert watch.latest.retained_graphs == 39


def test_a_finding_resolves_when_its_cause_goes(watched):
    model, opt, watch = watched
    kept = []
    for _ in range(40):
        kept.append(step(model, opt))
    kept.clear()
    train(model, opt, 20)
    assert alarms(watch)
    assert all(finding.resolved_step for finding in watch.findings)


def test_a_total_that_is_reset_each_epoch_is_one_finding(watched, caplog):
    model, opt, watch = watched
    for _ in range(4):
        running = 0
        for _ in range(50):
            running += step(model, opt)
    assert expect(watch, True, "graph_leak", "running", "running +=").resolved_step is None
    assert caplog.text.count("[graph_leak]") == 1


def test_two_leaks_are_both_found_and_a_derived_value_is_not_blamed(watched):
    model, opt, watch = watched
    total, outputs = 0, []
    for index in range(70):
        total += step(model, opt)
        mean = total / (index + 1)
        outputs.append(model(torch.randn(1, 6)))
    assert mean > 0
    assert sorted(finding.subject for finding in alarms(watch)) == ["outputs", "total"]


def test_a_late_leak_is_found(watched):
    model, opt, watch = watched
    train(model, opt, 600)
    smoothed = 0
    for _ in range(40):
        smoothed = 0.9 * smoothed + 0.1 * step(model, opt)
    expect(watch, True, "graph_leak", "smoothed", "smoothed = 0.9")


def test_a_comprehension_that_is_still_running(watched, faulty):
    model, opt, watch = watched
    losses = [step(model, opt) if faulty else step(model, opt).item() for _ in range(40)]
    assert len(losses) == 40
    expect(watch, faulty, "graph_leak", "losses", "losses = [")


def test_validation_summed_in_a_generator_expression(watched, faulty):
    def evaluate():
        return sum(loss_of(model) for _ in range(30)) / 30

    model, _, watch = watched
    model.eval()
    with torch.set_grad_enabled(faulty):
        evaluate()
    expect(watch, faulty, "graph_leak", "comprehension in evaluate", "return sum(")


def test_dictionary_of_lists(watched, faulty):
    model, opt, watch = watched
    history = collections.defaultdict(list)
    for _ in range(40):
        loss = step(model, opt)
        history["loss"].append(loss if faulty else loss.item())
    expect(watch, faulty, "graph_leak", 'history["loss"]', "append")


def test_list_of_records(watched, faulty):
    @dataclasses.dataclass
    class Entry:
        index: int
        loss: object

    model, opt, watch = watched
    log = []
    for index in range(40):
        loss = step(model, opt)
        log.append(Entry(index, loss if faulty else loss.detach()))
    expect(watch, faulty, "graph_leak", "log", "log.append")


def test_dictionary_keyed_by_step(watched, faulty):
    model, opt, watch = watched
    by_step = {}
    for index in range(40):
        loss = step(model, opt)
        by_step[index] = {"loss": loss if faulty else loss.item(), "rate": 0.1}
    expect(watch, faulty, "graph_leak", "by_step", "by_step[index] =")


def test_preallocated_tensor(watched, faulty):
    model, opt, watch = watched
    curve = torch.zeros(40)
    for index in range(40):
        loss = step(model, opt)
        curve[index] = loss if faulty else loss.detach()
    expect(watch, faulty, "graph_leak", "curve", "curve[index] =")


@pytest.mark.parametrize("shape", [(70,), (70, 2), (5000,)])
def test_numpy_array_of_objects(watched, faulty, shape):
    model, opt, watch = watched
    curve = np.empty(shape, dtype=object)
    for index in range(70):
        loss = step(model, opt)
        curve[index] = {"loss": loss if faulty else loss.item()}
    expect(watch, faulty, "graph_leak", "curve", 'curve[index] = {"loss"')


def test_records_that_point_to_the_one_before(watched, faulty):
    Record = collections.namedtuple("Record", "loss before")
    model, opt, watch = watched
    trainer = types.SimpleNamespace(latest=None)
    for _ in range(300):
        trainer.loss = step(model, opt)
        trainer.latest = Record(trainer.loss if faulty else trainer.loss.item(), trainer.latest)
    expect(watch, faulty, "graph_leak", "trainer.latest", "trainer.latest = Record")


def test_thread_local(watched, faulty):
    model, opt, watch = watched
    local = threading.local()
    local.seen = []
    for _ in range(40):
        loss = step(model, opt)
        local.seen.append(loss if faulty else loss.item())
    expect(watch, faulty, "graph_leak", "local.seen", "local.seen.append")


def test_context_variable(watched, faulty):
    model, opt, watch = watched
    current = contextvars.ContextVar("current", default=None)
    current.set([])
    for _ in range(40):
        loss = step(model, opt)
        current.get().append(loss if faulty else loss.item())
    expect(watch, faulty, "graph_leak", "current", "current.get().append")


def test_closure(watched, faulty):
    def make_logger():
        seen = []

        def record(value):
            seen.append(value)

        return record

    model, opt, watch = watched
    logger = make_logger()
    for _ in range(40):
        loss = step(model, opt)
        logger(loss if faulty else loss.item())
    expect(watch, faulty, "graph_leak", "logger.__closure__[0].cell_contents", "seen.append")


def test_mutable_default(watched):
    def remember(value, seen=[]):  # noqa: B006
        seen.append(value)

    model, opt, watch = watched
    for _ in range(40):
        remember(step(model, opt))
    expect(watch, True, "graph_leak", "remember.__defaults__[0]", "seen.append")


def test_class_attribute(watched):
    class Stats:
        everything = []  # noqa: RUF012

        def add(self, value):
            self.everything.append(value)

    model, opt, watch = watched
    for _ in range(40):
        Stats().add(step(model, opt))
    expect(watch, True, "graph_leak", "Stats.everything", "self.everything.append")


def test_generator(watched):
    def averager():
        summed = 0
        while True:
            summed += yield

    model, opt, watch = watched
    average = averager()
    next(average)
    for _ in range(40):
        average.send(step(model, opt))
    expect(watch, True, "graph_leak", "average.gi_frame.f_locals['summed']", "summed +=")


def test_iterator_that_caches(watched):
    model, opt, watch = watched
    stream = itertools.cycle(step(model, opt) for _ in range(100))
    for _ in range(40):
        next(stream)
    assert [finding.subject for finding in alarms(watch)] == ["stream"]


def test_cache(watched):
    @functools.cache
    def describe(tensor):
        return tensor.item()

    model, opt, watch = watched
    for _ in range(40):
        describe(step(model, opt))
    expect(watch, True, "graph_leak", "describe", "@functools.cache")


def test_stored_exceptions(watched, faulty):
    def check(loss):
        raise ValueError("too high")

    def guarded(model, opt, errors):
        try:
            check(step(model, opt))
        except ValueError as error:
            errors.append(error if faulty else str(error))

    model, opt, watch = watched
    errors = []
    for _ in range(40):
        guarded(model, opt, errors)
    expect(watch, faulty, "graph_leak", "errors", "errors.append")


def test_queue_that_nobody_reads(watched):
    model, opt, watch = watched
    pending = queue.Queue()
    for _ in range(40):
        pending.put(step(model, opt))
    expect(watch, True, "graph_leak", "pending.queue", "pending.put")


def test_notebook_output_history(watched):
    model, opt, watch = watched
    cell = "_oh = Out = {}\nfor n in range(40):\n    _ = Out[n] = step(model, opt)"
    exec(compile(cell, "<cell>", "exec"), {"step": step, "model": model, "opt": opt})
    assert [finding.subject for finding in alarms(watch)] == ["Out"]


@pytest.mark.parametrize("start", [0, 300])
@pytest.mark.usefixtures("dense_sampling")
def test_buffer_fed_from_the_middle_of_the_model(faulty, start):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("running", torch.zeros(12))
            self.leaks = False

        def forward(self, x):
            mean = x.mean(0)
            self.running = 0.9 * self.running + 0.1 * (mean if self.leaks else mean.detach())
            return x

    model = mlp()
    model.act = Centre()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt)
    train(model, opt, start)
    model.act.leaks = faulty
    train(model, opt, 300)
    expect(watch, faulty, "graph_leak", "model.act.running", "self.running = 0.9")
    assert not faulty or watch.latest.retained_graphs > 150


def test_activations_stashed_by_a_hook(watched, faulty):
    model, opt, watch = watched
    stash = []
    model.body.register_forward_hook(lambda module, args, output: stash.append(output if faulty else output.detach()))
    train(model, opt, 60)
    expect(watch, faulty, "graph_leak", "stash", "stash.append")


def test_a_short_window_is_only_info(watched):
    model, opt, watch = watched
    recent = collections.deque(maxlen=50)
    for _ in range(120):
        recent.append(step(model, opt))
    assert [(finding.severity, finding.subject) for finding in watch.findings] == [("info", "recent")]


def test_validation_that_collects_outputs(watched, faulty):
    model, opt, watch = watched
    train(model, opt, 3)
    model.eval()
    predictions = []
    for _ in range(30):
        output = model(torch.randn(4, 6))
        predictions.append(output if faulty else output.detach())
    finding = expect(watch, faulty, "graph_leak", "predictions", "predictions.append")
    assert not faulty or "torch.no_grad()" in finding.fix


def test_few_large_validation_batches():
    needs_saved_tensors()
    model = mlp(4096)
    watch = gradwatch.attach(model.eval())
    total = 0
    for _ in range(8):
        total += loss_of(model, rows=2048)
    expect(watch, True, "graph_leak", "total", "total +=")


def test_validation_in_training_mode_counts_once_it_outlives_steps(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    scores = []
    for _ in range(60):
        scores.append(loss_of(model))
    assert not watch.findings
    train(model, opt, 40)
    expect(watch, True, "graph_leak", "scores", "scores.append")


def test_a_frozen_part_in_eval_mode_is_no_validation():
    policy, critic = mlp(), nn.Linear(2, 1).eval().requires_grad_(False)
    opt = torch.optim.SGD(policy.parameters(), lr=0.01)
    watch = gradwatch.attach([policy, critic], opt)
    for _ in range(3):
        opt.zero_grad()
        sum(critic(policy(torch.randn(1, 6))).sum() for _ in range(100)).backward()
        opt.step()
    assert not watch.findings


def test_a_recurrent_generator_whose_graph_outlives_critic_steps():
    cell, critic = nn.GRUCell(4, 4), nn.Linear(4, 1)
    opts = [torch.optim.SGD(network.parameters(), lr=0.01) for network in (cell, critic)]
    watch = gradwatch.attach([cell, critic], opts)
    for _ in range(15):
        fake = torch.zeros(1, 4)
        for _ in range(80):
            fake = cell(torch.randn(1, 4), fake)
        for _ in range(3):
            opts[1].zero_grad()
            critic(fake.detach()).sum().backward()
            opts[1].step()
        opts[0].zero_grad()
        critic(fake).sum().backward()
        opts[0].step()
    assert not watch.findings


def test_updates_by_hand_with_no_optimizer(faulty):
    model = mlp()
    watch = gradwatch.attach(model)
    total = 0
    for _ in range(60):
        loss = loss_of(model)
        model.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.01 * parameter.grad
        total += loss if faulty else loss.item()
    expect(watch, faulty, "graph_leak", "total", "total +=")


def test_gradient_accumulation_with_a_total_for_each_step(watched):
    model, opt, watch = watched
    for _ in range(3):
        total = 0
        for _ in range(64):
            loss = loss_of(model)
            loss.backward()
            total += loss
        opt.step()
    assert not watch.findings


def test_a_holder_that_cannot_be_reached_is_reported_unnamed_and_named_later(watched):
    model, opt, watch = watched
    hidden = types.SimpleNamespace(losses=[])
    sys.hidden_from_search = hidden
    try:
        del hidden
        for _ in range(140):
            sys.hidden_from_search.losses.append(step(model, opt))
        assert [finding.subject for finding in watch.findings] == ["unknown holder"]
        losses = sys.hidden_from_search.losses
        for _ in range(140):
            losses.append(step(model, opt))
    finally:
        del sys.hidden_from_search
    expect(watch, True, "graph_leak", "losses", "losses.append")


def test_a_loss_that_no_output_leads_to(faulty):
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt, sample_every=64, ignore="disconnected_parameter")
    total = 0
    for _ in range(40):
        opt.zero_grad()
        loss = model.head.weight.square().mean() * loss_of(model).detach()
        loss.backward()
        opt.step()
        total += loss if faulty else loss.item()
    expect(watch, faulty, "graph_leak", "total", "total +=")


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_second_loss_that_comes_only_between_samples(faulty, comes_first):
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    watch = gradwatch.attach(model, opt, sample_every=64)
    penalties = []
    for index in range(200):
        loss = loss_of(model)
        opt.zero_grad()
        if not comes_first:
            loss.backward()
        if index > 8 and index % 4 == 1:
            penalty = model.head.weight.square().sum()
            penalty.backward()
            penalties.append(penalty if faulty else penalty.item())
        if comes_first:
            loss.backward()
        opt.step()
    assert watch.latest.retained_graphs == (48 if faulty else 1)
    expect(watch, faulty, "graph_leak", "penalties", "penalties.append")


def test_batches_in_training_mode_are_sized_where_saved_tensors_cannot_be_read(monkeypatch, faulty):
    needs_output_shapes()
    model = nn.Sequential(nn.Linear(16, 1024), nn.ReLU(), nn.Linear(1024, 1))
    opt, rows = torch.optim.Adam(model.parameters()), torch.randn(384, 16)
    monkeypatch.setattr(graph, "READS_SAVED", False)
    with gradwatch.attach(model, opt) as watch:
        model(rows).sum().backward()
        opt.step()
        scores = []
        for _ in range(100):
            scores.append(model(rows).mean())
        if not faulty:
            sum(scores).backward()
    expect(watch, faulty, "graph_leak", "scores", "scores.append")


@pytest.mark.parametrize("is_reset_each_epoch", [False, True])
def test_a_leak_in_training_does_not_hide_one_in_validation(watched, faulty, is_reset_each_epoch):
    model, opt, watch = watched

    def validate():
        outputs = []
        with torch.set_grad_enabled(faulty):
            for _ in range(24):
                outputs.append(model(torch.ones(2, 6)))

    total = 0
    for _ in range(3):
        model.train()
        for _ in range(70):
            total += step(model, opt)
        total = 0 if is_reset_each_epoch else total
        model.eval()
        validate()
        assert {finding.subject for finding in watch.findings} == ({"total", "outputs"} if faulty else {"total"})
