"""Keeps the many consumers of one queue from all asking the server the same question at once."""

import random
from collections.abc import Iterable

from celery_workhorse.db.connection import Row
from celery_workhorse.db.options import Options

_FIRST_COUNT_SECONDS, _COUNT_SECONDS = 5.0, 30.0

# About so many consumers answer a notification at once. The more there are, the later the others look.
_PROMPT = 8
_SECONDS_EACH, _LONGEST_DELAY_SECONDS = 0.001, 0.5

# Those that listen poll less often, while the queue is still polled so many times in each poll_seconds.
_POLLS = 32
_SLOWEST_POLL = 5

# Hundreds of sessions that take turns spend the server's time on each other's locks and on cold caches.
# So a consumer whose claims keep being slow rests from claiming, and those which go on are few.
_SLOW_FACTOR, _SLOW_SECONDS = 2, 0.003
_REST_SECONDS_EACH, _LONGEST_REST_SECONDS = 0.016, 4.0

# A hiccup costs little: it takes a few slow claims, and a rest is short unless it soon follows another.
_SLOW_IN_A_ROW = 3
_SHORT_SHARE, _SOON_CLAIMS = 1 / 32, 20

# Each rest raises the bar by this, so that a server which has become slower for good is soon usual.
_BAR_GROWTH = 1.5

_LONGEST_STRETCH = 8


class Crowding:
    def __init__(self, options: Options, now: float) -> None:
        self._options = options
        self._consumers: dict[str, int] = {}
        self._look_at = 0.0
        self._most = 0
        self._quickest: dict[tuple[bool, int], float] = {}
        self._slow_in_a_row = 0
        self._claims_since_rest = _SOON_CLAIMS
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

    def note_claim(self, seconds: float, now: float, *, size: int, durable: bool, waited: float) -> None:
        """It is compared with claims of its kind: a far server or a slow disk says nothing of the load.

        ``waited`` is the part of its ``seconds`` that the consumer did not spend on other work.
        """
        if now < self.rests_until:
            return
        kind = (durable, size.bit_length())
        quickest = self._quickest[kind] = min(self._quickest.get(kind, seconds), seconds)
        is_slow = waited > _SLOW_FACTOR * quickest + _SLOW_SECONDS
        self._slow_in_a_row = self._slow_in_a_row + 1 if is_slow else 0
        self._claims_since_rest += 1
        if self._slow_in_a_row >= _SLOW_IN_A_ROW and self._most > _POLLS:
            share = _SHORT_SHARE if self._claims_since_rest > _SOON_CLAIMS else 1
            self._claims_since_rest = 0
            # Not all for equally long, or they would come back together.
            longest = min(self._most * _REST_SECONDS_EACH, _LONGEST_REST_SECONDS)
            self.rests_until = now + share * longest * random.uniform(0.5, 1)
            self._quickest[kind] *= _BAR_GROWTH

    def is_resting(self, queue: str, now: float) -> bool:
        """Never from a queue with few consumers, which might then have none."""
        return now < self.rests_until and self._consumers.get(queue, 0) > _POLLS

    def stretch(self, queue: str) -> float:
        """How many times less often each may make a slow look from the queue's head."""
        return min(max(1, self._consumers.get(queue, 0) / _POLLS), _LONGEST_STRETCH)

    def poll_seconds(self, queues: Iterable[str]) -> float:
        """For a consumer that listens. Its poll also keeps its temporary queues, which last a lease."""
        usual = self._options.poll_seconds
        fewest = min((self._consumers.get(queue, 0) for queue in queues), default=0)
        return max(usual, min(usual * min(fewest / _POLLS, _SLOWEST_POLL), self._options.lease_seconds / 6))
