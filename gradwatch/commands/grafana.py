"""`gradwatch grafana push`: creates or updates the gradwatch folder and its dashboards in a Grafana."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from typing import Any
from urllib.parse import urlsplit

from gradwatch.commands import assets

TOKEN_VARIABLE = "GRAFANA_TOKEN"
_FOLDER_UID = "gradwatch"
_TIMEOUT_SECONDS = 15.0


class _PushError(Exception):
    """Its text is the whole cause, for the user."""


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("grafana", help="put the dashboards in a Grafana")
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    summary = "create or update the gradwatch folder and its dashboards"
    push = actions.add_parser("push", help=summary, description=f"{summary}, with the token in {TOKEN_VARIABLE}")
    push.add_argument("--url", required=True, help="Grafana's address, such as http://127.0.0.1:3000")
    push.set_defaults(handle=handle)


def handle(options: argparse.Namespace) -> int:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    try:
        _push(_checked_url(options.url), _checked_token(token))
    except _PushError as error:
        # A server may quote the request back.
        cause = str(error).replace(token, "[token]") if token else str(error)
        print(f"gradwatch grafana push: {' '.join(cause.split())[:400]}", file=sys.stderr)
        return 1
    return 0


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise _PushError("--url must be Grafana's base address, such as http://127.0.0.1:3000")
    if parts.username is not None:
        raise _PushError(f"--url must not hold a login; put a service account token in {TOKEN_VARIABLE}")
    return url.rstrip("/")


def _checked_token(token: str) -> str:
    if not token:
        raise _PushError(f"set {TOKEN_VARIABLE} to the token of a service account with the Editor role")
    if not re.fullmatch(r"[!-~]+", token):
        raise _PushError(f"{TOKEN_VARIABLE} holds a space or a character that no token has")
    return token


def _push(url: str, token: str) -> None:
    try:
        from grafana_client import GrafanaApi, TokenAuth
    except ImportError:
        raise _PushError(
            "grafana-client is missing. Install gradwatch with its [grafana] extra, "
            "apart from your training environment: it replaces urllib3"
        ) from None
    # Not from_url(), which drops the brackets of an IPv6 address and needs a path to end in a slash.
    parts = urlsplit(url)
    grafana = GrafanaApi(
        TokenAuth(token=token),
        protocol=parts.scheme,
        host=parts.netloc,
        url_path_prefix=f"{parts.path}/".lstrip("/"),
        timeout=_TIMEOUT_SECONDS,
    )
    dashboards = [json.loads(path.read_bytes()) for path in sorted(assets.folder("dashboards").glob("*.json"))]
    subject = "the folder"
    try:
        _ensure_folder(grafana)
        for dashboard in dashboards:
            subject = f"the dashboard {dashboard['title']!r}"
            saved = grafana.dashboard.update_dashboard(
                {
                    "dashboard": {**dashboard, "id": None},
                    "folderUid": _FOLDER_UID,
                    "overwrite": True,
                    "message": "gradwatch grafana push",
                }
            )
            _expect(saved, dashboard["uid"])
            print(f"{dashboard['title']}: {url}/d/{dashboard['uid']}")
    except Exception as error:
        # The client lets through the errors of its HTTP library and its JSON parser, besides its own.
        raise _PushError(_cause(error, url, subject)) from None


def _ensure_folder(grafana: Any) -> None:
    try:
        folder = grafana.folder.get_folder(_FOLDER_UID)
    except Exception as error:
        # Grafana also says 403 of a folder that does not exist, to an account that may not see every folder.
        if getattr(error, "status_code", None) not in (403, 404):
            raise
        folder = grafana.folder.create_folder("gradwatch", uid=_FOLDER_UID)
    _expect(folder, _FOLDER_UID)


def _expect(answer: object, uid: str) -> None:
    if not isinstance(answer, dict) or answer.get("uid") != uid:
        raise ValueError("not Grafana's answer")


def _cause(error: Exception, url: str, subject: str) -> str:
    status = getattr(error, "status_code", None)
    answer = getattr(error, "response", None)
    detail = answer.get("message", "no reason given") if isinstance(answer, dict) else "no reason given"
    if status == 401:
        return f"Grafana rejected the token in {TOKEN_VARIABLE}: it is wrong or has expired"
    if status == 403:
        return f"the token may not write {subject}: its service account needs the Editor role"
    if status in (409, 412):
        return f"{subject} conflicts with one that Grafana has ({detail}); rename or delete that one"
    if status in (404, 405) or (status and status < 400) or isinstance(error, ValueError):
        return f"{url} does not answer as Grafana does; check the address and its path"
    if status:
        return f"Grafana refused {subject} with HTTP {status} ({detail})"
    while (inner := error.__cause__ or error.__context__) and isinstance(inner, Exception):
        error = inner
    return f"cannot reach {url} ({error})"
