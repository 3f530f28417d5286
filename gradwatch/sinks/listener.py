"""An HTTP server on one thread. It reads no request's body.

http.server gives each client a thread, so stalled clients pile up and 50 scrapers take the interpreter from
training 50 times over. Here a client is a socket and a buffer, and both are bounded.
"""

from __future__ import annotations

import math
import os
import re
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from gradwatch.sinks.forks import private_pair, private_socket
from gradwatch.support.worker import Worker, without_sigpipe

MOST_CLIENTS = 64
# Browsers send every cookie of localhost, whatever the port.
LONGEST_REQUEST_BYTES = 32 * 1024
CLIENT_SECONDS = 10.0
# A streamed answer gets its next part this long after the last: the first if there is news, and else the second.
_LEAST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
# As the listener closes, its streamed answers get this long, together, for their last parts.
_LAST_PART_SECONDS = 1.0
# How often the listener looks for news and expired clients, and how often `serve_while` asks its condition.
_CLIENT_POLL_SECONDS = 1.0
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 2.0

_REQUEST_LINE = re.compile(r"([A-Z]+) (/[!-~]*) HTTP/1\.[01]")
_END_OF_HEAD = re.compile(rb"\r?\n\r?\n")
# Not epoll: forked children would share its descriptor.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Request(NamedTuple):
    path: str
    # Names are in lower case.
    headers: dict[str, str]
    client: str
    method: str = "GET"


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[str, ...] = ()
    on_sent: Callable[[], None] | None = None
    # With this, the answer is streamed. It gives a further part after `Listener.wake`, now and then, and at the close.
    more: Callable[[], bytes] | None = None


def refusal(status: HTTPStatus, reason: str, *headers: str) -> Response:
    return Response(status, f"{reason}\n".encode(), headers=headers)


@dataclass
class _Client:
    address: str
    deadline: float
    received: bytearray = field(default_factory=bytearray)
    # None until the request is whole; empty once the answer has gone.
    unsent: memoryview | None = None
    on_sent: Callable[[], None] | None = None
    more: Callable[[], bytes] | None = None


