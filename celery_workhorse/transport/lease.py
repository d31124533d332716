"""A consumer's hold on its claims, and the acks that it has not yet written."""

import contextlib
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from celery_workhorse.store import claims
from celery_workhorse.store.connection import Runner
from celery_workhorse.store.database import Database
from celery_workhorse.store.errors import ConnectionLost, StatementError

logger = logging.getLogger(__name__)

Write = Callable[[Runner], object]

# An overdue lease that may not be reaped yet is looked at again after this long.
_SHORTEST_RENEWAL_SECONDS = 0.2


class Lease:
    """Shared by the consumer's loop, the tasks' threads and the keeper. Each step on it is atomic."""

    def __init__(
        self, database: Database, hostname: str, tasks: Mapping[str, Any] | None, queues: list[str]
    ) -> None:
        self.id = uuid.uuid4()
        self.database = database
        self.queues = queues
        self.held: set[int] = set()
        self.acks: deque[int] = deque()
        # Ended by its holder, or taken back by the others: the keeper lets go of it.
        self.over = False
        self._options = database.options
        self._owed: deque[Write] = deque()
        self._lingering: int | None = None
        self.winding_down = False
        now = time.monotonic()
        claims.register(database, self.id, hostname, queues, tasks, self._options.lease_seconds)
        self._valid_until = now + self._options.lease_seconds
        self._renew_at = now

    def is_valid(self, now: float) -> bool:
        return now < self._valid_until and not self.over

    def advertise(self, queues: list[str]) -> None:
        self.queues = queues
        self.write(lambda runner: self._renew(runner, reap=False))

    def ack(self, message_id: int) -> None:
        # In this order, so that the keeper never sees a claim as neither held nor owed.
        self.acks.append(message_id)
        self.held.discard(message_id)

    def take_acks(self) -> list[int]:
        taken: list[int] = []
        with contextlib.suppress(IndexError):
            while self.acks:
                taken.append(self.acks.popleft())
        return taken

    def flush_acks(self, runner: Runner) -> None:
        # They stay listed until they are written. Else another thread could end the lease in between,
        # and hand back tasks that have finished. Writing one twice does no harm.
        if acks := self.acks.copy():
            claims.ack(runner, self.id, acks)
            for message_id in acks:
                with contextlib.suppress(ValueError):
                    self.acks.remove(message_id)

    def write(self, statement: Write, settles: Iterable[int] = ()) -> None:
        """Run an idempotent statement now or, in an outage, leave it to the keeper."""
        try:
            statement(self.database)
        except (ConnectionLost, StatementError):
            self._owed.append(statement)
        self.held.difference_update(settles)

    def release(self, ids: Collection[int], *, lost: bool = False) -> None:
        ids = list(ids)
        if ids:
            # First: once they are released, the loop can claim the same ids again.
            self.held.difference_update(ids)
            wake = self._options.notify
            self.write(lambda runner: claims.release(runner, self.id, ids, lost=lost, wake=wake))

    def wind_down(self, running: Collection[int]) -> None:
        """Hand back all claims but the running ones, and end once those are settled. Never blocks."""

        def release_others(runner: Runner) -> None:
            # Held first: a claim that is acked in between then shows in the second copy.
            kept = [*self.held.copy(), *self.acks.copy()]
            claims.release_others(runner, self.id, kept, wake=self._options.notify)

        self.held.intersection_update(running)
        self.queues = []
        self._owed.append(release_others)
        self._renew_at = 0
        self.winding_down = True

    def end(self) -> None:
        """Write what is owed and hand back the rest. In an outage, the keeper goes on trying."""
        if self.over:
            return
        self.wind_down(())
        try:
            self._catch_up(self.database)
            self._unregister(self.database)
        except (ConnectionLost, StatementError) as error:
            logger.warning("Could not end the lease, so its claims return when it runs out: %s", error)

    def maintain(self, runner: Runner, *, reap: bool) -> None:
        """The keeper's round."""
        if time.monotonic() >= self._renew_at:
            self._renew(runner, reap=reap)
        settled = self.winding_down and not self.held
        # The loop sends acks with its next claim. One that is still here a round later finds it busy.
        oldest = next(iter(self.acks.copy()), None)
        if self._owed or settled or (oldest is not None and oldest == self._lingering):
            self._catch_up(runner)
        self._lingering = oldest
        if settled:
            self._unregister(runner)

    def _catch_up(self, runner: Runner) -> None:
        self.flush_acks(runner)
        for statement in self._owed.copy():
            try:
                statement(runner)
            except StatementError as error:
                if error.is_conflict:
                    raise
                # It would fail again, and hold up all the others. Its claim returns when the lease ends.
                logger.error("PostgreSQL refused to settle a message: %s", error)
            with contextlib.suppress(ValueError):
                self._owed.remove(statement)

    def _unregister(self, runner: Runner) -> None:
        claims.unregister(runner, self.id, wake=self._options.notify)
        self.over = True

    def _renew(self, runner: Runner, *, reap: bool) -> None:
        seconds, started = self._options.lease_seconds, time.monotonic()
        held, next_expiry_in = claims.renew(
            runner, self.id, seconds, self.queues, reap=reap, wake=self._options.notify
        )
        if not held:
            self.over = True
            # It may have claimed more since it was reaped.
            self._unregister(runner)
            return
        self._valid_until = started + seconds
        # Renewing is also what reaps, so be there when another consumer's lease runs out.
        pause = seconds / 3 if next_expiry_in is None else min(seconds / 3, next_expiry_in)
        self._renew_at = started + max(pause, _SHORTEST_RENEWAL_SECONDS)
