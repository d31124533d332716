"""When a worker is to sweep the slots of limits that its own tasks have freed."""

import contextlib
import heapq
import math
import time
from collections.abc import Sequence

from celery_workhorse.db import limits

# The poll is soon enough for the slots of a longer rate, which may be millions.
_LONGEST_TIMED_SECONDS = 60

# A rate's time starts once the task's mark is on disk, which the worker's main process does not see.
_MARK_SECONDS = (0.003, 0.02, 0.1)


class SlotSweeps:
    """Any thread may add a time. Only the loop's thread takes them."""

    def __init__(self) -> None:
        # The queues in which the lease has met messages with limits.
        self.queues: set[str] = set()
        self._times: list[float] = []

    @property
    def due_at(self) -> float:
        return self._times[0] if self._times else math.inf

    def add(self, seconds: float = 0) -> None:
        heapq.heappush(self._times, time.monotonic() + seconds)

    def add_for_rates(self, periods: Sequence[float]) -> None:
        """For a task that is about to start."""
        for per in periods:
            for delay in _MARK_SECONDS if per <= _LONGEST_TIMED_SECONDS else ():
                self.add(per + limits.rate_margin(periods) + delay)

    def take_due(self, now: float) -> None:
        with contextlib.suppress(IndexError):
            while self._times[0] <= now:
                heapq.heappop(self._times)
