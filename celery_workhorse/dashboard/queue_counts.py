"""Shares one count of a large backlog between requests, so that watching it does not slow it."""

import time
from datetime import datetime, timezone
from typing import NamedTuple

import flask

from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.queues import queues
from celery_workhorse.operations.queues.sql import Blocked, Queue

# A count is kept a second for each so many rows, and not at all for fewer. Counting them takes the server
# about a hundredth of a second, which bounds the load however many people and scrapers ask.
_ROWS_A_SECOND = 50_000
_LONGEST_SECONDS = 60


class Counts(NamedTuple):
    queues: list[Queue]
    blocked: list[Blocked]
    limited: list[queues.Limited]
    # None if they were counted for this request.
    counted_at: datetime | None = None

    def waits(self) -> dict[str, float]:
        """Each queue's longest wait, also behind a limit, the longest first."""
        waits = {one.queue: one.wait_seconds for one in self.queues}
        for one in self.limited:
            waits[one.queue] = max(one.wait_seconds, waits.get(one.queue, 0))
        return dict(sorted(waits.items(), key=lambda item: -item[1]))


class SharedCounts:
    def __init__(self) -> None:
        self._kept = Counts([], [], [])
        self._kept_until = 0.0

    def read(self, admin: Admin) -> Counts:
        if time.monotonic() < self._kept_until:
            return self._kept
        started = datetime.now(timezone.utc)
        counts = Counts(queues.listing(admin), queues.blocked(admin), queues.limited(admin))
        rows = sum(one.ready + one.scheduled + one.blocked + one.dead for one in counts.queues)
        self._kept = counts._replace(counted_at=started)
        self._kept_until = time.monotonic() + min(rows // _ROWS_A_SECOND, _LONGEST_SECONDS)
        return counts

    def forget(self) -> None:
        self._kept_until = 0.0


def shared() -> SharedCounts:
    counts: SharedCounts = flask.current_app.extensions.setdefault(__name__, SharedCounts())
    return counts
