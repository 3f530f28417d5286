import re
import runpy

from tests.support import ROOT


def test_torch_pruning_is_reported_and_repaired(capsys):
    runpy.run_path(str(ROOT / "examples/prune_resnet.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Without resync(), 1 of 24 parameters train" in printed
    assert "With resync(), 24 of 24 parameters train" in printed


def test_the_code_of_the_pruning_page_runs(tmp_path, capsys, caplog):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pruning.md").read_text(), re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    names = runpy.run_path("page.py")
    assert "state carried: `0.weight`, `0.bias` and `2.weight`" in capsys.readouterr().out
    assert names["average"][0].weight_orig.shape == (24, 8)
    assert (names["resumed"][0].out_features, names["resumed"][2].in_features) == (24, 24)
    assert "reset" not in caplog.text
