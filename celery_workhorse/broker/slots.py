"""What a lease must do about the slots of limits that its claims hold."""

import contextlib
import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from celery_workhorse.db import limits
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.limits import Start

# A start counts this much later than its process took the task, for the way from there to the function.
_MARGIN_SHARE, _SHORTEST_MARGIN, _LONGEST_MARGIN = 0.02, 0.005, 1.0

# The database hears of a start a moment after the worker has worked out how long ago that was.
_REPORT_SECONDS = 0.003

# The poll is soon enough for the slots of a longer rate, which may be millions.
_LONGEST_TIMED_SECONDS = 60

_LATE_SECONDS = 0.05

# A task that was claimed for a process that is not yet free gives its slots back after this long.
_AHEAD_SECONDS = 0.25


class Slots:
    """Any thread may note a start or an ending. Only the loop's thread keeps the claims that are ahead."""

    def __init__(self) -> None:
        # Whether the lease has had anything to do with limits. If not, the loop spends no time on them.
        self.in_use = False
        # The queues from which they were claimed.
        self.queues: set[str] = set()
        # When the loop is to sweep, so that freed slots reach whoever waits for them.
        self.sweep_at = math.inf
        self._rate_sweeps: list[float] = []
        self._shortest_rate = math.inf
        self._starts: deque[Start] = deque()
        self._ahead: dict[int, tuple[float, Callable[[], None]]] = {}

    @property
    def due_at(self) -> float:
        return min([self.sweep_at, *self._rate_sweeps[:1]])

    @property
    def wake_at(self) -> float:
        first = next(iter(self._ahead.values()), None)
        return self.due_at if first is None else min(self.due_at, first[0])

    def sweep_soon(self) -> None:
        self.in_use = True
        self.sweep_at = time.monotonic()

    def take_due(self, now: float) -> bool:
        """Whether it is time to sweep. The caller must then do so."""
        if self.due_at > now:
            return False
        self.sweep_at = math.inf
        with contextlib.suppress(IndexError):
            while self._rate_sweeps[0] <= now:
                heapq.heappop(self._rate_sweeps)
        return True

    def note_start(self, message_id: int, taken_in: int, rates: Sequence[float]) -> None:
        at = time.monotonic() + min(max(min(rates) * _MARGIN_SHARE, _SHORTEST_MARGIN), _LONGEST_MARGIN)
        self._starts.append(Start(message_id, taken_in, at))
        self._shortest_rate = min(self._shortest_rate, *rates)
        for per in rates:
            if per <= _LONGEST_TIMED_SECONDS:
                heapq.heappush(self._rate_sweeps, at + per + _REPORT_SECONDS)

    def note_no_start(self, message_id: int, taken_in: int) -> None:
        self._starts.append(Start(message_id, taken_in, None))

    def report(self, runner: Runner, *, wake: bool) -> None:
        """For the thread that renews the lease, and for its end. Reporting a start twice does no harm."""
        now, starts = time.monotonic(), list(self._starts.copy())
        if starts and limits.note_starts(runner, starts, now):
            for start in starts:
                with contextlib.suppress(ValueError):
                    self._starts.remove(start)
        # Slots that the loop does not expect to be free, has looked for too early, or is too busy for.
        if any(start.at is None or start.at + self._shortest_rate < now for start in starts) or self.take_due(
            now - _LATE_SECONDS
        ):
            limits.sweep(runner, wake=wake)

    def note_ahead(self, message_id: int, hand_back: Callable[[], None]) -> None:
        self._ahead[message_id] = (time.monotonic() + _AHEAD_SECONDS, hand_back)

    def keep(self, message_id: int) -> None:
        """A process is free for it."""
        self._ahead.pop(message_id, None)

    def hand_back_overdue(self, now: float) -> None:
        while self._ahead and next(iter(self._ahead.values()))[0] <= now:
            self._ahead.pop(next(iter(self._ahead)))[1]()
