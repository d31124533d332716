"""Tells a loop that has stalled from one that has a reason to stand still."""

import math
import time

from celery_workhorse.db.options import Options


class Watchdog:
    """Any thread may use it. A loop that has not begun has not stalled."""

    def __init__(self, options: Options) -> None:
        # Longer than one wait for a silent server, by the end of which the outage is known.
        self._stall_seconds = 2 * options.deadline_seconds
        self._next_turn_at = math.inf
        self._excused_until = -math.inf

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() > max(self._next_turn_at, self._excused_until) + self._stall_seconds

    def note_turn(self, sleep_seconds: float = 0.0) -> None:
        self._next_turn_at = time.monotonic() + sleep_seconds

    def excuse(self, seconds: float = 0.0) -> None:
        """The loop need not have turned until now, nor for so many seconds more."""
        self._excused_until = time.monotonic() + seconds
