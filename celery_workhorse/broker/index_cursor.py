"""Keeps claims and polls off the index entries of messages that are long gone.

Those stay at the head of a queue until vacuum. While an old snapshot holds vacuum back there can be millions,
and a scan from the head reads each one's row. So a claim begins behind the last one, and the slower a scan
from the head is, the less often one is made.
"""

from collections import deque

# A claim in a run of full ones scans from the head this often, for messages that have come back.
_HEAD_SECONDS = 0.1

# A scan that takes longer is followed by a pause of so many times its length, up to the longest.
_SLOW_SECONDS = 0.01
_PAUSE_FACTOR = 15
_LONGEST_PAUSE_SECONDS = 2.0

# Producers commit a little out of the order of their ids.
_OVERLAP = 50

# A priority and an id.
Position = tuple[int, int]


class HeadScans:
    """How long the latest scans from the head of a queue took, and so when the next may be made."""

    def __init__(self) -> None:
        # Several, since any one statement can be slow for another reason.
        self._seconds = deque([0.0], maxlen=3)
        self.next_at = 0.0

    @property
    def are_slow(self) -> bool:
        return min(self._seconds) > _SLOW_SECONDS

    def note(self, seconds: float, now: float) -> None:
        self._seconds.append(seconds)
        pause = min(min(self._seconds) * _PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS)
        self.next_at = now + pause if self.are_slow else 0.0


class IndexCursor:
    """The position behind which a queue's next claim begins."""

    def __init__(self) -> None:
        self._scans = HeadScans()
        self._position: Position | None = None
        self._until = 0.0
        self._is_used = False

    def rewind(self) -> None:
        self._position = None

    def for_claim(self, now: float) -> Position:
        self._is_used = self._position is not None and now < max(self._until, self._scans.next_at)
        if self._position is not None and self._is_used:
            return self._position
        self._until = now + _HEAD_SECONDS
        return 0, 0

    def after_claim(
        self, last: Position | None, *, is_full: bool, seconds: float, now: float
    ) -> float | None:
        """Returns when to claim again, or None if the queue is empty."""
        if not self._is_used:
            self._scans.note(seconds, now)
        if is_full:
            self._position = last
            return now
        if not self._scans.are_slow:
            self._position = None
        elif last is not None:
            position, before = (last[0], last[1] - _OVERLAP), self._position
            self._position = max(position, before) if before and before[0] == last[0] else position
        # Only a claim from the very head can tell that the queue is empty.
        return max(now, self._scans.next_at) if self._is_used else None
