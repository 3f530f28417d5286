"""Whatever goes wrong in or around the agent, training ends with the same bits."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwatch
from gradwatch.core.agent import agents
from gradwatch.core.findings import MOST_FINDINGS
from gradwatch.guard import Guard
from gradwatch.monitors.hook_counts import HookCounts
from gradwatch.probes import frames, private
from gradwatch.tracking import graph_holders
from gradwatch.tracking import search as searcher
from gradwatch.tracking.graphs import Graphs
from tests.core.kit import alarms, expect, loss_of, mlp, replace_units, step, train


def eventful_run(attach):
    """Leaks, is pruned wrongly, validates, and survives two errors. Returns its weights."""
    torch.manual_seed(0)
    model = mlp()
    opt = torch.optim.Adam(model.parameters())
    watch = attach(model, opt)
    total = 0
    for index in range(45):
        total += step(model, opt)
        if index == 35:
            replace_units(model, [0, 1, 2])
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.ones(1, 7))
    model.eval()
    for _ in range(4):
        loss_of(model)
    if watch:
        watch.detach()
    return [tensor.tolist() for tensor in model.parameters()]


@pytest.fixture(scope="module")
def bare():
    return eventful_run(lambda *_: None)


def broken(*args, **kwargs):
    raise ZeroDivisionError("made to fail")


def test_an_error_in_any_part_stays_inside(monkeypatch, request, caplog, bare):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    run, parts, victim = Guard.run, {}, None

    def sabotage(guard, part, work, /, *args, **kwargs):
        parts[part] = None
        if part == victim and part.startswith("closing"):
            request.addfinalizer(work)
        return run(guard, part, broken if part == victim else work, *args, **kwargs)

    monkeypatch.setattr(Guard, "run", sabotage)
    watches = []

    def attach(model, opt):
        watches.append(gradwatch.attach(model, opt, on_finding=id))
        return watches[-1]

    eventful_run(attach)
    assert {"before_forward", "walk", "coverage", "census", "crashes", "RunLog", "on_finding", "server"} <= set(parts)
    for victim in list(parts):
        caplog.clear()
        assert eventful_run(attach) == bare, victim
        assert watches[-1]._agent.status().errors >= 1, victim
        assert caplog.text.count(f"internal error in {victim} (") == 1, victim


def test_a_part_that_keeps_failing_goes_off_and_the_rest_runs(monkeypatch, watched):
    monkeypatch.delenv("GRADWATCH_RAISE_INTERNAL")
    monkeypatch.setattr(HookCounts, "sample", broken)
    model, opt, watch = watched
    total = 0
    for _ in range(40):
        total += step(model, opt)
    assert ("hooks", False) in watch._agent.status().probes
    expect(watch, True, "graph_leak", "total", "total +=")


def test_an_internal_error_fails_the_tests(monkeypatch, watched):
    monkeypatch.setattr(Graphs, "walk", broken)
    with pytest.raises(ZeroDivisionError):
        step(*watched[:2])


@pytest.mark.parametrize("event", ["after_forward", "walk", "close_round"])
def test_ctrl_c_in_a_hook_reaches_the_loop_and_the_watch_goes_on(monkeypatch, watched, event):
    model, opt, watch = watched
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Graphs, event, lambda *_: signal.raise_signal(signal.SIGINT))
        step(model, opt)
    assert gc.isenabled()
    assert torch._C._is_torch_function_enabled()
    total = 0
    for _ in range(40):
        total += step(model, opt)
    expect(watch, True, "graph_leak", "total", "total +=")


def test_a_sigterm_handler_that_saves_and_detaches_in_a_hook(monkeypatch, bare):
    walk, saved = Graphs.walk, []

    def attach(model, opt):
        watch = gradwatch.attach(model, opt)

        def save(*_):
            saved.append(len(model.state_dict()))
            watch.detach()

        signal.signal(signal.SIGTERM, save)
        return watch

    monkeypatch.setattr(Graphs, "walk", lambda *args: (signal.raise_signal(signal.SIGTERM), walk(*args))[1])
    before = signal.getsignal(signal.SIGTERM)
    try:
        assert eventful_run(attach) == bare
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved == [4]


def test_under_a_tracer_variables_stay_as_they_are(bare):
    def tracer(frame, event, argument):
        return tracer if frame.f_code.co_filename == __file__ else None

    watches = []
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        assert eventful_run(lambda *both: watches.append(gradwatch.attach(*both))) == bare
    finally:
        sys.settrace(before)
    assert [finding.subject for finding in watches[0].findings][:2] == ["total", "body.weight"]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_loader_workers(watched, context):
    model, opt, watch = watched
    data = TensorDataset(torch.randn(64, 6))
    loader = DataLoader(data, 8, num_workers=1, persistent_workers=True, multiprocessing_context=context)
    for _ in range(5):
        for (x,) in loader:
            opt.zero_grad()
            model(x).square().mean().backward()
            opt.step()
    assert (watch.latest.step, watch.findings) == (40, [])


@pytest.mark.parametrize("sees_forward", [True, False])
def test_threads_that_train_separate_models(monkeypatch, sees_forward):
    if not sees_forward:
        monkeypatch.setitem(private._NEEDS, "forward", ("_C._no_such_name",))

    def work(model, opt, leaks):
        rows, total = torch.ones(4, 6), 0
        for _ in range(70):
            loss = model(rows).square().mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            total += loss if leaks else loss.item()

    def run(attach):
        torch.manual_seed(0)
        models = [mlp() for _ in range(3)]
        opts = [torch.optim.Adam(model.parameters()) for model in models]
        watches = attach(models, opts)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, models, opts, [False, False, True]))
        return watches, [tensor.tolist() for model in models for tensor in model.parameters()]

    expected = run(lambda *_: [])[1]
    sys.setswitchinterval(1e-5)
    for together in [True, False] * 5:
        watches, weights = run(
            (lambda *both: [gradwatch.attach(*both)]) if together else lambda *both: list(map(gradwatch.attach, *both))
        )
        assert weights == expected
        subjects = [finding.subject for watch in watches for finding in watch.findings]
        if sees_forward:
            assert (sum(watch.latest.step for watch in watches), subjects) == (210, ["total"])
        else:  # each watch takes every backward for its own
            assert set(subjects) == {"total"}
        for watch in watches:
            watch.detach()


def test_a_thousand_watches_leave_nothing_behind():
    def traces():
        optimizers, modules = sys.modules["torch.optim.optimizer"], nn.modules.module
        return (
            threading.active_count(),
            psutil.Process().num_fds(),
            nn.Module.__dict__["_compiled_call_impl"],
            nn.Parameter.__dict__["__new__"],
            torch.autograd._engine_run_backward,
            len(optimizers._global_optimizer_pre_hooks) + len(optimizers._global_optimizer_post_hooks),
            len(modules._global_parameter_registration_hooks) + len(modules._global_module_registration_hooks),
            len(gc.callbacks),
            os.listdir(),
        )

    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    step(model, opt)
    gc.collect()
    before = traces()
    for _ in range(1000):
        with gradwatch.attach(model, opt) as watch:
            step(model, opt)
    assert watch.latest.step == 1
    assert traces() == before
    del watch
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Graphs and each.round == 2][1:]


class Loud(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        Loud.calls += 1
        return super().__torch_function__(function, types, args, kwargs or {})


def odd_tensors():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.inference_mode():
            inference = torch.ones(8, 8)
        return {
            "meta": torch.ones(8, 8, device="meta"),
            "sparse": torch.eye(8).to_sparse(),
            "compressed": torch.eye(8).to_sparse_csr(),
            "nested": torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)]),
            "jagged": torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged),
            "complex": torch.ones(8, 8, dtype=torch.complex64),
            "quantised": torch.quantize_per_tensor(torch.ones(8, 8), 0.1, 0, torch.qint8),
            "float8": torch.ones(8, 8).to(torch.float8_e4m3fn),
            "empty": torch.ones(0, 8),
            "expanded": torch.ones(1, 1).expand(64, 64),
            "inference": inference,
            "subclass": torch.ones(8, 8).as_subclass(Loud),
        }


@pytest.mark.parametrize("kind", odd_tensors())
def test_odd_tensors_in_the_model_and_in_variables(kind):
    model, odd = mlp(), odd_tensors()[kind]
    model.register_buffer("odd_buffer", odd)
    model.odd_attribute = odd
    model._parameters["odd"] = odd
    model.act.lazy = nn.LazyLinear(3)
    opt = torch.optim.Adam([*model.body.parameters(), *model.head.parameters(), odd])
    Loud.calls = 0
    watch = gradwatch.attach(model, opt)
    total = 0
    for _ in range(40):
        loss = loss_of(model)
        loss.backward()
        opt.param_groups[0]["params"][-1:] = []
        opt.step()
        opt.param_groups[0]["params"].append(odd)
        total += loss
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 7))
    expect(watch, True, "graph_leak", "total", "total +=")
    assert Loud.calls == 0


def test_complex_and_sparse_parameters_that_nothing_steps():
    model = nn.ModuleDict({"wave": nn.Linear(6, 6, dtype=torch.complex64), "table": nn.Embedding(9, 6, sparse=True)})
    gain = nn.Parameter(torch.ones(()))
    opt = torch.optim.SGD([gain], lr=0.01)
    watch = gradwatch.attach(model, opt)
    for _ in range(6):
        (model["wave"](model["table"](torch.arange(3)).to(torch.complex64)).abs().sum() * gain).backward()
        opt.step()
    assert "`wave.weight`, `wave.bias` and `table.weight` get gradients" in watch.findings[0].message


def test_an_empty_model():
    model, x = nn.Identity(), torch.ones(2, requires_grad=True)
    opt = torch.optim.SGD([x], lr=0.1)
    watch = gradwatch.attach(model, opt)
    for _ in range(10):
        model(x).square().sum().backward()
        opt.step()
    assert (watch.latest.step, watch.findings, watch._agent.status().parameters) == (10, [], 0)


def test_a_graph_a_million_nodes_deep(watched, caplog):
    model, opt, watch = watched
    loss = loss_of(model)
    for _ in range(1_000_000):
        loss = -loss
    loss.backward()
    opt.step()
    assert watch.latest.nodes_built > 1_000_000
    assert watch.latest.graph_nodes is None
    assert "too long to walk whole (the limit is 24,000 nodes)" in caplog.text
    assert not watch.findings


def test_the_search_runs_none_of_the_users_code(watched):
    touched = []

    def trap(self, *args):
        touched.append(args)
        raise RuntimeError("touched")

    names = "__getattribute__ __getattr__ __repr__ __len__ __iter__ __getitem__ __bool__ __eq__ items keys values"
    traps = {**dict.fromkeys(names.split(), trap), "__class__": property(trap), "__hash__": object.__hash__}
    meta = type("Meta", (type,), {"__getattr__": trap, "__eq__": trap, "__repr__": trap, "__hash__": type.__hash__})
    model, opt, watch = watched
    hostile = [meta("Hostile", (base,), dict(traps))() for base in (object, list, dict, tuple, set)]
    model.__dict__["hostile"] = hostile
    by_object = {hostile[0]: []}
    kept = by_object[hostile[0]]
    for _ in range(40):
        kept.append(step(model, opt))
    expect(watch, True, "graph_leak", "kept", "kept.append")
    assert not touched


def test_a_search_that_is_cut_short_says_so(monkeypatch, watched):
    monkeypatch.setattr(searcher, "_USER_SECONDS", -1)
    monkeypatch.setattr(searcher, "_LIBRARY_SECONDS", -1)
    monkeypatch.setattr(graph_holders, "_SECONDS", -1)
    model, opt, watch = watched
    total = 0
    for index in range(70):
        total += step(model, opt)
        if index == 40:
            assert "ran out of time" in str(watch.findings[0])
            monkeypatch.undo()
    assert expect(watch, True, "graph_leak", "total", "total +=").number == 1


def test_odd_names_in_a_path(watched):
    model, opt, watch = watched
    meters = {'say "π"\n': 0}
    for _ in range(40):
        for key in meters:
            meters[key] += step(model, opt)
    assert eval(alarms(watch)[0].subject.replace("[...]", "[key]")) is meters[key]


def test_a_new_finding_on_every_step():
    model, found = nn.ModuleDict(), []
    opt = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    watch = gradwatch.attach(model, opt, on_finding=found.append)
    for index in range(MOST_FINDINGS + 20):
        model.clear()
        model[f"layer{index}"] = layer = nn.Linear(2, 2, bias=False)
        layer.weight.grad = torch.zeros(2, 2)
        layer.weight.data = torch.ones(1, 2)
        (layer.weight @ torch.ones(2)).sum().backward()
        opt.step()
    assert len(found) == MOST_FINDINGS + 20
    assert [each.subject for each in watch.findings] == [each.subject for each in found[20:]]


def test_a_deleted_working_directory(watched, tmp_path):
    model, opt, watch = watched
    tmp_path.rmdir()
    total = 0
    for _ in range(40):
        total += step(model, opt)
    assert watch.findings[0].location.startswith(__file__)
    assert frames.user_site().function == "test_a_deleted_working_directory"


@pytest.mark.parametrize(("ending", "state"), [("", "finished"), ("1 / 0", "failed"), ("exit(0)", "finished")])
def test_how_a_script_ends(ending, state):
    script = f"""
import atexit
atexit.register(lambda: print(watch._agent.status().state))
import torch, gradwatch
watch = gradwatch.attach(model := torch.nn.Linear(2, 2))
{ending}
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stdout.strip() == state, done.stderr


def test_nothing_is_watched_in_a_forked_child(watched):
    model, opt, watch = watched
    train(model, opt, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            train(model, opt, 2)
            watch.detach()
        finally:
            os._exit(watch.latest.step + len(agents()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
