"""Answers probes from real threads on real sockets, so that no task or greenlet can hold it up."""

import contextlib
import os
import re
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Protocol

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.upstream.threads import native

# An orchestrator has a few requests open at most. Beyond this many, the oldest is cut off.
_MOST_CLIENTS = 32
_CLIENT_SECONDS = 5.0

_WATCH_SECONDS = 1.0


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        found = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):(\d{1,5})", text, re.ASCII)
        if not (found and 0 < int(found[3]) < 65536):
            raise ConfigurationError(
                f"The probe's address must be HOST:PORT, with a port from 1 to 65535, not {text!r}. "
                "For example: 127.0.0.1:8080, 0.0.0.0:8080 or [::]:8080."
            )
        return cls(found[1] or found[2], int(found[3]))

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            with socket.create_server(self, family=family) as bound:
                listener: socket.socket = native("socket", "socket")(fileno=bound.detach())
        except OSError as error:
            raise ConfigurationError(
                f"The probe cannot listen on {self.host!r}, port {self.port}: {error.strerror}."
            ) from None
        listener.setblocking(False)
        return listener


class Health(Protocol):
    def watch(self) -> None:
        """Called every second, in a thread of its own. The other two must not wait for anything."""

    def is_live(self) -> bool: ...

    def is_ready(self) -> bool: ...


class ProbeServer:
    """Serves until the process ends."""

    def __init__(self, address: Address, health: Health) -> None:
        self.health = health
        self._listener = address.listen()
        self._clients: list[socket.socket] = []
        # They are looked up here, since gevent's and eventlet's own code is not for other threads.
        self._socket, self._sleep = native("socket", "socket"), native("sleep", "time")
        self._start_thread = native("start_new_thread")
        self._poller = native("poll", "select")()
        self._poller.register(self._listener)
        # While it is free, every open socket is one that a child knows of.
        self._lock = native("allocate_lock")()
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._close_in_child
        )
        self._start_thread(self._accept, ())
        self._start_thread(self._watch, ())

    def _close_in_child(self) -> None:
        """A child that outlived its worker would keep the port from the next one."""
        for inherited in (self._listener, *self._clients):
            # ``close`` would leave it open while a request reads from it.
            with contextlib.suppress(OSError):
                os.close(inherited.detach())
        self._lock.release()

    def _watch(self) -> None:
        while True:
            self.health.watch()
            self._sleep(_WATCH_SECONDS)

    def _accept(self) -> None:
        while True:
            try:
                self._poller.poll()
                with self._lock:
                    # ``accept`` would wrap it in the socket class of gevent or eventlet.
                    client = self._socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
                    self._clients.append(client)
            except BlockingIOError:
                continue
            except OSError:
                # As when the process is out of file descriptors.
                self._sleep(_WATCH_SECONDS)
                continue
            for oldest in self._clients[:-_MOST_CLIENTS]:
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            try:
                self._start_thread(self._answer, (client,))
            except RuntimeError:
                # The process is out of threads, or is exiting.
                self._close(client)

    def _answer(self, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):
                _Request(client, ("", 0), self)  # type: ignore[arg-type]
        finally:
            self._close(client)

    def _close(self, client: socket.socket) -> None:
        with self._lock:
            self._clients.remove(client)
            client.close()


class _Request(BaseHTTPRequestHandler):
    """An answer has its status and nothing else: whoever can reach the port can ask."""

    server: Any
    timeout = _CLIENT_SECONDS

    def do_GET(self) -> None:
        health = self.server.health
        check = {"/livez": health.is_live, "/readyz": health.is_ready}.get(self.path.partition("?")[0])
        if check is None:
            self._send(HTTPStatus.NOT_FOUND)
        else:
            self._send(HTTPStatus.OK if check() else HTTPStatus.SERVICE_UNAVAILABLE)

    do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        self._send(HTTPStatus(code))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: HTTPStatus) -> None:
        self.wfile.write(f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Length: 0\r\n\r\n".encode())
