"""Telling a message that kills its worker from those that were only prefetched beside it."""

from collections import deque

from celery_workhorse.store import claims
from celery_workhorse.transport.lease import Lease
from celery_workhorse.transport.message import Message


class Quarantine:
    """A message on its last delivery runs alone, so that one more death is surely its own doing.

    Each wait ends after a lease at most: one long task must not idle the whole worker.
    """

    def __init__(self, max_deliveries: int, patience: float) -> None:
        self.waiting: deque[Message] = deque()
        self._suspect_from = max(1, max_deliveries - 1)
        self._patience = patience
        self._running: Message | None = None
        self._until = 0.0

    def admits(self, message: Message, now: float) -> bool:
        if message.row.losses < self._suspect_from:
            return False
        if not self.is_active:
            self._until = now + self._patience
        self.waiting.append(message)
        return True

    @property
    def is_active(self) -> bool:
        """While it is, nothing else is claimed."""
        return bool(self.waiting) or self._running is not None

    def next_to_run(self, lease: Lease, now: float) -> Message | None:
        if len(lease.held) > len(self.waiting) and now < self._until:
            return None
        self._running = self.waiting.popleft() if self.waiting else None
        if self._running is not None:
            self._until = now + self._patience
            # Those that ran before it must not come back marked, should this one kill the worker.
            lease.flush_acks(lease.database)
            claims.isolate(lease.database, lease.id, self._running.row.id)
        return self._running
