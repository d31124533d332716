"""Keeps the many consumers of one queue from all asking the server the same question at once."""

import math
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

# Hundreds of statements at once spend the server's time on each other's locks. So after a slow one, each
# consumer rests for as long as leaves about so many of them running.
_AT_ONCE = 12
_SLOW_SECONDS, _LONGEST_REST_SECONDS = 0.003, 0.5

_LONGEST_STRETCH = 8


class Crowding:
    def __init__(self, options: Options, now: float) -> None:
        self._options = options
        self._consumers: dict[str, int] = {}
        self._look_at = 0.0
        self._most = 0
        self._quickest = math.inf
        self.rests_until = 0.0
        self.count_at = now + _FIRST_COUNT_SECONDS

    def note_counts(self, rows: list[Row], now: float) -> None:
        self._consumers = {row[0]: row[1] for row in rows}
        self._most = max(self._consumers.values(), default=0)
        self.count_at = now + _COUNT_SECONDS

    def later_look(self, queue: str | None, now: float) -> float | None:
        """When to look at a queue that has notified, or None for at once."""
        count = self._consumers.get(queue or "", 0)
        if count <= _PROMPT or random.random() * count < _PROMPT:
            return None
        if self._look_at <= now:
            self._look_at = now + random.uniform(0, min(count * _SECONDS_EACH, _LONGEST_DELAY_SECONDS))
        return self._look_at

    def note_statement(self, seconds: float, now: float) -> None:
        # The quickest shows what the network takes, which says nothing of the server's load.
        self._quickest = min(self._quickest, seconds)
        if self._most > _POLLS and (excess := seconds - self._quickest - _SLOW_SECONDS) > 0:
            # Not all for equally long, or they would come back together.
            rest = excess * self._most / _AT_ONCE * random.uniform(0.5, 1.5)
            self.rests_until = now + min(rest, _LONGEST_REST_SECONDS)

    def stretch(self, queue: str) -> float:
        """How many times less often each may make a slow look from the queue's head."""
        return min(max(1, self._consumers.get(queue, 0) / _POLLS), _LONGEST_STRETCH)

    def poll_seconds(self, queues: Iterable[str]) -> float:
        """For a consumer that listens. Its poll also keeps its temporary queues, which last a lease."""
        usual = self._options.poll_seconds
        fewest = min((self._consumers.get(queue, 0) for queue in queues), default=0)
        return max(usual, min(usual * min(fewest / _POLLS, _SLOWEST_POLL), self._options.lease_seconds / 6))
