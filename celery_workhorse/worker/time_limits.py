"""Time limits that outlive a reconnect, and that leave out the time in which a task waits for the database.

The pool's own timers count from the task's acceptance, and Celery before 5.7 drops them with its connection.
So the worker keeps the time itself, on a clock that the task's process can stop.
"""

import ctypes
import dataclasses
import math
import time
from collections.abc import MutableSequence
from typing import Any

from billiard.sharedctypes import RawArray

from celery_workhorse.db.outages import TaskClock
from celery_workhorse.upstream.pool_jobs import Job

# More than any prefork pool has processes.
_SHARED_CLOCKS = 4096

_SHORTEST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS = 0.02, 1.0

# In a prefork child, the clocks that it shares with its worker.
_workers_clocks: MutableSequence[float] = []


def share_clocks(numbers: MutableSequence[float]) -> None:
    global _workers_clocks
    _workers_clocks = numbers


class _SharedClock(TaskClock):
    def __reduce__(self) -> tuple[Any, ...]:
        return _clock_in_child, (self.offset,)


def _clock_in_child(offset: int) -> TaskClock:
    return TaskClock(_workers_clocks, offset)


@dataclasses.dataclass
class _Watched:
    job: Job
    clock: TaskClock
    # Infinity for one that it does not have, or that has been applied.
    soft: float
    hard: float


class TimeLimits:
    """Lives in the worker's main process."""

    def __init__(self, timer: Any, *, forks: bool) -> None:
        self._timer = timer
        self.numbers: MutableSequence[float] = RawArray(ctypes.c_double, 2 * _SHARED_CLOCKS) if forks else []
        self._free_offsets = list(range(0, len(self.numbers), 2))
        self._watched: list[_Watched] = []
        self._check_at = math.inf

    def new_clock(self) -> TaskClock:
        if not self.numbers:
            return TaskClock([0.0, 0.0])
        if not self._free_offsets:
            self._forget_ended()
        offset = self._free_offsets.pop()
        self.numbers[offset] = self.numbers[offset + 1] = 0.0
        return _SharedClock(self.numbers, offset)

    def watch(self, job: Job, clock: TaskClock, soft: float | None, hard: float | None) -> None:
        watched = _Watched(job, clock, soft or math.inf, hard or math.inf)
        self._watched.append(watched)
        self._check_in(min(watched.soft, watched.hard))

    def free(self, clock: TaskClock | None) -> None:
        if isinstance(clock, _SharedClock):
            self._free_offsets.append(clock.offset)

    def restart_timer(self) -> None:
        """After Celery may have dropped it."""
        self._check_at = math.inf
        if self._watched:
            self._check_in(0)

    def _check_in(self, seconds: float) -> None:
        seconds = min(max(seconds, _SHORTEST_CHECK_SECONDS), _LONGEST_CHECK_SECONDS)
        if (at := time.monotonic() + seconds) < self._check_at:
            self._check_at = at
            self._timer.call_after(seconds, self._check, (at,))

    def _check(self, at: float) -> None:
        if at != self._check_at:
            return
        self._check_at = math.inf
        # First, so that an error below does not end the checks.
        self._check_in(_LONGEST_CHECK_SECONDS)
        self._forget_ended()
        for one in self._watched.copy():
            elapsed = one.clock.elapsed()
            if elapsed < min(one.soft, one.hard):
                one.job.note_elapsed(elapsed)
            elif one.job.can_be_stopped() and one.clock.is_running:
                if elapsed >= one.hard:
                    limit, one.soft, one.hard = one.hard, math.inf, math.inf
                    one.job.end_at_hard_limit(limit)
                else:
                    one.soft = math.inf
                    one.job.signal_soft_limit()
            self._check_in(min(one.soft, one.hard) - elapsed)
        if not self._watched:
            self._check_at = math.inf

    def _forget_ended(self) -> None:
        watched, self._watched = self._watched, []
        for one in watched:
            if not one.job.has_ended:
                self._watched.append(one)
            else:
                self.free(one.clock)
