"""Claiming more than the prefetch, for a worker that gets through its whole prefetch within moments.

A statement costs the server as much as several of its rows do, and a prefetch of 8 leaves 4 tasks to each.
What is read ahead waits here, where Celery does not see it, and is handed back if it has to wait for long.
"""

import math
from collections import deque
from collections.abc import Iterator

from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.subscription import ConsumingChannel, Subscription
from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.db.claims import Claimed

_HAND_BACK_SECONDS = 0.1


class ReadAhead:
    """The claims that wait for room in the prefetch, oldest first. Only the loop's thread uses it."""

    def __init__(self) -> None:
        # Each with the time of its claim.
        self.waiting: deque[tuple[Subscription, Claimed, float]] = deque()

    @property
    def wake_at(self) -> float:
        return self.waiting[0][2] + _HAND_BACK_SECONDS if self.waiting else math.inf

    def count(self, channel: object) -> int:
        return len(self.waiting) if self.waiting and self.waiting[0][0].channel is channel else 0

    def room_behind(self, channel: ConsumingChannel) -> int:
        """How many new claims may go straight to the channel. None may overtake those that wait."""
        return 0 if self.count(channel) else channel.room

    def add(self, source: Subscription, rows: list[Claimed], now: float) -> None:
        self.waiting.extend([(source, row, now) for row in rows])

    def take(self, profile: WorkerProfile) -> Iterator[tuple[Subscription, Claimed, float]]:
        """Once half of the prefetch is free, since each delivery costs the event loop a turn.

        Tasks that wait for their ``rate_limit`` can keep more than half, so an idle pool is a reason too.
        """
        channel = self.waiting[0][0].channel
        runs_dry = profile.count_unfinished() <= (profile.concurrency or 0)
        if runs_dry or 2 * channel.room >= channel.prefetch_count:
            while self.waiting and channel.room > 0:
                yield self.waiting.popleft()

    def hand_back(self, lease: Lease) -> None:
        lease.release([row.id for _, row, _ in self.waiting], lost=False, unstarted=True)
        self.drop(lease)

    def drop(self, lease: Lease) -> None:
        """For claims that are handed back, or will be as the lease winds down."""
        waiting, self.waiting = self.waiting, deque()
        for source, row, _ in waiting:
            # Without notifications, too, this worker is to look for them again.
            source.ready = True
            if row.taken_in:
                lease.slots.queues.add(source.queue)
                lease.slots.note_no_start(row.id, row.taken_in)
                lease.slots.sweep_soon()