class Listener:
    """A socket that is bound at once, or raises OSError. `answer` runs on the serving thread, and must not raise."""

    def __init__(self, host: str, port: int, answer: Callable[[Request], Response]) -> None:
        self._socket = _bind(host, port)
        self.address: str = self._socket.getsockname()[0]
        self.port: int = self._socket.getsockname()[1]
        self._answer = answer
        self._clients: dict[socket.socket, _Client] = {}
        self._selector = _Selector()
        self._has_news = False
        self._continued_at = time.monotonic()
        self._stop_signal, self._stop_sender = private_pair()
        self._worker = Worker("gradwatch-server")

    def start(self) -> None:
        self._worker.start(self._serve)

    def serve_while(self, is_wanted: Callable[[], bool]) -> None:
        """Serves on the caller's thread and then closes, for a process that is exiting and may start no thread."""
        with without_sigpipe(), self._stop_sender:
            self._serve(is_wanted)

    @property
    def has_open_answer(self) -> bool:
        return any(client.more for client in list(self._clients.values()))

    def wake(self) -> None:
        """Has each streamed answer go on within a second or two."""
        self._has_news = True

    def close(self) -> None:
        with suppress(OSError), without_sigpipe():
            self._stop_sender.send(b"x")
        self._stop_sender.close()
        self._worker.stop(_CLOSE_SECONDS)

    def _serve(self, is_wanted: Callable[[], bool] | None = None) -> None:
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._stop_signal, selectors.EVENT_READ)
        try:
            while True:
                timeout = None
                if is_wanted:
                    timeout = _POLL_SECONDS
                elif self._clients:
                    timeout = _CLIENT_POLL_SECONDS
                ready = [key.fileobj for key, _ in self._selector.select(timeout)]
                if self._stop_signal in ready or (is_wanted and not is_wanted()):
                    self._send_last_parts()
                    return
                pause = _LEAST_PAUSE_SECONDS if self._has_news else _LONGEST_PAUSE_SECONDS
                if time.monotonic() - self._continued_at > pause:
                    self._continue_answers()
                for connection, client in list(self._clients.items()):
                    if connection in ready:
                        self._advance(connection, client)
                    if connection in self._clients and time.monotonic() > client.deadline:
                        self._drop(connection)
                if self._socket in ready:
                    self._accept()
        finally:
            for connection in (*self._clients, self._socket, self._stop_signal):
                connection.close()

    def _continue_answers(self) -> None:
        self._has_news = False
        self._continued_at = time.monotonic()
        for connection, client in self._clients.items():
            if client.more and not client.unsent:
                client.unsent = memoryview(client.more())
                client.deadline = time.monotonic() + CLIENT_SECONDS
                self._selector.modify(connection, selectors.EVENT_WRITE)

    def _send_last_parts(self) -> None:
        deadline = time.monotonic() + _LAST_PART_SECONDS
        for connection, client in self._clients.items():
            if client.more and (left := deadline - time.monotonic()) > 0:
                with suppress(OSError):
                    connection.settimeout(left)
                    connection.sendall(bytes(client.unsent or b"") + client.more())

    def _accept(self) -> None:
        try:
            connection = private_socket(lambda: self._socket.accept()[0])
        except OSError:
            # Out of descriptors, the listener stays readable: do not spin on it.
            time.sleep(_POLL_SECONDS)
            return
        try:
            connection.setblocking(False)
            address = connection.getpeername()[0]
        except OSError:
            connection.close()
            return
        if len(self._clients) >= MOST_CLIENTS:
            # The oldest goes, so that stalled clients cannot lock a scraper out.
            self._drop(next(iter(self._clients)))
        self._clients[connection] = _Client(address, time.monotonic() + CLIENT_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ)

    def _advance(self, connection: socket.socket, client: _Client) -> None:
        try:
            if not client.unsent:
                self._receive(connection, client)
            if client.unsent:
                self._send(connection, client, client.unsent)
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            self._drop(connection)

    def _receive(self, connection: socket.socket, client: _Client) -> None:
        data = connection.recv(LONGEST_REQUEST_BYTES)
        if not data:
            raise EOFError
        if client.unsent is not None:
            # Read and dropped, because closing on unread input resets the connection and loses the answer.
            return
        client.received += data
        if end := _END_OF_HEAD.search(client.received, 0, LONGEST_REQUEST_BYTES):
            response = self._respond(client.received[: end.start()].decode("latin-1"), client.address)
        elif len(client.received) >= LONGEST_REQUEST_BYTES:
            response = refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "the request is too long")
        else:
            return
        answer = _head(response)
        if not client.received.startswith(b"HEAD "):
            answer += response.body
            client.more = response.more
        client.unsent = memoryview(answer)
        client.on_sent = response.on_sent
        self._selector.modify(connection, selectors.EVENT_WRITE)

    def _respond(self, head: str, address: str) -> Response:
        first, *lines = re.split(r"\r?\n", head)
        match = _REQUEST_LINE.fullmatch(first)
        if not match or not all(":" in line for line in lines):
            return refusal(HTTPStatus.BAD_REQUEST, "this is not an HTTP/1 request")
        method, path = match.groups()
        if method not in ("GET", "HEAD", "POST"):
            return refusal(
                HTTPStatus.METHOD_NOT_ALLOWED, "this server takes GET, HEAD and POST", "Allow: GET, HEAD, POST"
            )
        headers = {}
        for line in lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        return self._answer(Request(path, headers, address, method))

    def _send(self, connection: socket.socket, client: _Client, unsent: memoryview) -> None:
        sent = connection.send(unsent)
        if sent < len(unsent):
            client.unsent = unsent[sent:]
            return
        # An empty slice would keep the whole answer alive.
        client.unsent = memoryview(b"")
        self._selector.modify(connection, selectors.EVENT_READ)
        if client.more:
            client.deadline = math.inf
            return
        connection.shutdown(socket.SHUT_WR)
        if client.on_sent:
            client.on_sent()

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._clients[connection]
        connection.close()


def _bind(host: str, port: int) -> socket.socket:
    listening = private_socket(lambda: socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    try:
        if os.name == "posix":
            # Lets a restarted job have its port back at once. On Windows it would take a port that is in use.
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listening.bind((host, port))
        listening.listen(128)
        listening.setblocking(False)
    except BaseException:
        listening.close()
        raise
    return listening


def _head(response: Response) -> bytes:
    lines = (
        f"HTTP/1.1 {response.status.value} {response.status.phrase}",
        f"Content-Type: {response.content_type}",
        # A proxy such as nginx would hold the parts back.
        "X-Accel-Buffering: no" if response.more else f"Content-Length: {len(response.body)}",
        "Cache-Control: no-store",
        "X-Content-Type-Options: nosniff",
        "Connection: close",
        *response.headers,
    )
    return ("\r\n".join(lines) + "\r\n\r\n").encode()
