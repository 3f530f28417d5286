"""The error that ended a job, as plain data with no secret in it."""

import re
import traceback
from collections.abc import Iterable

from gradwatch import exits
from gradwatch.probes import frames
from gradwatch.records import Crash
from gradwatch.wording import printable

# A loader's error ends with its cause, and most others begin with it.
_START, _END = 250, 350
_LONGEST_READ = 100_000
_SHORTEST_SECRET = 8
# What gloo, NCCL and the store raise on a rank whose peer has died.
_PEER_IS_GONE = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe|NCCL.* abort")

_secrets: list[str] = []


def keep_secret(urls: Iterable[str]) -> None:
    """An error may hold any part of one, as those of `requests` hold the path."""
    for url in urls:
        scheme, _, rest = url.partition("://")
        rest = re.sub(r"(^|(?<=@))[^/?@]*(?=[/?]|$)", "", rest, count=1) if scheme.startswith("http") else rest
        parts = (part for part in re.split(r"[/?&=:@]", rest) if len(part) >= _SHORTEST_SECRET)
        _secrets[:] = sorted({*_secrets, url, *parts}, key=len, reverse=True)


def without_secrets(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "...")
    return text


def describe(error: BaseException, exit_line: exits.Line | None = None) -> Crash:
    if known := exits.crash_of(error):
        return known
    # A launcher's worker, and many a script, catches the error and exits with 1.
    if isinstance(error, SystemExit) and not isinstance(error.code, str) and error.__context__:
        error, exit_line = error.__context__, None
    # It gives a placeholder where the error's own `__str__` raises.
    text = without_secrets(
        str(traceback.TracebackException(type(error), error, None, lookup_lines=False, compact=True))
    )
    text = text if len(text) <= 2 * _LONGEST_READ else text[:_LONGEST_READ] + text[-_LONGEST_READ:]
    message = " ".join(word for word in text.split() if word.strip("^~"))
    message = message if len(message) <= _START + _END else f"{message[:_START]} ... {message[-_END:]}"
    site = frames.site(*exit_line) if exit_line else frames.raising_site(error)
    is_echo = isinstance(error, RuntimeError) and bool(_PEER_IS_GONE.search(text))
    place = (printable(without_secrets(each)) for each in (str(site), site.function, site.source)) if site else ()
    return Crash(printable(type(error).__name__), printable(message), is_echo, *place)


def preemption(models: Iterable[object]) -> Crash | None:
    """Lightning answers SIGTERM by exiting with 0, wherever the training has got to."""
    for model in models:
        connector = getattr(vars(model).get("_trainer"), "__dict__", {}).get("_signal_connector")
        if getattr(connector, "__dict__", {}).get("received_sigterm") is True:
            return Crash("SIGTERM", "Lightning stopped the training, as it does when a job is preempted")
    return None
