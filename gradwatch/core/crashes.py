"""The error that ended a job, as plain data."""

import re
import traceback
from collections.abc import Iterable

from gradwatch import exits
from gradwatch.probes import frames
from gradwatch.records import Crash
from gradwatch.wording import printable

_LONGEST_MESSAGE = 600
# What gloo, NCCL and the store raise on a rank whose peer has died.
_PEER_IS_GONE = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe|NCCL.* abort")


def describe(error: BaseException, secrets: Iterable[str]) -> Crash:
    def clean(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, "...")
        return text

    # It gives a placeholder where the error's own `__str__` raises.
    text = clean(str(traceback.TracebackException(type(error), error, None, lookup_lines=False, compact=True)))
    message = printable(" ".join(text[: 4 * _LONGEST_MESSAGE].split()))
    message = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}..."
    site = frames.site(*line) if (line := exits.line_of(error)) else frames.raising_site(error)
    is_echo = isinstance(error, RuntimeError) and bool(_PEER_IS_GONE.search(text))
    place = map(printable, map(clean, (str(site), site.function, site.source))) if site else ()
    return Crash(printable(type(error).__name__), message, is_echo, *place)
