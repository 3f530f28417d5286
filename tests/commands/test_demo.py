import re

from gradwatch.cli import main


def test_demo(capsys, tmp_path):
    assert main(["demo"]) == 0
    broken, _, fixed = capsys.readouterr().out.partition("2. The same loop")
    assert re.findall(r"^gradwatch \w+\[(\w+)\]", broken, re.MULTILINE) == ["graph_leak", "stale_parameter"]
    assert "total += loss" in broken
    assert "findings: 0" in fixed
    assert not list(tmp_path.iterdir())
