import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from gradwatch.cli import main
from gradwatch.commands import assets
from gradwatch.commands.drill.config import read_config
from gradwatch.commands.drill.outcome import Outcome, report
from gradwatch.commands.drill.receiver import Message
from gradwatch.commands.drill.scenarios import SCENARIOS
from tests.sinks.servers import DEBIAN_NAMES, http_server
from tests.support import ROOT, program

ROUTING = Path("deploy/alertmanager/alertmanager.yml")


@pytest.fixture
def programs():
    return list(map(program, DEBIAN_NAMES.values()))


@pytest.fixture(autouse=True)
def deploy_folder(own_folder):
    for name in ("prometheus", "alertmanager"):
        shutil.copytree(ROOT / "deploy" / name, f"deploy/{name}")


def send_pages_to_slack(url):
    routing = yaml.safe_load(ROUTING.read_text())
    routing["receivers"][0]["slack_configs"] = [{"api_url": url}]
    ROUTING.write_text(yaml.safe_dump(routing))


def test_the_quick_drill_reaches_an_operators_own_receivers(programs, capsys, monkeypatch):
    heard = {"/slack": [], "/hook": []}

    def answer(method, path, headers, body):
        heard[path].append(json.loads(body))
        return 200, "ok"

    # Meant for the operator's own jobs, this would hide the leak.
    monkeypatch.setenv("GRADWATCH_IGNORE", "graph_leak")
    with http_server(answer) as url:
        send_pages_to_slack(f"{url}/slack")
        status = main(["drill", "--quick", "--deploy", "deploy", "--webhook", f"{url}/hook"])
    printed = capsys.readouterr()
    assert status == 0, printed.out + printed.err
    assert set(re.findall(r"^([a-z]+) +(\w+) +\d.*? s *(?:Gradwatch(\w+))?", printed.out, re.MULTILINE)) == {
        ("leak", "quiet", "Leak"),
        ("desync", "page", "Desync"),
        ("nan", "page", "NotLearning"),
        ("hang", "quiet", "Stalled"),
        ("deadlock", "page", "NotLearning"),
        ("deadlock", "quiet", "Stalled"),
        ("drift", "page", "Desync"),
        ("crash", "page", "Desync"),
        ("crash", "quiet", "Vanished"),
        ("restart", "page", "Desync"),
        ("kill", "quiet", "Vanished"),
        ("finish", "nobody", ""),
        ("namesakes", "nobody", ""),
    }
    assert {each["groupLabels"]["run"] for each in heard["/hook"]} == {s.run for s in SCENARIOS.values() if s.expected}
    pages = {each["attachments"][0]["title"]: each["attachments"][0]["text"] for each in heard["/slack"]}
    assert len(pages) == 6
    line = (ROOT / "gradwatch/demos/drill.py").read_text().split("\n").index("        torch.distributed.barrier()") + 1
    assert (
        f"'rank 1' (drill.py:{line}) holds up the whole job" in pages["[critical] GradwatchNotLearning: drill-deadlock"]
    )
    page = pages["[critical] GradwatchDesync: drill-restart"]
    assert re.search(r"'0\.weight' \(drill\.py:\d+\).*\nFix: call gradwatch\.resync\(\)", page)


@pytest.mark.parametrize(
    ("scenario", "sent", "problem"),
    [
        ("restart", None, "nobody was sent GradwatchDesync"),
        ("leak", ("GradwatchLeak", "`other` (drill.py:3) retains graphs"), "GradwatchLeak did not name the culprit"),
        ("namesakes", ("GradwatchRanksDisagree", "\x1b[2J"), "GradwatchRanksDisagree was a false alarm"),
    ],
)
def test_a_lost_a_vague_and_a_false_page_each_fail_it(scenario, sent, problem):
    messages = [Message(75.0, "page", "run", *sent, fix="")] if sent else []
    text = report([Outcome(SCENARIOS[scenario], messages, 5.0, 100.0)])
    assert text.endswith(f"FAILED {scenario}: {problem}")
    assert ("page  1 min 10 s" if sent else "nobody  1 min 35 s") in text
    assert "\x1b" not in text


def test_real_destinations_are_used_only_if_their_folder_is_named(monkeypatch):
    send_pages_to_slack("http://127.0.0.1:1/")
    monkeypatch.setattr(assets, "folder", Path)
    assert read_config().alertmanager["receivers"] == [{"name": "page"}, {"name": "quiet"}]
    assert "slack_configs" in read_config(Path()).alertmanager["receivers"][0]


def test_without_quick_the_rules_and_routes_are_the_shipped_ones():
    config = read_config()
    assert config.rules == yaml.safe_load(Path("deploy/prometheus/alerts.yml").read_text())
    assert config.alertmanager == yaml.safe_load(ROUTING.read_text())
    assert config.scraping["pushgateway"] == {"honor_labels": True, "scrape_interval": "15s", "scrape_timeout": "15s"}


@pytest.mark.parametrize(
    ("arguments", "routing", "cause"),
    [
        (["lake"], None, "there is no scenario 'lake'; expected any of leak, desync"),
        (["--webhook", "example.com/hook"], None, "--webhook takes a URL"),
        (["--deploy", "nowhere"], None, "cannot read nowhere/prometheus/prometheus.yml"),
        (["--deploy", "deploy"], "a: 1\nb: hunter2: [", "alertmanager.yml is not YAML at line 2"),
        (["--deploy", "deploy"], "receivers: page", "alertmanager.yml has no list of receivers"),
        (["--deploy", "deploy"], "{route: {receiver: typo}, receivers: [name: page]}", 'undefined receiver \\"typo'),
    ],
)
def test_bad_input_is_named(programs, capsys, arguments, routing, cause):
    if routing:
        ROUTING.write_text(routing)
    assert main(["drill", *arguments]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "hunter2" not in said


def test_a_missing_program_is_named(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["drill"]) == 2
    assert "alertmanager is not on PATH" in capsys.readouterr().err
