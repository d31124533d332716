"""Finds out which of a process's ``async def`` tasks have been cancelled, with one statement for them all."""

import contextlib
import contextvars
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from celery_workhorse.db import claims
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.worker.checkpoints import LOOK_SECONDS
from celery_workhorse.worker.ending import OpenEnding

logger = logging.getLogger(__name__)

_starting = threading.Lock()


@contextlib.contextmanager
def watching(attempt: OpenEnding, on_cancel: Callable[[], None]) -> Iterator[None]:
    """Inside the block, the attempt knows what has become of its claim."""
    with _starting:
        watch = _watch_of(os.getpid())
    try:
        with watch.lock:
            watch.attempts[attempt] = on_cancel
        yield
    finally:
        with watch.lock:
            watch.attempts.pop(attempt, None)


class _Watch(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="workhorse-cancels", daemon=True)
        self.lock = threading.Lock()
        self.attempts: dict[OpenEnding, Callable[[], None]] = {}

    def run(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            try:
                self._look()
            except (ConnectionLost, StatementError):
                # The tasks need no database to go on.
                pass
            except Exception:
                logger.exception("Cannot look for cancelled tasks. Trying again.")

    def _look(self) -> None:
        with self.lock:
            attempts = list(self.attempts)
        for database in {attempt.database for attempt in attempts}:
            own = [attempt for attempt in attempts if attempt.database is database]
            states = claims.look_at_all(database, [attempt.claim for attempt in own])
            with self.lock:
                for attempt, state in zip(own, states, strict=True):
                    # The claim of one that has ended meanwhile is gone, but not lost.
                    if attempt in self.attempts and not attempt.is_over:
                        attempt.note_claim(state)
                        if attempt.is_cancelled:
                            self.attempts[attempt]()


@functools.cache
def _watch_of(_process: int) -> _Watch:
    watch = _Watch()
    contextvars.Context().run(watch.start)
    return watch
