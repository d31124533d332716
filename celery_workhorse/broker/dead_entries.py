"""Keeps claims and polls off the index entries of messages that are long gone.

Those stay at the head of a queue until vacuum. While an old snapshot holds vacuum back there can be millions,
and a look from the head reads each one's row. So a claim begins behind the last one, and the slower a look
from the head is, the less often one is made.
"""

from collections import deque

# A claim in a run of full ones looks from the head this often, for messages that have come back.
_HEAD_SECONDS = 0.1

# A look that takes longer is followed by a pause of so many times its length, up to the longest.
_SLOW_SECONDS = 0.01
_PAUSE_FACTOR = 15
_LONGEST_PAUSE_SECONDS = 2.0

# Producers commit a little out of the order of their ids.
_OVERLAP = 50

Place = tuple[int, int]


class Pace:
    """When the next look from the head may be made."""

    def __init__(self) -> None:
        # Several, since any one statement can be slow for another reason.
        self._seconds = deque([0.0], maxlen=3)
        self.next_at = 0.0
        # More than 1 where many other consumers make such looks too.
        self.stretch = 1.0

    @property
    def is_slow(self) -> bool:
        return min(self._seconds) > _SLOW_SECONDS

    def note(self, seconds: float, now: float) -> None:
        self._seconds.append(seconds)
        pause = min(min(self._seconds) * _PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS)
        self.next_at = now + pause * self.stretch if self.is_slow else 0.0


class Floor:
    """The (priority, id) behind which a queue's next claim begins."""

    def __init__(self) -> None:
        self.pace = Pace()
        self._place: Place | None = None
        self._until = 0.0
        self._is_used = False

    def for_claim(self, now: float) -> Place:
        self._is_used = self._place is not None and now < max(self._until, self.pace.next_at)
        if self._place is not None and self._is_used:
            return self._place
        self._until = now + _HEAD_SECONDS
        return 0, 0

    def after_claim(self, last: Place | None, *, is_full: bool, seconds: float, now: float) -> bool:
        """Returns whether to claim again at once."""
        if not self._is_used:
            self.pace.note(seconds, now)
        if is_full:
            self._place = last
        elif not self.pace.is_slow:
            # Only a claim from the very head can tell that the queue is empty.
            self._place = None
            return self._is_used
        elif last is not None:
            place = last[0], last[1] - _OVERLAP
            self._place = max(place, self._place) if self._place and self._place[0] == last[0] else place
        return is_full
