"""Chooses which of a queue's blocked messages a worker claims."""

import time
from collections.abc import Sequence
from typing import Any

from celery_workhorse.broker.worker_profile import WorkerProfile
from celery_workhorse.db import needs
from celery_workhorse.db.needs import Needing


class BlockedMessages:
    """Those whose need the worker meets, to run them, and those that have waited too long, to fail them."""

    def __init__(self) -> None:
        self.to_claim: list[Needing] = []
        # When another worker was last seen to meet the need of messages that have waited too long.
        self._met_at: dict[str, float] = {}

    def update(self, firsts: Sequence[Any], profile: WorkerProfile, *, low_first: bool) -> None:
        """``firsts`` is what ``workhorse.peek_v3`` says of the queue."""
        now, limit = time.monotonic(), profile.defer_seconds
        self._met_at = {need: at for need, at in self._met_at.items() if now - at < limit}
        self.to_claim = []
        for need, priority, first_id, is_met in firsts:
            if needs.is_among(need, profile.needs_met):
                self.to_claim.append(Needing(need, priority, first_id))
            elif is_met:
                # So that its restart, in the middle of a long backlog, does not fail the rest.
                self._met_at[need] = now
            elif is_met is False and need not in self._met_at:
                self.to_claim.append(Needing(need, priority, first_id, limit))
        self.to_claim.sort(key=lambda one: (one.priority if low_first else -one.priority, one.first_id))

    def advance(self, last_id: int | None) -> None:
        """After a claim from the first of ``to_claim``. None if it has found no more of those."""
        if last_id is None:
            del self.to_claim[0]
        else:
            self.to_claim[0] = self.to_claim[0]._replace(first_id=last_id + 1)
