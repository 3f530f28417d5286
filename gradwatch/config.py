"""Settings, from keywords and GRADWATCH_* variables. A bad keyword raises; a bad variable warns."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gradwatch.kinds import KINDS
from gradwatch.records import SEVERITIES, Finding, Severity
from gradwatch.support.interrupts import pass_on
from gradwatch.support.messages import say
from gradwatch.support.wording import printable

_PREFIX = "GRADWATCH_"
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("", "0", "false", "f", "no", "n", "off")
_SWITCHES = ("GRADWATCH_DISABLE", "GRADWATCH_OOM_SNAPSHOT", "GRADWATCH_RAISE_INTERNAL")
# Variables that are no misspelling: Kubernetes sets some for any Service named gradwatch*, and our compose file one.
_SET_BY_OTHERS = re.compile(r"\w+_(SERVICE_(HOST|PORT)|PORT_\d+_|PORT=(tcp|udp|sctp)://)|GRADWATCH_SOURCE=")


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
    # Secrets, which are in no message and no repr.
    notify: tuple[str, ...] = field(default=(), repr=False)
    # `notify` came as a keyword, so attach() takes a second to check it, and raises. A bad variable warns later.
    checks_notify: bool = False
    # These three come from the environment only.
    token: str | None = field(default=None, repr=False)
    host_memory_limit: int | None = None
    oom_snapshot: bool = False

    def ignores(self, kind: str, subject: str) -> bool:
        for pattern in self.ignore:
            ignored_kind, _, glob = printable(pattern).partition(":")
            if ignored_kind != kind:
                continue
            # As a glob, a subject such as meters["loss"] does not match itself.
            if glob in ("", printable(subject)) or fnmatchcase(printable(subject), glob):
                return True
        return False


def switched_on(variable: str) -> bool:
    return read_variable(variable).lower() in _YES


def read_settings(**keywords: object) -> Settings:
    """Returns the settings. Keywords that are not None win over variables, which win over the defaults."""
    _check_variables()
    values: dict[str, Any] = {"oom_snapshot": switched_on("GRADWATCH_OOM_SNAPSHOT")}
    for name, (variable, parse, check) in _OPTIONS.items():
        if keywords.get(name) is not None:
            try:
                values[name] = check(keywords[name])
            except (TypeError, ValueError) as error:
                pass_on(error)
                raise type(error)(f"{name} {error}") from None
        elif variable and (text := read_variable(variable)):
            try:
                is_off = name == "port" and text.lower() == "off"
                values[name] = None if is_off else check(parse(text))
            except (TypeError, ValueError) as error:
                pass_on(error)
                _warn(f"{variable} {error}; using the default")
    return Settings(**values, checks_notify=bool(keywords.get("notify")))


def read_variable(variable: str) -> str:
    text = os.environ.get(variable, "").strip()
    # Docker's --env-file, and `set` on Windows, keep the quotes.
    is_quoted = len(text) > 1 and text[0] in "'\"" and text[0] == text[-1]
    return text[1:-1].strip() if is_quoted else text


def _check_variables() -> None:
    for variable in _SWITCHES:
        if read_variable(variable).lower() not in (*_YES, *_NO):
            _warn(f"{variable} must be 1 or 0, not {read_variable(variable)!r}; using 0")
    for name, value in list(os.environ.items()):
        if _looks_like_a_setting(name) and name not in VARIABLES and not _SET_BY_OTHERS.match(f"{name}={value}"):
            closest = _closest_setting(name)
            hint = f"; did you mean {closest}?" if closest else ""
            _warn(f"{name} is not a setting, and has no effect{hint}")


# Every `attach()` asks this of every variable in the environment.
@functools.lru_cache(maxsize=4096)
def _looks_like_a_setting(name: str) -> bool:
    spelling = name.strip().upper()
    return spelling.startswith("GRADWATCH") or bool(difflib.get_close_matches(spelling, VARIABLES, n=1, cutoff=0.9))


def _closest_setting(name: str) -> str | None:
    # The common prefix is left out, since it makes every name look close.
    endings = [variable.removeprefix(_PREFIX) for variable in VARIABLES]
    ending = name.strip().upper()[len(_PREFIX) :]
    close = difflib.get_close_matches(ending, endings, n=1, cutoff=0.5)
    return _PREFIX + close[0] if close else None


def _warn(text: str) -> None:
    say(f"gradwatch: {printable(text)}")


def check_kind(kind: str) -> str:
    if kind not in KINDS:
        close = difflib.get_close_matches(kind, KINDS, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"names the unknown kind {kind!r}{hint}; expected one of {', '.join(KINDS)}")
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
    except ValueError as error:
        pass_on(error)
        valid = False
    if not valid:
        raise ValueError("must be an http(s) URL or host:port, such as http://gateway:9091")
    return url.rstrip("/")


def _urls(value: object) -> tuple[str, ...]:
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else [value]
    parts = []
    for text in texts:
        if not isinstance(text, str):
            raise TypeError("must be a URL as a string, or a list of them")
        # A text is split only before a scheme, since a comma also stands between the addresses of an e-mail's URL.
        parts += re.split(r"[\s,;]+(?=[\w+.-]+://)", text.strip(" \t\r\n,;"))
    urls = tuple(dict.fromkeys(filter(None, parts)))
    for number, url in enumerate(urls, 1):
        if not re.match(r"[\w+.-]+://", url):
            raise ValueError(f"must be URLs such as slack://TOKEN or https://HOST/PATH, and number {number} is not")
    return urls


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


def _parse_patterns(text: str) -> list[str]:
    patterns = (part.partition(":") for part in text.split(",") if part.strip())
    return [kind.strip().lower() + colon + glob.strip() for kind, colon, glob in patterns]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+|\d*\.\d+)\s*(?:([KMGT])(i?))?B?", text, re.IGNORECASE)
    if not match:
        raise ValueError(f"must be a size such as 64GiB or 500MB, not {text!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


# Each setting has its variable, what parses the variable's text, and what checks the value.
# Kubernetes sets GRADWATCH_PORT for any Service of that name, hence METRICS in the address variables.
_OPTIONS: dict[str, tuple[str | None, Callable[[str], object], Callable[[object], object]]] = {
    "run": ("GRADWATCH_RUN", str, _text),
    "host": ("GRADWATCH_METRICS_HOST", str, _text),
    "port": ("GRADWATCH_METRICS_PORT", _parse_number, _whole_number(0, 65535)),
    "log_dir": ("GRADWATCH_LOG_DIR", str, _folder),
    "discovery_dir": ("GRADWATCH_DISCOVERY_DIR", str, _folder),
    "pushgateway": ("GRADWATCH_PUSHGATEWAY", str, _gateway),
    "raise_on": ("GRADWATCH_RAISE_ON", str.lower, _severity),
    "ignore": ("GRADWATCH_IGNORE", _parse_patterns, _patterns),
    "on_finding": (None, str, _callback),
    "sample_every": ("GRADWATCH_SAMPLE_EVERY", _parse_number, _whole_number(1)),
    "notify": ("GRADWATCH_NOTIFY", str, _urls),
    "token": ("GRADWATCH_METRICS_TOKEN", str, _text),
    "host_memory_limit": ("GRADWATCH_HOST_MEMORY_LIMIT", parse_size, _whole_number(1)),
}
VARIABLES = (*(variable for variable, _, _ in _OPTIONS.values() if variable), *_SWITCHES)
