import runpy

from tests.support import ROOT


def test_torch_pruning_is_reported_and_repaired(capsys):
    runpy.run_path(str(ROOT / "examples/prune_resnet.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Without resync(), 1 of 24 parameters train" in printed
    assert "With resync(), 24 of 24 parameters train" in printed
