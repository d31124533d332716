"""A consumer's hold on its claims, and the starts and endings that it has not yet written."""

import contextlib
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from celery_workhorse.broker.slots import Slots
from celery_workhorse.broker.starts import Starts
from celery_workhorse.db import claims, endings, limits
from celery_workhorse.db.connection import Connection, Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import EncodedEnding
from celery_workhorse.db.errors import ConnectionLost, StatementError

logger = logging.getLogger(__name__)

Write = Callable[[Runner], object]

# An overdue lease that may not be reaped yet is looked at again after this long.
_SHORTEST_RENEWAL_SECONDS = 0.2

# A late-ack task is shown as started once it has run this long. A shorter one is spared the write.
_SHOWN_AFTER_SECONDS = 0.05

# For how long, and how often, the end of a lease tries again an ending whose message is locked.
_LAST_ENDINGS_SECONDS = 5.0
_LOCKED_PAUSE_SECONDS = 0.02


class Lease:
    """Shared by the consumer's loop, the tasks' threads and two background threads. Each step is atomic."""

    def __init__(
        self,
        database: Database,
        hostname: str,
        tasks: Mapping[str, Any] | None,
        queues: list[str],
        needs_met: Collection[str] = (),
    ) -> None:
        self.id = str(uuid.uuid4())
        self.database = database
        self.hostname = hostname
        self.queues = queues
        # The claims whose tasks have not ended.
        self.held: set[int] = set()
        # An ending stays here until the server has confirmed it. Writing one twice does no harm.
        self.finishing: dict[int, EncodedEnding] = {}
        # Those of ``finishing`` that the loop has not yet sent.
        self.unsent: deque[EncodedEnding] = deque()
        self.starts = Starts()
        self.slots = Slots()
        # When each late-ack task began that is not yet shown as started.
        self.running_since: dict[int, float] = {}
        # Ended by its holder, or taken back by the others: the background threads let go of it.
        self.over = False
        self.winding_down = False
        self._options = database.options
        self._owed: deque[Write] = deque()
        self._unconfirmed: set[int] = set()
        # The claims that may have begun when it wound down.
        self._kept: list[int] = []
        now = time.monotonic()
        claims.register(database, self.id, hostname, queues, tasks, self._options.lease_seconds, needs_met)
        self._valid_until = now + self._options.lease_seconds
        self._renew_at = now

    def is_valid(self, now: float) -> bool:
        return now < self._valid_until and not self.over

    def advertise(self, queues: list[str]) -> None:
        self.queues = queues
        self.write(lambda runner: self._renew(runner, reap=False))

    def finish(self, ending: EncodedEnding) -> None:
        """Queue an ending, which the claim loop writes with its next claim."""
        # In this order, so that no other thread sees a claim as neither held nor finishing.
        self.finishing[ending.message_id] = ending
        self.unsent.append(ending)
        self.forget(ending.message_id)

    def forget(self, message_id: int) -> None:
        self.held.discard(message_id)
        self.running_since.pop(message_id, None)
        self.starts.forget(message_id)

    def take_unsent(self) -> list[EncodedEnding]:
        taken = []
        with contextlib.suppress(IndexError):
            while self.unsent:
                taken.append(self.unsent.popleft())
        return taken

    def confirm(self, sent: Iterable[EncodedEnding], verdicts: Mapping[int, str | None]) -> None:
        for ending in sent:
            if verdicts.get(ending.message_id) != "busy":
                self.finishing.pop(ending.message_id, None)

    def overdue_endings(self) -> list[EncodedEnding]:
        """Those that were unconfirmed at the last call too: the loop is busy, or its statement has failed."""
        finishing, before = self.finishing.copy(), self._unconfirmed
        self._unconfirmed = set(finishing)
        return [ending for ending in finishing.values() if self.winding_down or ending.message_id in before]

    def flush_endings(self, runner: Connection | Database, due: list[EncodedEnding] | None = None) -> None:
        if due is None:
            self.take_unsent()
            due = list(self.finishing.copy().values())
        if not due:
            return
        try:
            refused = endings.finish(runner, self.id, self.hostname, due, wake=self._options.notify)
        except StatementError as error:
            if error.is_transient:
                raise
            if len(due) > 1:
                for ending in due:
                    self.flush_endings(runner, [ending])
                return
            # It would fail again, and hold up all the others.
            logger.error(
                "PostgreSQL refused to end message %s, so it is handed back: %s", due[0].message_id, error
            )
            self.release([due[0].message_id], lost=True, unstarted=False, later=True)
            refused = []
        self.confirm(due, {message_id: verdict for message_id, verdict, _ in refused})
        self._sweep(runner)

    def write(self, statement: Write, *, later: bool = False) -> None:
        """Run an idempotent statement now or, in an outage, leave it to the thread that renews the lease."""
        with contextlib.suppress(ConnectionLost, StatementError):
            if not later:
                statement(self.database)
                return
        self._owed.append(statement)

    def release(self, ids: Collection[int], *, lost: bool, unstarted: bool, later: bool = False) -> None:
        ids = list(ids)
        # First: once they are released, the loop can claim the same ids again.
        for message_id in ids:
            self.forget(message_id)
        if ids:
            wake = self._options.notify
            self.write(
                lambda runner: claims.release(
                    runner, self.id, ids, lost=lost, unstarted=unstarted, wake=wake
                ),
                later=later,
            )

    def wind_down(self, running: Collection[int]) -> None:
        """Hand back all claims but the running ones, and end once those are finished. Never blocks."""
        self.starts = Starts()
        self.held.intersection_update(running)
        # Held first: a claim that ends in between then shows in the second copy.
        self._kept = [*self.held.copy(), *self.finishing.copy()]
        self.queues = []
        self._owed.append(self._release_unstarted)
        self._renew_at = 0
        self.winding_down = True

    def end(self) -> None:
        """Write the queued endings and hand back the rest. In an outage, the threads go on trying."""
        if self.over:
            return
        if not self.winding_down:
            self.wind_down(())
        self.held.clear()
        try:
            self.flush_endings(self.database)
            # Another thread may be writing the same endings, and the process exits after this call.
            give_up_at = time.monotonic() + _LAST_ENDINGS_SECONDS
            while self.finishing and time.monotonic() < give_up_at:
                time.sleep(_LOCKED_PAUSE_SECONDS)
                self.flush_endings(self.database)
            self._catch_up(self.database)
            self.slots.report(self.database, wake=self._options.notify)
            if not self.finishing:
                self._unregister(self.database)
        except (ConnectionLost, StatementError) as error:
            logger.warning("Could not end the lease, so its claims return when it runs out: %s", error)

    def maintain(self, runner: Runner, *, reap: bool) -> None:
        """One round of the thread that renews the lease. No commit in it waits for the disk or a standby."""
        now = time.monotonic()
        if now >= self._renew_at:
            self._renew(runner, reap=reap)
        began = {key: at for key, at in self.running_since.copy().items() if at < now - _SHOWN_AFTER_SECONDS}
        if began:
            claims.start(
                runner, self.id, self.hostname, list(began), early=False, ago=now - max(began.values())
            )
            for message_id in began:
                self.running_since.pop(message_id, None)
        self.slots.report(runner, wake=self._options.notify)
        settled = self.winding_down and not self.held and not self.finishing
        self._catch_up(runner)
        if settled:
            self._unregister(runner)

    def _catch_up(self, runner: Runner) -> None:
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

    def _release_unstarted(self, runner: Runner) -> None:
        claims.release_others(runner, self.id, self._kept, wake=self._options.notify)

    def _sweep(self, runner: Runner) -> None:
        """After slots were freed by another statement than the loop's, which sweeps by itself."""
        if self.slots.in_use:
            limits.sweep(runner, wake=self._options.notify)

    def _unregister(self, runner: Runner) -> None:
        if self.winding_down:
            # Once more: the loop's last claim may have committed since, with marks that would count as lost.
            self._release_unstarted(runner)
        claims.unregister(runner, self.id, wake=self._options.notify)
        self.over = True
        self._sweep(runner)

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
