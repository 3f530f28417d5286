"""`watch.snapshot()`: who holds which memory."""

import gc
import re
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from gradwatch.heap import accounts
from gradwatch.snapshots import NO_VARIABLE
from tests.kit import MIB, loss_of, mlp, operators_run, step, train
from tests.support import needs_saved_tensors


@pytest.fixture(autouse=True)
def no_garbage_of_other_tests():
    gc.collect()


@pytest.fixture(autouse=True)
def no_search_that_time_decides(request, monkeypatch):
    """Other tests leave tensors behind. One that had a name in one snapshot only would seem to have grown."""
    if "watched" in request.fixturenames:
        monkeypatch.setattr(accounts, "_USER_SECONDS", 10)
    if "patience" not in request.fixturenames:
        monkeypatch.setattr(accounts, "_BYTES_WORTH_A_SEARCH", 2**60)


@pytest.fixture
def patience(monkeypatch):
    """pytest's own objects count as the user's, and could take all of a search's time."""
    monkeypatch.setattr(accounts, "_FURTHER_SECONDS", 10)


@pytest.fixture(autouse=True)
def no_earlier_garbage():
    """It would count in one snapshot, and be gone from the next."""
    gc.collect()


def block(mebibytes=1):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8)


def by_name(snapshot):
    return {holder.name: holder for holder in snapshot.holders}


def grown(later, earlier):
    return {holder.name: holder.bytes for holder in (later - earlier).holders}


def test_parameters_gradients_and_state_have_a_row_each(watched):
    model, opt, watch = watched
    train(model, opt, 3)
    snapshot = watch.snapshot()
    holders, weights = by_name(snapshot), sum(tensor.nbytes for tensor in model.parameters())
    assert holders["model (parameters)"].bytes == holders["model (gradients)"].bytes == weights
    assert holders["opt (state)"].bytes == sum(part.nbytes for state in opt.state.values() for part in state.values())
    assert (snapshot.step, snapshot.unattributed_bytes) == (3, None)
    assert [holder.bytes for holder in snapshot.holders] == sorted((h.bytes for h in snapshot.holders), reverse=True)


@dataclass(slots=True)
class Sample:
    features: torch.Tensor


class Trainer:
    def __init__(self):
        self.cache, self.recent, self.samples = {}, deque(), []


def test_a_difference_names_each_container_to_the_byte(watched):
    _, _, watch = watched
    trainer, kept, logs = Trainer(), [], {"train": [], "valid": []}
    earlier = watch.snapshot()
    for index in range(3000):
        item = torch.empty(index + 1, dtype=torch.uint8)
        kept.append(item)
    for index in range(20):
        trainer.cache[f"secret{index}"] = block()
        trainer.recent.append((index, block(2)))
        trainer.samples.append(Sample(block(3)))
        logs["valid"].append(torch.empty(7, dtype=torch.uint8).numpy())
    later = watch.snapshot()
    assert grown(later, earlier) == {
        "kept": 3000 * 3001 // 2,
        "trainer.cache": 20 * MIB,
        "trainer.recent": 40 * MIB,
        "trainer.samples": 60 * MIB,
        'logs["valid"]': 140,
    }
    assert "secret" not in str(later)
    assert "kept" not in grown(earlier, later)


def test_a_view_counts_with_what_it_pins_and_a_storage_counts_once(watched):
    _, _, watch = watched
    earlier = watch.snapshot()
    corner = block(4)[:1]
    rows = list(block(2).view(8, -1))
    same_rows = rows[:3]
    later = watch.snapshot()
    assert grown(later, earlier) == {"corner": 4 * MIB, "rows": 2 * MIB}
    assert (by_name(later)["rows"].tensors, len(corner), len(same_rows)) == (1, 1, 3)


def test_memory_that_changes_its_holder_has_not_grown(watched):
    _, _, watch = watched
    data_set, seen, old = block(8), [], [block() for _ in range(10)]
    new = old[:9]
    earlier = watch.snapshot()
    seen += [data_set[:4], data_set[4:8]]
    new += [block(2), block(2)]
    later = watch.snapshot()
    assert by_name(later)["seen"].bytes == 8 * MIB
    assert grown(later, earlier) == {"new": 4 * MIB}


