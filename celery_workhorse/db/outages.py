"""Waiting out an outage, so that a task's outcome and its follow-ups are written after all."""

import contextlib
import logging
import math
import mmap
import time
from collections.abc import Callable, Iterator, MutableSequence
from contextvars import ContextVar
from typing import Any, TypeVar

from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REMINDER_SECONDS = 30.0

# How long a worker that is shutting down bears with an outage: enough for a restart of the server.
_SHUTDOWN_SECONDS = 10.0

# Shared memory, because nothing else tells a prefork child that its worker is shutting down.
_stopping: Any = mmap.mmap(-1, 1)

# When this process last gave up. What Celery tries next for that task need not wait again.
_gave_up_at = -math.inf

# The calls in this process that have met an outage, and are still trying.
_waiting: set[int] = set()


class TaskClock:
    """The time that counts towards a task's limits. Its two numbers may be in memory that the worker shares.

    The first is when it would have started if it had never stood still, and the second when it was stopped.
    """

    def __init__(self, numbers: MutableSequence[float], offset: int = 0) -> None:
        self._numbers = numbers
        self.offset = offset
        self._has_met_outage = False

    def start(self) -> None:
        self._numbers[self.offset] = time.monotonic()

    def stop(self) -> None:
        self._numbers[self.offset + 1] = time.monotonic()

    @property
    def is_running(self) -> bool:
        """False while its task waits for the database, and once the task has ended."""
        return bool(self._numbers[self.offset]) and not self._numbers[self.offset + 1]

    def elapsed(self) -> float:
        stopped_at = self._numbers[self.offset + 1]
        started_at = self._numbers[self.offset]
        return (stopped_at or time.monotonic()) - started_at if started_at else 0.0

    def note_outage(self) -> None:
        self._has_met_outage = True

    @contextlib.contextmanager
    def stopped(self, *, only_for_outage: bool = False) -> Iterator[None]:
        """With ``only_for_outage``, the block's time counts after all unless it has met one."""
        if self._numbers[self.offset + 1]:
            yield
            return
        self._has_met_outage = False
        stopped_at = self._numbers[self.offset + 1] = time.monotonic()
        try:
            yield
        finally:
            # Another thread of the same task may have stopped it at the same moment.
            if self._numbers[self.offset + 1] == stopped_at:
                if self._has_met_outage or not only_for_outage:
                    self._numbers[self.offset] += time.monotonic() - stopped_at
                self._numbers[self.offset + 1] = 0.0


# Set while a task from this broker runs.
task_clock: ContextVar[TaskClock | None] = ContextVar("task_clock", default=None)

# Runs an action that waits for another transaction. On an event loop, it keeps that loop turning meanwhile.
wait_for_transaction: ContextVar[Callable[[Callable[[], Any]], Any]] = ContextVar(
    "wait_for_transaction", default=lambda action: action()
)


def use_stopping_flag(flag: Any) -> None:
    """``flag`` is one byte of memory, which a worker shares with its children and no other worker."""
    global _stopping
    _stopping = flag


def set_stopping(stopping: bool) -> None:
    """Puts an end to the endless waits of this process and of those that it has forked."""
    _stopping[0] = stopping


def is_stopping() -> bool:
    return bool(_stopping[0])


def is_waiting() -> bool:
    """Whether anything in this process is waiting for the end of an outage, of any database."""
    return bool(_waiting)


def wait_if_in_task(connect: Callable[[], T]) -> T:
    """No task fails because no connection can be had."""
    return connect() if task_clock.get() is None else retry_through_outage(connect, math.inf)


def retry_through_outage(action: Callable[[], T], seconds: float, *, through_refusals: bool = True) -> T:
    """Repeat an idempotent action through an outage: once at once, then for up to ``seconds``.

    A worker's wait, which has no end, also lasts through a refused login, as after a change of password.
    """
    clock = task_clock.get()
    with contextlib.nullcontext() if clock is None else clock.stopped(only_for_outage=True):
        try:
            return _retry(action, seconds, through_refusals and math.isinf(seconds), clock)
        finally:
            _waiting.discard(id(action))


def _retry(action: Callable[[], T], seconds: float, through_refusals: bool, clock: TaskClock | None) -> T:
    global _gave_up_at
    started = remind_at = time.monotonic()
    pause = 0.0
    while True:
        try:
            return action()
        except ConnectionLost as error:
            if isinstance(error, ConnectionRefused) and not (through_refusals and error.is_at_own_database):
                raise
            _waiting.add(id(action))
            if clock is not None:
                clock.note_outage()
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
