"""Runs a suspected poison message alone, so that prefetched messages are not blamed for the crash."""

from collections import deque

from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.subscription import Subscription
from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.db import claims


class PoisonMessageIsolation:
    """A message on its last delivery runs alone, so that another crash can only be caused by it.

    One long task must not idle the whole worker, so after a lease of waiting a suspect may share it with
    other tasks. It never shares it with another suspect, and is never marked before it can start.
    """

    def __init__(self, max_deliveries: int, wait_seconds: float) -> None:
        self._waiting: deque[tuple[Subscription, Message]] = deque()
        self._suspect_from = max(1, max_deliveries - 1)
        self._wait_seconds = wait_seconds
        self._running: Message | None = None
        self._until = 0.0

    def holds_back(self, subscription: Subscription, message: Message, now: float) -> bool:
        if message.row.losses < self._suspect_from or message.row.blocked_on or not message.lease:
            return False
        if not self.is_active:
            self._until = now + self._wait_seconds
        self._waiting.append((subscription, message))
        return True

    def remove(self, subscription: Subscription) -> list[Message]:
        removed = [message for origin, message in self._waiting if origin is subscription]
        self._waiting = deque(pair for pair in self._waiting if pair[0] is not subscription)
        return removed

    @property
    def is_active(self) -> bool:
        return bool(self._waiting) or self._running is not None

    def stops_claims(self, now: float) -> bool:
        return now < self._until if self._running is not None else bool(self._waiting)

    def next_to_run(
        self, lease: Lease, profile: WorkerProfile, now: float
    ) -> tuple[Subscription, Message] | None:
        if self._running is not None:
            if self._running.row.id in lease.held:
                return None
            self._running, self._until = None, now + self._wait_seconds
        if not self._waiting:
            return None
        # The pool may also have tasks from an earlier lease.
        others = max(len(lease.held) - len(self._waiting), profile.count_unfinished())
        if others and (now < self._until or others >= (profile.concurrency or others + 1)):
            return None
        # Those that ran before it must not come back marked, should this one kill the worker.
        lease.write_endings(lease.database)
        claims.isolate(lease.database, lease.id, self._waiting[0][1].row.id)
        suspect = self._waiting.popleft()
        self._running, self._until = suspect[1], now + self._wait_seconds
        return suspect
