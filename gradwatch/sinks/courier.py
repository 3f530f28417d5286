"""A program that sends one message through Apprise, or only checks its URLs. `notifier.py` starts it.

It reads its order from stdin, and prints what went wrong. It never prints a URL, and imports nothing of gradwatch.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_LONGEST_LIFE_SECONDS = 60
_TRIES = 3
# A try that took longer may have arrived all the same, and is not repeated.
_REFUSED_WITHIN_SECONDS = 3
# A rank whose peer has died waits this long for that one to say why.
_ECHO_SECONDS = 2
# How long a message counts as sent. Where launches cannot be told apart, the next one should soon be heard.
_SENT_SECONDS, _SENT_SECONDS_UNKNOWN_LAUNCH = 3600, 600
_MOST_WHOLE = 10


def main() -> None:
    order = json.load(sys.stdin)
    sys.path[:] = order["path"]
    timer = threading.Timer(_LONGEST_LIFE_SECONDS, _give_up)
    timer.daemon = True
    timer.start()
    items = _claim(order) if "items" in order else None
    if items == []:
        return
    try:
        import apprise
    except ImportError:
        print("it needs Apprise: pip install 'gradwatch[notify]'")
        return

    def deliver(number: int, url: str) -> str:
        sender = apprise.Apprise()
        # Apprise knows Slack's and Discord's own addresses. Any other on the web is a plain webhook.
        if not (sender.add(url) or sender.add(re.sub(r"(?i)^http(?=s?://)", "json", url))):
            return f"URL {number} is not one that Apprise knows, such as slack://TOKEN or https://HOST/PATH"
        if items is None or _send(sender, *_compose(order, items)):
            return ""
        return f"URL {number} ({sender[0].service_name}) did not take it"

    with ThreadPoolExecutor() as pool:
        print("; ".join(filter(None, pool.map(deliver, range(1, len(order["urls"]) + 1), order["urls"]))))


def _give_up() -> None:
    with contextlib.suppress(OSError):
        print(f"there was no answer in {_LONGEST_LIFE_SECONDS} seconds", flush=True)
    os._exit(1)


def _send(sender: Any, title: str, body: str) -> bool:
    for attempt in range(_TRIES):
        time.sleep(attempt)
        started = time.monotonic()
        if sender.notify(body=body, title=title, notify_type="warning", body_format="text"):
            return True
        if time.monotonic() - started > _REFUSED_WITHIN_SECONDS:
            break
    return False


def _compose(order: dict[str, Any], items: list[dict[str, Any]]) -> tuple[str, str]:
    items = sorted(items, key=lambda item: (not item["is_crash"], not item["title"].startswith("critical")))
    more = f", and {len(items) - 1} more" if len(items) > 1 else ""
    texts = [item["text"] if index < _MOST_WHOLE else item["title"] for index, item in enumerate(items)]
    return f"gradwatch, run {order['run']}: {items[0]['title']}{more}", "\n\n".join([*texts, order["footer"]])


def _claim(order: dict[str, Any]) -> list[dict[str, Any]]:
    """The items that no other rank has taken. Where a folder cannot be written, it is better to send them twice."""
    lifetime = _SENT_SECONDS if order["launch"] else _SENT_SECONDS_UNKNOWN_LAUNCH
    folders = list(map(Path, order["folders"]))
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            for old in folder.iterdir():
                if time.time() > old.stat().st_mtime + int(old.suffix[1:] if old.suffix[1:].isdecimal() else 0):
                    old.unlink()

    def is_first(key: str) -> bool:
        digest = hashlib.sha256(json.dumps([order["urls"], order["run"], order["launch"], key]).encode()).hexdigest()
        for folder in folders:
            try:
                (folder / f"{digest}.{lifetime}").touch(exist_ok=False)
            except FileExistsError:
                return False
            except OSError:
                continue
        return True

    taken = [item for item in order["items"] if not item["is_echo"] and is_first(item["key"])]
    if any(item["is_crash"] for item in taken):
        is_first("a crash")
    if echoes := [item for item in order["items"] if item["is_echo"]]:
        time.sleep(_ECHO_SECONDS)
        taken += echoes[:1] if is_first("a crash") else []
    return taken


if __name__ == "__main__":
    main()
