"""Speaks the Pushgateway's HTTP API, on sockets that another thread can cut and that no forked child keeps."""

from __future__ import annotations

import base64
import http.client
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import unquote, urlsplit

from prometheus_client.parser import text_string_to_metric_families

from gradwatch.sinks.forks import private_socket
from gradwatch.sinks.metrics import CONTENT_TYPE

TIMEOUT_SECONDS = 5.0

_GROUP_LABELS = ("instance", "run", "rank", "model")
_PUSH_TIME = re.compile(rb'^push_time_seconds\{.*\bjob="gradwatch".*$', re.MULTILINE)

Group = Mapping[str, str]


class GatewayError(Exception):
    """The gateway could not be reached or refused. The text never holds a password."""


class GatewayClient:
    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._socket: socket.socket | None = None
        self._headers = {"Content-Type": CONTENT_TYPE, "Host": self._url.netloc.rpartition("@")[2]}
        if self._url.username is not None:
            login = f"{unquote(self._url.username)}:{unquote(self._url.password or '')}"
            self._headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"

    def put(self, group: Group, metrics: bytes) -> None:
        with self._request("PUT", _path(group), metrics):
            pass

    def delete(self, group: Group) -> None:
        with self._request("DELETE", _path(group)):
            pass

    def ages(self) -> Iterator[tuple[Group, float] | None]:
        """Each gradwatch group with the seconds since its last push, by the gateway's own clock.

        The listing can be many megabytes, so it is read in pieces, with a None after each for the caller to stop at.
        """
        with self._request("GET", "/metrics") as response:
            now = parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
            rest = b""
            while piece := response.read(64 * 1024):
                lines, _, rest = (rest[-8192:] + piece).rpartition(b"\n")
                for line in _PUSH_TIME.findall(lines):
                    sample = next(iter(text_string_to_metric_families(line.decode()))).samples[0]
                    if sample.labels.keys() == {"job", *_GROUP_LABELS}:
                        yield sample.labels, now - sample.value
                yield None

    def abort(self) -> None:
        """Makes a request under way fail at once. For any thread."""
        if (current := self._socket) is not None:
            with suppress(OSError):
                current.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            connection = http.client.HTTPConnection(self._url.hostname or "", 0)
            connection.sock = self._connect()
            connection.request(method, self._url.path + path, body, self._headers)
            with connection.getresponse() as response:
                if response.status >= 300:
                    reason = " ".join(response.read(200).decode(errors="replace").split())
                    raise GatewayError(f"HTTP {response.status} {reason}".strip())
                yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise GatewayError(" ".join(str(error).split())[:200] or type(error).__name__) from None
        finally:
            if self._socket is not None:
                self._socket.close()

    def _connect(self) -> socket.socket:
        secure = self._url.scheme == "https"
        port = self._url.port or (443 if secure else 80)
        addresses = socket.getaddrinfo(self._url.hostname, port, type=socket.SOCK_STREAM)
        for position, (family, _, _, _, address) in enumerate(addresses, 1):
            try:
                self._socket = private_socket(partial(socket.socket, family))
                if secure:
                    self._socket = self._encrypted(self._socket)
                self._socket.settimeout(TIMEOUT_SECONDS)
                self._socket.connect(address)
                return self._socket
            except OSError:
                if position == len(addresses):
                    raise
                if self._socket is not None:
                    self._socket.close()
        raise OSError("the name has no address")

    def _encrypted(self, plain: socket.socket) -> socket.socket:
        # Not at the top: some Python builds have no ssl module.
        import ssl

        context = ssl.create_default_context()
        return private_socket(lambda: context.wrap_socket(plain, server_hostname=self._url.hostname))


def _path(group: Group) -> str:
    # Base64, because a value may hold a slash; "=" is the gateway's spelling of an empty one.
    encoded = (base64.urlsafe_b64encode(group[name].encode()).decode() or "=" for name in _GROUP_LABELS)
    return "/metrics/job/gradwatch" + "".join(
        f"/{name}@base64/{value}" for name, value in zip(_GROUP_LABELS, encoded, strict=True)
    )
