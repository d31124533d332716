"""A consumer's hold on its claims, from its first claim until the last one is settled."""

import contextlib
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from celery_workhorse.broker.other_leases import OtherLeases, renewal_seconds
from celery_workhorse.broker.pending_endings import PendingEndings
from celery_workhorse.broker.slot_sweeps import SlotSweeps
from celery_workhorse.db import claims, leases, limits, outages
from celery_workhorse.db.connection import Connection, Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import EncodedEnding
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.needs import Need

logger = logging.getLogger(__name__)

Write = Callable[[Runner], object]

# The leases of many others that run out together are not looked at one by one.
_SHORTEST_RENEWAL_SECONDS = 0.2

# For how long, and how often, the end of a lease tries again an ending whose message is locked.
_LAST_ENDINGS_SECONDS = 5.0
_LOCKED_PAUSE_SECONDS = 0.02


class Lease:
    def __init__(
        self,
        database: Database,
        hostname: str,
        tasks: Mapping[str, Any] | None,
        queues: list[str],
        needs_met: Collection[Need] = (),
        key_ids: Sequence[str] = (),
        release: str | None = None,
    ) -> None:
        self.id = str(uuid.uuid4())
        self.database = database
        self.hostname = hostname
        self._wake = database.options.notify

        # Any thread that settles a message changes these four, each in one atomic step.
        # ``held`` has the claims whose tasks have not ended, and ``_owed`` the writes that an outage put off.
        self.held: set[int] = set()
        self.endings = PendingEndings(self.id, hostname, wake=self._wake)
        self.sweeps = SlotSweeps()
        self._owed: deque[Write] = deque()

        # The consumer's thread sets these three.
        self._queues = queues
        self.winding_down = False
        # An error ends the worker, so each claim that it hands back counts as a loss.
        self.has_crashed = False

        # A renewal sets the rest. ``over`` says that it has ended, or that the others have taken it back.
        self.over = False
        self.consumers: Mapping[str, int] = {}
        self._renew_at = time.monotonic()
        self._has_told_of_shutdown = False
        self._valid_until = self._renew_at + database.options.lease_seconds

        seconds = database.options.lease_seconds
        self._server_run = leases.register(
            database, self.id, hostname, queues, tasks, seconds, needs_met, key_ids, release
        )

    def is_valid(self, now: float) -> bool:
        return now < self._valid_until and not self.over

    def advertise(self, queues: list[str]) -> None:
        self._queues = queues
        self.write(self._renew)

    def queue_ending(self, ending: EncodedEnding) -> None:
        """The claim loop writes it in its next turn."""
        # In this order, so that no other thread sees a claim as neither held nor ending.
        self.endings.add(ending)
        self.held.discard(ending.message_id)

    def write_endings(self, runner: Connection | Database, due: list[EncodedEnding] | None = None) -> None:
        """Now, and not in a turn of the claim loop. By default, all that are pending."""
        due = self.endings.all() if due is None else due
        if not due:
            return
        statement, confirm = self.endings.writing(due, runner.encoding)
        try:
            confirm(runner.run(statement.sql, *statement.params, prepare=True))
        except StatementError as error:
            if error.is_transient:
                raise
            if len(due) > 1:
                for ending in due:
                    self.write_endings(runner, [ending])
                return
            # It would fail again, and hold up all the others.
            message_id = due[0].message_id
            logger.error("PostgreSQL refused to end message %s, so it is handed back: %s", message_id, error)
            self._owed.append(self._release([message_id], lost=True, unstarted=False))
            self.endings.discard(message_id)
        self._sweep(runner)

    def write(self, statement: Write) -> None:
        """Run an idempotent statement now or, in an outage, leave it to the thread that renews the lease."""
        try:
            statement(self.database)
        except (ConnectionLost, StatementError):
            self._owed.append(statement)

    def release(self, ids: list[int], *, lost: bool = False, unstarted: bool = False) -> None:
        # First: once they are released, the loop can claim the same ids again.
        self.held.difference_update(ids)
        if ids:
            self.write(self._release(ids, lost=lost, unstarted=unstarted))

    def wind_down(self, running: Collection[int]) -> None:
        """Hand back all claims but the running ones, and end once those have ended. Never blocks."""
        self.held.intersection_update(running)
        # Held first: a claim that ends in between then shows among the endings.
        kept = [*self.held.copy(), *(ending.message_id for ending in self.endings.all())]
        self._queues = []
        self._owed.append(
            lambda runner: claims.release_others(
                runner, self.id, kept, lost=self.has_crashed, wake=self._wake
            )
        )
        self._owed.append(self._sweep)
        self._owed.append(self._renew)
        self.winding_down = True

    def end(self) -> None:
        """Write the pending endings and hand back the rest. In an outage, the threads go on trying."""
        if self.over:
            return
        if not self.winding_down:
            self.wind_down(())
        self.held.clear()
        try:
            self.write_endings(self.database)
            # Another thread may be writing the same endings, and the process exits after this call.
            give_up_at = time.monotonic() + _LAST_ENDINGS_SECONDS
            while self.endings and time.monotonic() < give_up_at:
                time.sleep(_LOCKED_PAUSE_SECONDS)
                self.write_endings(self.database)
            self._catch_up(self.database)
        except (ConnectionLost, StatementError) as error:
            logger.warning("Could not end the lease, so its claims return when it runs out: %s", error)

    def maintain(self, runner: Runner, others: OtherLeases) -> None:
        """One round of the thread that renews the lease. No commit in it waits for the disk or a standby."""
        # A shutdown is told at once, since the worker may soon be killed.
        is_news = outages.is_stopping() and not self._has_told_of_shutdown
        if (started := time.monotonic()) >= self._renew_at or is_news:
            run_out, look_at = others.update(self._renew(runner), time.monotonic())
            for other in run_out:
                leases.reap(runner, other, wake=self._wake)
            renew_at = min(started + renewal_seconds(self.database.options.lease_seconds), look_at)
            self._renew_at = max(renew_at, started + _SHORTEST_RENEWAL_SECONDS)
        self._catch_up(runner)

    def _catch_up(self, runner: Runner) -> None:
        is_settled = self.winding_down and not self.held and not self.endings
        for statement in self._owed.copy():
            try:
                statement(runner)
            except StatementError as error:
                if error.is_transient:
                    raise
                # It would fail again, and hold up all the others. Its claim returns when the lease ends.
                logger.error("PostgreSQL refused to hand back a message: %s", error)
            with contextlib.suppress(ValueError):
                self._owed.remove(statement)
        if is_settled:
            self._unregister(runner)

    def _release(self, ids: list[int], *, lost: bool, unstarted: bool) -> Write:
        return lambda runner: claims.release(
            runner, self.id, ids, lost=lost, unstarted=unstarted, wake=self._wake
        )

    def _sweep(self, runner: Runner) -> None:
        """After slots were freed by another statement than the loop's, which sweeps by itself."""
        if self.sweeps.queues:
            limits.sweep(runner, wake=self._wake)

    def _unregister(self, runner: Runner) -> None:
        leases.unregister(runner, self.id, wake=self._wake)
        self.over = True
        self._sweep(runner)

    def _renew(self, runner: Runner) -> list[leases.SeenLease]:
        """Returns the leases of all other consumers."""
        started, stopping = time.monotonic(), outages.is_stopping()
        renewal = leases.renew(runner, self.id, self._queues, stopping=stopping)
        self._has_told_of_shutdown = stopping
        if renewal.held and renewal.server_run != self._server_run:
            # A crash may have taken back endings and hand-backs, and a pooler may have hidden it from the
            # claim loop. The worker reconnects, and so hands back all that it is not running.
            self._valid_until = started
        elif renewal.held:
            self._valid_until, self.consumers = (
                started + self.database.options.lease_seconds,
                renewal.consumers,
            )
        else:
            self.over = True
            # It may have claimed more since it was reaped.
            self._unregister(runner)
        return renewal.others
