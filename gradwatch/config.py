"""Settings, from keywords and GRADWATCH_* variables. A bad keyword raises; a bad variable warns."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gradwatch.detectors import RULES
from gradwatch.guard import log
from gradwatch.records import SEVERITIES, Finding, Severity


@dataclass(frozen=True)
class Settings:
    run: str | None = None
    host: str = "127.0.0.1"
    # None serves nothing.
    port: int | None = 19400
    log_dir: Path | None = None
    discovery_dir: Path | None = None
    pushgateway: str | None = None
    raise_on: Severity | None = None
    ignore: tuple[str, ...] = ()
    on_finding: Callable[[Finding], object] | None = None
    sample_every: int | None = None
    # From the environment only.
    token: str | None = None
    host_memory_limit: int | None = None
    oom_snapshot: bool = False

    def ignores(self, kind: str, subject: str) -> bool:
        for pattern in self.ignore:
            ignored, _, glob = pattern.partition(":")
            # A subject such as meters["loss"] is no glob for itself.
            if ignored == kind and (glob in ("", subject) or fnmatchcase(subject, glob)):
                return True
        return False


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def read_settings(**keywords: object) -> Settings:
    """Keywords that are not None win over variables, which win over the defaults."""
    values: dict[str, Any] = {"oom_snapshot": switched_on("GRADWATCH_OOM_SNAPSHOT")}
    for name, (variable, parse, check) in _OPTIONS.items():
        if keywords.get(name) is not None:
            try:
                values[name] = check(keywords[name])
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name} {error}") from None
        elif variable and (text := os.environ.get(variable, "").strip()):
            try:
                values[name] = None if (name, text) == ("port", "off") else check(parse(text))
            except (TypeError, ValueError) as error:
                log.warning("gradwatch: %s %s; using the default", variable, error)
    return Settings(**values)


def check_kind(kind: str) -> str:
    if kind not in RULES:
        close = difflib.get_close_matches(kind, RULES, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"names the unknown kind {kind!r}{hint}; expected one of {', '.join(RULES)}")
    return kind


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"must be a string, not {value!r}")
    if not value.strip():
        raise ValueError("must not be empty")
    return value


def _whole_number(least: int, most: int | None = None) -> Callable[[object], int]:
    expected = f"a whole number from {least} " + ("up" if most is None else f"to {most}")

    def check(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"must be {expected}, not {value!r}")
        if value < least or (most is not None and value > most):
            raise ValueError(f"must be {expected}, not {value}")
        return value

    return check


def _folder(value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"must be the path of a folder, not {value!r}")
    # Absolute, because the script may change its working directory later.
    path = Path(os.path.abspath(os.path.expanduser(value)))
    if os.path.isfile(path):
        raise ValueError(f"must be a folder, but {path} is a file")
    return path


def _gateway(value: object) -> str:
    text = _text(value)
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in url
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be an http(s) URL or host:port, such as http://gateway:9091")
    return url.rstrip("/")


def _severity(value: object) -> object:
    if value not in SEVERITIES:
        raise ValueError(f"must be one of {', '.join(SEVERITIES)}, not {value!r}")
    return value


def _patterns(value: object) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"must be kinds or 'kind:subject-glob' strings, not {pattern!r}")
        check_kind(pattern.partition(":")[0])
    return tuple(map(str, patterns))


def _callback(value: object) -> object:
    if not callable(value):
        raise TypeError(f"must be a function that takes a Finding, not {value!r}")
    return value


def _parse_number(text: str) -> object:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _parse_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"must be a size such as 64GiB or 500MB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


# Kubernetes sets GRADWATCH_PORT for any Service of that name, hence METRICS in the address variables.
_OPTIONS: dict[str, tuple[str | None, Callable[[str], object], Callable[[object], object]]] = {
    "run": ("GRADWATCH_RUN", str, _text),
    "host": ("GRADWATCH_METRICS_HOST", str, _text),
    "port": ("GRADWATCH_METRICS_PORT", _parse_number, _whole_number(0, 65535)),
    "log_dir": ("GRADWATCH_LOG_DIR", str, _folder),
    "discovery_dir": ("GRADWATCH_DISCOVERY_DIR", str, _folder),
    "pushgateway": ("GRADWATCH_PUSHGATEWAY", str, _gateway),
    "raise_on": ("GRADWATCH_RAISE_ON", str.lower, _severity),
    "ignore": ("GRADWATCH_IGNORE", _parse_list, _patterns),
    "on_finding": (None, str, _callback),
    "sample_every": ("GRADWATCH_SAMPLE_EVERY", _parse_number, _whole_number(1)),
    "token": ("GRADWATCH_METRICS_TOKEN", str, _text),
    "host_memory_limit": ("GRADWATCH_HOST_MEMORY_LIMIT", _parse_bytes, _whole_number(1)),
}
