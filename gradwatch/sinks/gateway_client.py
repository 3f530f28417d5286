"""Speaks the Pushgateway's HTTP API, on sockets that another thread can cut and that no forked child keeps."""

from __future__ import annotations

import base64
import http.client
import ipaddress
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from prometheus_client.parser import text_string_to_metric_families

from gradwatch.sinks.forks import private_socket
from gradwatch.sinks.metrics import CONTENT_TYPE

TIMEOUT_SECONDS = 5.0

_GROUP_LABELS = ("instance", "run", "rank", "model")
_OPTIONAL_LABEL = "namespace"
_PUSH_TIME = re.compile(rb'^push_time_seconds\{.*\bjob="gradwatch".*$', re.MULTILINE)
_FAILURES = (OSError, ValueError, http.client.HTTPException)

Group = Mapping[str, str]


class GatewayError(Exception):
    """The gateway could not be reached or refused. The text never holds a password."""


class GatewayClient:
    """Goes through the environment's proxy only where the gateway cannot be reached without it."""

    def __init__(self, url: str, timeout: float | None = None) -> None:
        self._url = urlsplit(url)
        self._timeout = timeout or TIMEOUT_SECONDS
        self._socket: socket.socket | None = None
        self._aborted = False
        self._host = self._url.netloc.rpartition("@")[2]
        self._headers = {"Content-Type": CONTENT_TYPE, "Host": self._host, **_login("Authorization", self._url)}
        # None is the direct way. The one that worked last comes first.
        self._ways: list[str | None] = [None, *filter(None, [_proxy(self._url)])]

    def put(self, group: Group, metrics: bytes) -> None:
        with self._request("PUT", _path(group), metrics):
            pass

    def delete(self, group: Group) -> None:
        with self._request("DELETE", _path(group)):
            pass

    def ages(self) -> Iterator[tuple[Group, float]]:
        """Each gradwatch group with the seconds since its last push, by the gateway's own clock.

        The listing can be many megabytes, so it is read in pieces.
        """
        with self._request("GET", "/metrics") as response:
            now = parsedate_to_datetime(response.headers.get("Date", "")).timestamp()
            rest = b""
            while piece := response.read(64 * 1024):
                lines, _, rest = (rest[-8192:] + piece).rpartition(b"\n")
                for line in _PUSH_TIME.findall(lines):
                    sample = next(iter(text_string_to_metric_families(line.decode()))).samples[0]
                    # The gateway may fill in other groups' labels with empty values.
                    labels = {name for name, value in sample.labels.items() if value}
                    if set(_GROUP_LABELS) <= sample.labels.keys() and labels <= {
                        "job",
                        _OPTIONAL_LABEL,
                        *_GROUP_LABELS,
                    }:
                        yield sample.labels, now - sample.value

    def abort(self) -> None:
        """Makes a request under way fail at once, and all later ones. For any thread."""
        self._aborted = True
        if (current := self._socket) is not None:
            with suppress(OSError):
                current.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with self._answer(method, self._url.path + path, body) as response:
                yield response
        except _FAILURES as error:
            raise GatewayError(_describe(error)) from None
        finally:
            self._hang_up()

    def _answer(self, method: str, path: str, body: bytes | None) -> http.client.HTTPResponse:
        causes = []
        for proxy in self._ways:
            way = "through the proxy: " if proxy else ""
            try:
                response = self._send(proxy, method, path, body)
            except _FAILURES as error:
                causes.append(way + _describe(error))
                continue
            if response.status < 300:
                self._ways.sort(key=lambda other: other != proxy)
                return response
            with response:
                reason = " ".join(response.read(200).decode(errors="replace").split())
            causes.append(f"{way}HTTP {response.status} {reason}".strip())
            # That was the gateway's own refusal.
            if proxy is None:
                break
        raise GatewayError("; ".join(causes))

    def _send(self, proxy: str | None, method: str, path: str, body: bytes | None) -> http.client.HTTPResponse:
        secure, headers = self._url.scheme == "https", self._headers
        port = self._url.port or (443 if secure else 80)
        if proxy is None:
            connected = self._connect(self._url.hostname, port)
        else:
            via = _proxy_address(proxy)
            connected, login = self._connect(via.hostname, via.port or 80), _login("Proxy-Authorization", via)
            if secure:
                _open_tunnel(connected, self._host if self._url.port else f"{self._host}:{port}", login)
            else:
                path, headers = f"http://{self._host}{path}", {**headers, **login}
        connection = http.client.HTTPConnection(self._url.hostname or "", 0)
        connection.sock = self._encrypted(connected) if secure else connected
        connection.request(method, path, body, headers)
        return connection.getresponse()

    def _connect(self, host: str | None, port: int) -> socket.socket:
        failure = OSError("the name has no address")
        for family, _, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            self._hang_up()
            try:
                self._socket = private_socket(partial(socket.socket, family))
                self._check_not_aborted()
                self._socket.settimeout(self._timeout)
                self._socket.connect(address)
                self._check_not_aborted()
                return self._socket
            except OSError as error:
                failure = error
        raise failure

    def _encrypted(self, plain: socket.socket) -> socket.socket:
        # Not at the top: some Python builds have no ssl module.
        import ssl

        wrap = partial(ssl.create_default_context().wrap_socket, plain, server_hostname=self._url.hostname)
        # The handshake comes afterwards, since a fork waits while the socket is being made.
        self._socket = encrypted = private_socket(partial(wrap, do_handshake_on_connect=False))
        self._check_not_aborted()
        encrypted.do_handshake()
        return encrypted

    def _check_not_aborted(self) -> None:
        if self._aborted:
            raise OSError("given up")

    def _hang_up(self) -> None:
        if self._socket is not None:
            self._socket.close()


def _describe(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def _login(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode(errors='surrogateescape')).decode()}"}


def _proxy(url: SplitResult) -> str | None:
    host = url.hostname or ""
    with suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    proxies = getproxies_environment()
    return None if proxy_bypass_environment(url.netloc.rpartition("@")[2], proxies) else proxies.get(url.scheme)


def _proxy_address(proxy: str) -> SplitResult:
    # urllib's own errors quote the text, which may hold a password.
    with suppress(ValueError):
        address = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if address.scheme == "http" and address.hostname and address.port != 0:
            return address
    raise ValueError("its variable must be of the form http://HOST:PORT")


def _open_tunnel(connected: socket.socket, target: str, headers: Mapping[str, str]) -> None:
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}", *map(": ".join, headers.items()), "", ""]
    connected.sendall("\r\n".join(lines).encode("ascii"))
    with http.client.HTTPResponse(connected, method="CONNECT") as response:
        response.begin()
        if response.status != 200:
            raise OSError(f"HTTP {response.status} {response.reason}")


def _path(group: Group) -> str:
    names = (*_GROUP_LABELS, _OPTIONAL_LABEL) if group.get(_OPTIONAL_LABEL) else _GROUP_LABELS
    # Base64, because a value may hold a slash; "=" is the gateway's spelling of an empty one.
    return "/metrics/job/gradwatch" + "".join(
        f"/{name}@base64/{base64.urlsafe_b64encode(group[name].encode()).decode() or '='}" for name in names
    )
