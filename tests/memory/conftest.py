import pytest

from gradwatch.probes.memory import nvml
from tests.memory import fake_nvml
from tests.memory.fake_cuda import FakeCuda
from tests.support import program


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch.setattr)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A library of its own for each test, so that none inherits another's variables."""
    monkeypatch.setattr(nvml, "POLL_SECONDS", 0.01)
    return fake_nvml.install(fake_nvml.build(tmp_path, compiler=program("gcc")), monkeypatch.setattr)
