"""Waiting out an outage, so that a task's outcome and its follow-ups are written after all."""

import logging
import math
import mmap
import time
from collections.abc import Callable
from typing import TypeVar

from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REMINDER_SECONDS = 30.0

# How long a worker that is shutting down bears with an outage: enough for a restart of the server.
_SHUTDOWN_SECONDS = 10.0

# Shared memory, because nothing else tells a prefork child that its worker is shutting down.
_stopping = mmap.mmap(-1, 1)

# When this process last gave up. What Celery tries next for that task need not wait again.
_gave_up_at = -math.inf


def begin_worker() -> None:
    """A worker that was forked from another must not share that one's flag."""
    global _stopping
    _stopping = mmap.mmap(-1, 1)


def set_stopping(stopping: bool) -> None:
    """Puts an end to the endless waits of this process and of those that it has forked."""
    _stopping[0] = stopping


def is_stopping() -> bool:
    return bool(_stopping[0])


def retry_through_outage(action: Callable[[], T], seconds: float) -> T:
    """Repeat an idempotent action through an outage: once at once, then for up to ``seconds``."""
    global _gave_up_at
    started = remind_at = time.monotonic()
    pause = 0.0
    while True:
        try:
            return action()
        except ConnectionRefused:
            raise
        except ConnectionLost as error:
            now = time.monotonic()
            if math.isinf(seconds) and is_stopping():
                if now > started + _SHUTDOWN_SECONDS or started < _gave_up_at + _SHUTDOWN_SECONDS:
                    _gave_up_at = now
                    raise
            elif pause and now + pause > started + seconds:
                raise
            if now >= remind_at:
                remind_at = now + _REMINDER_SECONDS
                logger.warning("%s Trying again.", error)
        time.sleep(pause)
        pause = min(1.0, 2 * pause or 0.05)
