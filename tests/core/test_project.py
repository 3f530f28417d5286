"""The commands, and the ties between the code, its layout and its docs."""

import ast
import re

import pytest

from gradwatch.cli import main
from gradwatch.config import _OPTIONS
from gradwatch.detectors import RULES
from tests.support import ROOT
from tools import findings_page

LAYERS = ("probes", "detectors", "sinks")


def test_demo(capsys, tmp_path):
    assert main(["demo"]) == 0
    broken, _, fixed = capsys.readouterr().out.partition("2. The same loop")
    assert re.findall(r"^gradwatch \w+\[(\w+)\]", broken, re.MULTILINE) == ["graph_leak", "stale_parameter"]
    assert "total += loss" in broken
    assert "findings: 0" in fixed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", RULES)
def test_explain(capsys, kind):
    assert main(["explain", kind]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert all(" ".join(part.split()) in printed for part in (RULES[kind].meaning, RULES[kind].after))


def test_explain_an_unknown_kind(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "graph-leak"])
    assert "did you mean 'graph_leak'" in capsys.readouterr().err


def test_the_page_of_findings_is_current():
    assert findings_page.PAGE.read_text() == findings_page.render(), "run: python -m tools.findings_page"


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [variable for variable, _, _ in _OPTIONS.values() if variable and variable not in text] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_probes_detectors_and_sinks_do_not_import_one_another(layer):
    forbidden = tuple(f"gradwatch.{other}" for other in (*LAYERS, "monitors") if other != layer)
    imports = [
        (path.name, node.module)
        for path in (ROOT / "gradwatch" / layer).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    assert imports
    # The metrics list every kind, so that each series exists from the start.
    assert [pair for pair in imports if pair[1].startswith(forbidden) and pair[1] != "gradwatch.detectors"] == []
