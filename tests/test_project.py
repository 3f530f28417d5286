"""The ties between the code, its layout, what is generated from it, and the docs."""

import ast
import graphlib
import re

import pytest

from gradwatch.config import VARIABLES
from gradwatch.records import CHECKS
from gradwatch.rules import RULES
from tests.support import ROOT
from tools import generate

BASE = {"records", "status", "profiles", "module_tree", "pictures", "plans", "snapshots", "config", "kinds", "support"}
WAYS_IN = {"__init__", "__main__", "cli", "watch", "testing"}
# Each of these may import the base, and those that come before it.
SUBJECTS = ("read", "patches", "model", "events", "heap", "graphs", "gradients", "memory", "speed", "profiling")
SUBJECTS += ("ranks", "run")
# What each part may import, beside itself and the base.
ARROWS = {
    **dict.fromkeys(BASE, frozenset()),
    **{subject: set(SUBJECTS[:index]) for index, subject in enumerate(SUBJECTS)},
    "rules": set(SUBJECTS),
    "repair": set(SUBJECTS),
    "report": set(),
    "sinks": {"report"},
    "core": {*SUBJECTS, "rules", "repair", "sinks"},
    "launch": {*SUBJECTS, "core", "sinks", "report"},
    "commands": {"launch", "report"},
    # They are scripts, like a user's.
    "demos": {"__init__"},
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gradwatch").rglob("*.py")
}


def imports(source):
    """The modules of ours that it names: in any import statement, or in a string for `load` or `sys.modules`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in MODULES else node.module for name in inner)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("load", "sys.modules.get"):
            names.add(getattr(node.args[0], "value", None))
    return {name for name in names if isinstance(name, str) and name.split(".")[0] == "gradwatch"}


def part(module):
    return (*module.split("."), "__init__")[1]


IMPORTS = {module: imports(path.read_text()) for module, path in MODULES.items()}


@pytest.mark.parametrize(
    "line",
    [
        "import gradwatch.core.agent",
        "from gradwatch.core import agent",
        "def late():\n    from gradwatch.core.agent import Agent",
        "load('gradwatch.core.agent')",
    ],
)
def test_every_form_of_import_is_seen(line):
    assert imports(line) == {"gradwatch.core.agent"}


def test_imports_follow_the_arrows():
    assert set(map(part, MODULES)) == WAYS_IN | set(ARROWS)
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert [other for _, other in pairs if other not in MODULES] == []
    bound = [(module, other) for module, other in pairs if part(module) not in WAYS_IN]
    assert [pair for pair in bound if part(pair[1]) not in {part(pair[0]), *BASE, *ARROWS[part(pair[0])]}] == []


def test_there_is_no_import_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)


def test_a_rule_is_one_file_that_no_other_imports_and_has_its_test():
    files = {rule.__module__ for rule in RULES}
    assert files == {module for module, path in MODULES.items() if "KIND = Kind(" in path.read_text()}
    assert [module for module, others in IMPORTS.items() if others & files] == ["gradwatch.rules"]
    for rule in RULES:
        _, _, family, name = rule.__module__.split(".")
        assert name == rule.kind.name
        # A rule that needs several processes has system tests alone.
        assert any(
            (ROOT / folder / f"test_{name}.py").exists() for folder in (f"tests/rules/{family}", "tests/system/ranks")
        )


def test_some_kind_breaks_each_check():
    assert {rule.kind.check for rule in RULES} == {*CHECKS, None} - {"exit"}


def test_what_is_generated_is_current():
    assert list(generate.stale_files()) == [], "run: python -m tools.generate"


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    assert [variable for variable in VARIABLES if variable not in text] == []


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
