import pytest

from gradwatch.cli import main
from gradwatch.kinds import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_explain(capsys, kind):
    assert main(["explain", kind]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert all(" ".join(part.split()) in printed for part in (KINDS[kind].meaning, KINDS[kind].after))


def test_explain_an_unknown_kind(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "graph-leak"])
    assert "did you mean 'graph_leak'" in capsys.readouterr().err