def test_a_freed_storage_is_forgotten_and_one_in_its_place_is_new(watched):
    _, _, watch = watched
    batch, kept = block(), []
    earlier = watch.snapshot()
    known = len(accounts._serials)
    del batch
    assert len(accounts._serials) < known
    kept.append(block())
    assert grown(watch.snapshot(), earlier) == {"kept": MIB}


def test_overlapping_windows_on_an_array_count_once(watched):
    _, _, watch = watched
    series = np.zeros(MIB, dtype=np.uint8)
    windows = [torch.from_numpy(series[start : start + MIB // 2]) for start in range(0, MIB // 2 + 1, 4096)]
    windows.insert(0, torch.from_numpy(series[:1]))
    assert by_name(watch.snapshot())["windows"].bytes == MIB


def test_its_own_tensors_and_the_views_that_a_graph_saved_are_no_strays(watched):
    model, opt, watch = watched
    earlier = watch.snapshot()
    train(model, opt, 20)
    cell, state = nn.GRUCell(8, 16), None
    for _ in range(10):
        state = cell(torch.randn(4, 8), state)
    watch.snapshot()
    assert NO_VARIABLE not in grown(watch.snapshot(), earlier)


def test_the_last_traceback_has_only_what_no_variable_does(watched, monkeypatch):
    def fail(shared):
        only_here = block(4)
        raise RuntimeError(len(only_here))

    _, _, watch = watched
    data_set = block(2)
    with pytest.raises(RuntimeError) as raised:
        fail(data_set)
    monkeypatch.setattr(sys, "last_traceback", raised.tb.tb_next, raising=False)
    del raised
    holders = by_name(watch.snapshot())
    assert (holders["sys.last_traceback"].bytes, holders["data_set"].bytes) == (4 * MIB, 2 * MIB)


def test_one_tensor_in_a_large_container_is_found(watched, patience):
    _, _, watch = watched
    table = [(index, None) for index in range(20_000)]
    table[12_345] = (0, block(8))
    assert by_name(watch.snapshot())["table"].bytes == 8 * MIB


def test_what_graphs_have_saved_is_their_holders(watched):
    needs_saved_tensors()
    model, opt, watch = watched
    train(model, opt, 2)
    earlier = watch.snapshot()
    model.eval()
    outputs = [model(torch.randn(1000, 6)) for _ in range(5)]
    (holder,) = (watch.snapshot() - earlier).holders
    # Each graph has saved its batch and its hidden activations.
    assert (holder.name, holder.bytes, holder.graphs) == ("outputs", 5 * 1000 * (6 + 12 + 2) * 4, len(outputs))


def test_a_tensor_that_no_variable_leads_to_is_still_counted(watched):
    _, _, watch = watched
    earlier = watch.snapshot()
    gc.disable()
    cycle = [block(3)]
    cycle.append(cycle)
    del cycle
    difference = grown(watch.snapshot(), earlier)
    gc.enable()
    assert difference == {NO_VARIABLE: 3 * MIB}


def test_it_keeps_nothing_alive(watched):
    model, opt, watch = watched
    gc.disable()
    kept, loss = [block()], step(model, opt)
    references = [weakref.ref(kept[0]), weakref.ref(loss)]
    answers = watch.snapshot(), watch.graph(loss)
    del kept, loss
    alive = [reference() for reference in references]
    gc.enable()
    assert alive == [None, None]
    assert "kept" in by_name(answers[0])


def test_it_runs_none_of_the_users_code_and_no_operator(watched):
    model, _, watch = watched
    calls = []

    def noting(name):
        return lambda *arguments, **options: calls.append(name)

    names = ["__getattr__", "__iter__", "__len__", "__repr__", "__eq__", "__bool__", "__getitem__", "items", "values"]
    hostile = {**{name: noting(name) for name in names}, "__hash__": lambda self: 1, "data": property(noting("data"))}
    odd_list, odd_dict = type("OddList", (list,), hostile)([block()]), type("OddDict", (dict,), hostile)({1: block()})
    odd_tensor = block().as_subclass(type("Odd", (torch.Tensor,), {"__torch_function__": classmethod(noting("torch"))}))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), noting("unpack")):
        loss = loss_of(model)
    calls.clear()
    answers = []
    operators = operators_run(lambda: answers.extend([watch.snapshot(), watch.graph(loss)]))
    assert not calls
    # These only make views, such as the parts of a sparse tensor.
    assert not [name for name in operators if not re.search("detach|alias|empty|indices|values", name)]
    assert [by_name(answers[0])[name].bytes for name in ("odd_list", "odd_dict", "odd_tensor")] == [MIB] * 3
    del odd_list, odd_dict, odd_tensor


def test_odd_kinds_of_tensor_are_counted_or_have_no_memory(watched):
    _, _, watch = watched
    earlier = watch.snapshot()
    sparse, shapeless, lazy = torch.eye(4).to_sparse(), torch.empty(10**9, device="meta"), nn.LazyLinear(3)
    assert grown(watch.snapshot(), earlier) == {"sparse": 4 * (2 * 8 + 4)}
    del sparse, shapeless, lazy


def test_another_threads_variable_is_named(watched, patience):
    _, _, watch = watched
    ready, done = threading.Event(), threading.Event()

    def prefetch():
        prefetched = block(8)
        ready.set()
        done.wait()
        del prefetched

    thread = threading.Thread(target=prefetch)
    thread.start()
    ready.wait()
    snapshot = watch.snapshot()
    done.set()
    thread.join()
    assert by_name(snapshot)["prefetched"].bytes == 8 * MIB


def test_one_that_is_cut_short_says_so_and_loses_no_byte(watched, monkeypatch):
    _, _, watch = watched
    monkeypatch.setattr(accounts, "_USER_SECONDS", 0)
    monkeypatch.setattr(accounts, "_FURTHER_SECONDS", 0)
    nested = [[[torch.empty(MIB // 16, dtype=torch.uint8)]] for _ in range(200)]
    snapshot = watch.snapshot()
    assert "cut short: time ran out" in str(snapshot)
    assert by_name(snapshot)[NO_VARIABLE].bytes >= len(nested) * MIB // 16


def test_a_disabled_watch_does_not_pass_for_an_empty_process(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")
    model = mlp()
    watch = gradwatch.attach(model)
    assert "nothing is watched" in str(watch.snapshot())
    assert "nothing is watched" in str(watch.graph(loss_of(model)))


@pytest.mark.parametrize("way", ["plain", "checkpointed", "reentrant", "compiled"])
def test_a_snapshot_and_a_graph_in_every_step_leave_the_same_bits(way):
    def run(is_asked):
        torch.manual_seed(0)
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        forwards = []
        model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(0.3), nn.Tanh(), nn.Linear(12, 2))
        opt = torch.optim.AdamW(model.parameters())

        def counted(batch):
            forwards.append(None)
            return model(batch)

        forward = {
            "plain": counted,
            "checkpointed": lambda batch: checkpoint(counted, batch, use_reentrant=False),
            "reentrant": lambda batch: checkpoint(counted, batch, use_reentrant=True),
            "compiled": torch.compile(model, backend="aot_eager", fullgraph=True),
        }[way]
        watch = gradwatch.attach(model, opt) if is_asked else None
        for _ in range(5):
            loss = forward(torch.randn(8, 6, requires_grad=True)).square().mean()
            for work in (opt.zero_grad, loss.backward, opt.step):
                if watch:
                    assert "loss" in by_name(watch.snapshot())
                    assert watch.graph(loss).nodes
                work()
        assert not (watch and watch.findings)
        weights = [tensor.tolist() for tensor in model.state_dict().values()]
        return weights, torch.rand(1).item(), len(forwards), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert run(False) == run(True)
