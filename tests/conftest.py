import os
import signal
import sys
import threading

import pytest

# Before any test imports gradwatch, and inherited by subprocesses.
os.environ["GRADWATCH_RAISE_INTERNAL"] = "1"
os.environ["GRADWATCH_METRICS_PORT"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"
# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """A warning starts a run log in the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_watch_outlives_its_test():
    before = set(threading.enumerate())
    yield
    if module := sys.modules.get("gradwatch.core.agent"):
        for agent in module.agents():
            agent.close()
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("gradwatch-"):
            thread.join(30)
            assert not thread.is_alive(), f"{thread.name} outlived its test"
