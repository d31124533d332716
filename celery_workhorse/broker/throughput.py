"""How many tasks a worker has ended in the last moments, which is how far it may read ahead."""

from collections import deque

# A worker holds as many claims as it has ended tasks in this time, unless its prefetch is more.
_WINDOW_SECONDS = 0.03
_MOST_CLAIMS = 128

# Only after so many late-ack tasks in a row. A task with early ack would need a statement for its mark.
_RUN_LENGTH = 50


class Throughput:
    def __init__(self) -> None:
        self._channel: object = None
        self._in_a_row = 0
        self._ended_at: deque[float] = deque(maxlen=_MOST_CLAIMS)

    def note_end(self, channel: object, now: float) -> None:
        self._channel = channel
        self._in_a_row += 1
        self._ended_at.append(now)

    def reset(self) -> None:
        self._in_a_row = 0

    def count_recent(self, channel: object, now: float) -> int:
        if channel is not self._channel or self._in_a_row < _RUN_LENGTH:
            return 0
        ended_at, since = self._ended_at, now - _WINDOW_SECONDS
        while ended_at and ended_at[0] < since:
            ended_at.popleft()
        return len(ended_at)
