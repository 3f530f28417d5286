import gc
import os
import shutil
import signal
import sys
import threading

import pytest
import torch

import gradwatch
from gradwatch.core import ended_watches
from gradwatch.core.agent import agents
from gradwatch.events import sampling
from gradwatch.heap import referrers
from gradwatch.heap.search import Search
from gradwatch.memory import nvml
from gradwatch.rules.leaks.finished_models import trials
from gradwatch.support import messages
from tests.kit import eventful_run, mlp
from tests.standins import fake_nvml
from tests.standins.fake_cuda import FakeCuda
from tests.support import program

# Inherited by subprocesses.
os.environ["GRADWATCH_RAISE_INTERNAL"] = "1"
os.environ["GRADWATCH_METRICS_PORT"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Tests read a message straight after its step, however busy the machine is.
messages._PATIENCE_SECONDS = 30
# What other tests have imported counts towards this limit, though it is frozen and no scan goes through it.
referrers._MAX_HEAP_BLOCKS = sys.maxsize
# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Those that take longest start first, so that no worker is left to finish alone. The drill and the stack mostly wait.
_LONGEST = (
    "tests/system/test_stand_in",
    "tests/system/deploy/test_drill",
    "tests/system/deploy/test_stack",
    "tests/system/trainers",
    "tests/system/endings",
    "tests/system/test_manual",
)
# These tests share no set-up, so they go to the workers one by one. They come last, and fill the gaps.
_LOOPS = ("tests/system/test_loops.py", "tests/system/crossed")
_FOREIGN = ("tests.", "tools.", "benchmarks.")


def pytest_collection_modifyitems(items):
    def turn(item):
        if item.nodeid.startswith(_LONGEST):
            return 0
        if item.nodeid.startswith(_LOOPS):
            return 3
        return 1 if item.nodeid.startswith("tests/system") else 2

    items.sort(key=turn)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Gives each worker whole files, since a file's tests share their fixtures, but single loops."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return nodeid if nodeid.startswith(_LOOPS) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


class _Freezer:
    """Keeps what was imported out of the collector's sight.

    A collection or a search of the heap would otherwise spend a quarter of a second on the objects of `torch._dynamo`,
    which the first optimizer imports, and more once a test has imported a library such as transformers.
    """

    # Fewer new modules than this cost less than the collection that must come before a freeze.
    _MIN_NEW_MODULES = 50

    def __init__(self):
        self._modules = 0

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if len(sys.modules) >= self._modules + self._MIN_NEW_MODULES:
            self._modules = len(sys.modules)
            gc.collect()
            gc.freeze()


def pytest_configure(config):
    config.pluginmanager.register(_Freezer())


@pytest.fixture(autouse=True)
def searches_stay_in_their_test(request, monkeypatch):
    """Keeps a search for a holder out of the other test files, and out of pytest, to which `caplog` leads.

    They count as the user's objects, and each search would spend all of its time on them.
    """
    others = [module for name, module in list(sys.modules.items()) if name.startswith(_FOREIGN)]
    foreign = {id(part) for module in others if module is not request.module for part in (module, vars(module))}
    foreign.update(map(id, (request.node, request.session, request.config, request._fixturemanager)))
    begin = Search.__init__

    def begin_within_the_test(search, *arguments, barred=(), **options):
        begin(search, *arguments, barred=[*barred, *foreign], **options)

    monkeypatch.setattr(Search, "__init__", begin_within_the_test)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """A warning starts a run log in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_watch_outlives_its_test():
    before = set(threading.enumerate())
    yield
    for agent in agents():
        agent.close()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("gradwatch-"):
            thread.join(30)
            assert not thread.is_alive(), f"{thread.name} outlived its test"
    # The next test's watch would otherwise report how these ended, to this test's outputs.
    ended_watches.forget()


@pytest.fixture(autouse=True)
def clean_process():
    torch.manual_seed(0)
    trials.__init__()
    interval = sys.getswitchinterval()
    yield
    sys.setswitchinterval(interval)
    was_collecting = gc.isenabled()
    gc.enable()
    assert was_collecting, "the collector was left off"


@pytest.fixture
def dense_sampling(monkeypatch):
    """Samples the steps that a small model gets, for a test that counts on them. A slow machine would get fewer."""
    monkeypatch.setattr(sampling, "_SECONDS_PER_DOUBLING", 60)


@pytest.fixture
def earlier_objects_hidden():
    """Keeps the optimizers that earlier tests have left alive from a scan of the heap."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[True, False], ids=["faulty", "fixed"])
def faulty(request):
    return request.param


@pytest.fixture
def watched():
    """A small network, its optimizer and their watch."""
    model = mlp()
    opt = torch.optim.Adam(model.parameters(), lr=1e-2)
    return model, opt, gradwatch.attach(model, opt)


@pytest.fixture(scope="module")
def bare():
    """The weights of `eventful_run` unwatched."""
    return eventful_run(lambda *_: None)


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch.setattr)


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    return fake_nvml.build(tmp_path_factory.mktemp("nvml"), compiler=program("gcc"))


@pytest.fixture
def driver(driver_library, tmp_path, monkeypatch):
    """A copy of the library for each test, so that none inherits another's variables."""
    monkeypatch.setattr(nvml, "POLL_SECONDS", 0.01)
    return fake_nvml.install(shutil.copy(driver_library, tmp_path), monkeypatch.setattr)
