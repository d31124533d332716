"""The two ways to run a claim loop: on Kombu's event loop, or by blocking."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from celery_workhorse.broker.claim_loop import ClaimLoop
from celery_workhorse.db.connection import wait_for_sockets
from celery_workhorse.db.errors import ConnectionLost

# Even a timeout of zero gives the statement in flight this long, so that it can find a message.
_GRACE_SECONDS = 0.1


class Waker:
    """Lets a task's thread or greenlet end the loop's wait, when its ack has freed some prefetch."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fd = self._reader.fileno()
        self.loop_thread: int | None = None
        self._pending = False
        self._waiting = False
        self._postponed: list[Callable[[], None]] = []

    def wait(self, fd: int, seconds: float) -> list[int]:
        """Until ``fd`` has something to read, or someone wakes the loop."""
        self._waiting = True
        try:
            return wait_for_sockets((fd, self.fd), (), seconds)
        finally:
            self._waiting = False
            while self._postponed:
                self._postponed.pop()()

    def after_wait(self, close: Callable[[], None]) -> None:
        """Gevent aborts the process if one greenlet closes a socket on which another one waits."""
        if self._waiting:
            self._postponed.append(close)
            self.wake()
        else:
            close()

    def wake_from_elsewhere(self) -> None:
        if threading.get_ident() != self.loop_thread:
            self.wake()

    def wake(self) -> None:
        if not self._pending:
            self._pending = True
            with contextlib.suppress(OSError):
                self._writer.send(b"\0")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)
        self._pending = False

    def close(self) -> None:
        self.after_wait(self._reader.close)
        self.after_wait(self._writer.close)


def drain(claim_loop: ClaimLoop, waker: Waker, timeout: float | None) -> None:
    """Deliver one message, or raise ``socket.timeout``."""
    waker.loop_thread = threading.get_ident()
    give_up_at = math.inf if timeout is None else time.monotonic() + timeout
    ready = waker.wait(claim_loop.fd, 0) if not claim_loop.arrived else []
    while True:
        # First, because this raises if the sockets were closed during the wait.
        has_news = claim_loop.fd in ready
        if waker.fd in ready:
            waker.clear()
        if has_news:
            claim_loop.read()
        claim_loop.pump()
        if claim_loop.arrived:
            claim_loop.deliver_one()
            return
        now = time.monotonic()
        limit = give_up_at + _GRACE_SECONDS if claim_loop.is_busy else give_up_at
        if now >= limit:
            raise TimeoutError
        ready = waker.wait(claim_loop.fd, max(0, min(limit, claim_loop.wake_at) - now))


class DrivenSession(Protocol):
    """What the driver needs of its session."""

    closed: bool
    claim_loop: ClaimLoop | None
    waker: Waker | None


class HubDriver:
    """Sends just before the loop waits, so that one statement carries all the acks of a turn."""

    def __init__(self, session: DrivenSession, hub: Any) -> None:
        self._session = session
        self._hub = hub
        self._fds: tuple[int, ...] = ()
        self._alarm_at = 0.0
        hub.on_tick.add(self._on_tick)

    def watch(self, claim_loop: ClaimLoop, waker: Waker) -> None:
        self._hub.add_reader(claim_loop.fd, self._on_readable, claim_loop)
        self._hub.add_reader(waker.fd, waker.clear)
        self._fds = (claim_loop.fd, waker.fd)

    def unwatch(self) -> None:
        for fd in self._fds:
            # After a failure the number may already belong to someone else.
            callback, _ = self._hub.readers.get(fd) or (None, None)
            if getattr(callback, "__self__", None) in (self, self._session.waker):
                self._hub.remove(fd)
        self._fds = ()

    def detach(self) -> None:
        self.unwatch()
        self._hub.on_tick.discard(self._on_tick)

    def _on_readable(self, claim_loop: ClaimLoop) -> None:
        claim_loop.read()
        self._deliver(claim_loop)

    def _deliver(self, claim_loop: ClaimLoop) -> None:
        while claim_loop.arrived:
            claim_loop.deliver_one()

    def _on_tick(self) -> None:
        session = self._session
        if session.closed:
            # Kombu dropped the connection after a failed publish. Silence would stop the worker for good.
            self.detach()
            raise ConnectionLost("The connection to PostgreSQL was dropped.")
        claim_loop, waker = session.claim_loop, session.waker
        if claim_loop is None or waker is None:
            return
        waker.loop_thread = threading.get_ident()
        claim_loop.pump()
        if claim_loop.arrived:
            self._deliver(claim_loop)
            waker.wake()
        now, wake_at = time.monotonic(), claim_loop.wake_at
        if wake_at < self._alarm_at or self._alarm_at <= now:
            self._alarm_at = wake_at
            self._hub.call_later(max(0, wake_at - now), _alarm)
            # The hub chose how long to wait before it called this. Make it choose again.
            waker.wake()


def _alarm(*_: object) -> None:
    """Ending the hub's wait is all that it takes: the tick that follows does the work."""
