"""Keeps the many consumers of one queue from all asking the server the same question at once."""

import random
from collections.abc import Iterable

from celery_workhorse.store.connection import Row
from celery_workhorse.store.options import Options

_FIRST_COUNT_SECONDS, _COUNT_SECONDS = 5.0, 30.0

# About so many consumers answer a notification at once. The more there are, the later the others look.
_PROMPT = 8
_SECONDS_EACH, _LONGEST_DELAY_SECONDS = 0.001, 0.5

# Those that listen poll less often, while the queue is still polled so many times in each poll_seconds.
_POLLS = 32
_SLOWEST_POLL = 4


class Crowding:
    def __init__(self, options: Options, now: float) -> None:
        self._options = options
        self._consumers: dict[str, int] = {}
        self._look_at = 0.0
        self.count_at = now + _FIRST_COUNT_SECONDS

    def note_counts(self, rows: list[Row], now: float) -> None:
        self._consumers = {row[0]: row[1] for row in rows}
        self.count_at = now + _COUNT_SECONDS

    def later_look(self, queue: str | None, now: float) -> float | None:
        """When to look at a queue that has notified, or None for at once."""
        count = self._consumers.get(queue or "", 0)
        if count <= _PROMPT or random.random() * count < _PROMPT:
            return None
        if self._look_at <= now:
            self._look_at = now + random.uniform(0, min(count * _SECONDS_EACH, _LONGEST_DELAY_SECONDS))
        return self._look_at

    def poll_seconds(self, queues: Iterable[str]) -> float:
        """For a consumer that listens. Its poll also keeps its temporary queues, which last a lease."""
        usual = self._options.poll_seconds
        fewest = min((self._consumers.get(queue, 0) for queue in queues), default=0)
        return max(usual, min(usual * min(fewest / _POLLS, _SLOWEST_POLL), self._options.lease_seconds / 6))
