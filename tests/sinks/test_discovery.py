import json
import os
import socket
import time
from contextlib import closing

from gradwatch.config import Settings
from gradwatch.sinks import discovery
from gradwatch.sinks.endpoints import Endpoint
from gradwatch.support.guard import Guard
from tests.sinks.parts import Watched, scrape
from tests.support import wait_for


def serving(folder, **settings):
    return closing(Endpoint(Watched(), Settings(port=0, discovery_dir=folder, **settings), Guard()))


def entry_in(folder):
    return wait_for(lambda: next(folder.glob("*.json"), None))


def test_the_entry_lasts_as_long_as_the_watch(tmp_path):
    folder = tmp_path / "not" / "there"
    with serving(folder) as endpoint:
        entry = entry_in(folder)
        assert json.loads(entry.read_text())[0]["targets"] == [endpoint.url.removeprefix("http://")]
        assert entry.stat().st_mode & 0o004
    assert list(folder.iterdir()) == []


def test_a_job_on_every_interface_gives_its_host_name(tmp_path):
    with serving(tmp_path, host="0.0.0.0", token="closed") as endpoint:
        port = endpoint.url.rpartition(":")[2]
        assert json.loads(entry_in(tmp_path).read_text())[0]["targets"] == [f"{socket.gethostname()}:{port}"]


def test_only_the_entries_of_long_dead_jobs_are_removed(tmp_path):
    ours = json.dumps([{"targets": ["node:1"], "labels": {}}])
    files = {
        "gradwatch-dead-1.json": (ours, 2),
        "gradwatch-alive-1.json": (ours, 0.5),
        "gradwatch-byhand-1.json": ('[{"targets": ["node:1"]}]', 2),
        "others.json": (ours, 2),
    }
    for name, (text, hours) in files.items():
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (time.time() - 3600 * hours,) * 2)
    with serving(tmp_path):
        wait_for(lambda: not (tmp_path / "gradwatch-dead-1.json").exists())
    assert {path.name for path in tmp_path.iterdir()} == files.keys() - {"gradwatch-dead-1.json"}


def test_a_deleted_entry_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "REFRESH_SECONDS", 0.05)
    with serving(tmp_path):
        (entry := entry_in(tmp_path)).unlink()
        assert entry_in(tmp_path) == entry


def test_a_folder_that_cannot_be_written_is_said_and_survived(tmp_path, caplog):
    (tmp_path / "file").touch()
    with serving(tmp_path / "file" / "folder") as endpoint:
        wait_for(lambda: "cannot write to the discovery folder" in caplog.text)
        assert scrape(endpoint.url)
