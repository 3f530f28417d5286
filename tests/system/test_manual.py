"""Runs the commands and the snippets of the manual, as they stand there."""

import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.sinks.servers import http_server
from tests.support import ROOT, program
from tests.system.scripts import environment, write

PAGES = {page.name: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
# Commands by how they start, each with the test that runs its like; None where no test can.
ELSEWHERE = {
    r"docker |tools/gpu|cd deploy|export ": None,
    r"tests/(run|quick)|\.ci/run|benchmarks/run|tools/versions": None,
    r"python3 -m venv|pip install|gradwatch demo": "launch/test_installed.py",
    r"gradwatch drill": "deploy/test_drill.py",
    r"gradwatch inspect": "commands/test_inspect.py",
    r"GRAFANA_TOKEN=": "commands/test_grafana.py",
    r"STAND_IN=": "test_stand_in.py",
}
SETUP = """
    import torch
    from tests.kit import mlp, step, train

    def build():
        return (model := mlp()), torch.optim.Adam(model.parameters())

    def train_step():
        return step(model, opt)

    model, opt = build()
"""
LEAKS = "losses = [train_step() for _ in range(60)]\n"


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def test_the_commands_run():
    program("jq")
    write("train.py", SETUP, LEAKS)
    write("my_package/train.py", SETUP, LEAKS)
    lines = (line for page in PAGES for block in blocks("sh", page) for line in block.splitlines())
    commands = dict.fromkeys(line.partition("#")[0].strip() for line in lines)
    commands = [each for each in commands if not re.match("|".join(ELSEWHERE), each)]
    assert all((ROOT / "tests/system" / test).exists() for test in filter(None, ELSEWHERE.values()))
    # Those that read logs come after those that write them.
    commands.sort(key=lambda command: bool(re.match("gradwatch (report|compare)|jq", command)))
    variables = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    heard = []
    with http_server(lambda *request: heard.append(request) or (200, "ok")) as webhook:
        for command in commands:
            command = re.sub(r"https://hooks\S+", webhook, command)
            command = command.replace("--nproc-per-node 8", "--standalone --local-addr 127.0.0.1")
            named = {"GRADWATCH_RUN": "sweep-7"} if command.startswith("accelerate") else {}
            done = subprocess.run(command, shell=True, env=variables | named, capture_output=True, text=True)
            assert done.returncode == (3 if "--fail-on" in command else 0), command + done.stderr
            assert done.stdout + done.stderr, command + done.stderr
            assert not re.search("gradwatch run|^gradwatch report$", command) or "losses" in done.stdout + done.stderr
    assert len(commands) > 15 and len(heard) == 1


# The others are run by test_examples.py, test_trackers.py and test_contributing.py.
@pytest.mark.parametrize(
    "page",
    sorted({page for page in PAGES if blocks("python", page)} - {"pruning.md", "trackers.md", "CONTRIBUTING.md"}),
)
def test_the_snippets_run(page):
    for block in blocks("python", page):
        if not block.startswith(("%", "# train.py")):  # in launch/test_extension.py, and below
            write("snippet.py", "import gradwatch\n", textwrap.dedent(SETUP), block, "train_step()\n")
            names = runpy.run_path("snippet.py")
            tests = [value for name, value in names.items() if name.startswith("test_")]
            assert [test() for test in tests] or names["watch"].verdict == "clean"


def test_the_leak_of_the_manual_prints_what_the_page_shows_and_its_fix_works():
    (script,) = blocks("python", "leaks.md")
    (shown,) = blocks("text", "leaks.md")

    def printed(source):
        Path("train.py").write_text(source)
        command = [sys.executable, "-m", "gradwatch", "run", "train.py"]
        return subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stderr

    assert shown in printed(script)
    assert "verdict: clean" in printed(script.replace("+= loss", "+= loss.item()"))
