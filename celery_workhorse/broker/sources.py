"""The four kinds of message that can be claimed from a queue.

Each knows its statement, and when it is due.
"""

import abc
import math
import operator
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_workhorse.broker.index_cursor import IndexCursor
from celery_workhorse.broker.subscription import LoopOwner, Subscription
from celery_workhorse.db import claims
from celery_workhorse.db.claims import Claimed, LimitedClaim
from celery_workhorse.db.connection import Row, Statement
from celery_workhorse.db.needs import Need

# After a claim or a sweep has found a limit's key locked by another worker.
LOCKED_SECONDS = 0.005


class Peeked(NamedTuple):
    """A row of ``workhorse.peek``."""

    queue: str
    declared: bool
    ready: bool
    due_in: float | None
    awaits_ending: bool
    needing: Sequence[Any] | None
    has_limited: bool
    must_sweep: bool
    has_resumed: bool


class Source(abc.ABC):
    # The notification that announces such a message. The others are announced as "scheduled", and polled.
    hint: str | None = None

    def __init__(self, session: LoopOwner, subscription: Subscription, times: "DueTimes") -> None:
        self.subscription = subscription
        self._times = times
        self._session = session
        self._low_first = session.database.options.priority_order == "low_first"

    def mark_due(self) -> None:
        self.due_by(0.0)

    def due_by(self, moment: float) -> None:
        self._times[self] = min(self._times.get(self, math.inf), moment)

    @abc.abstractmethod
    def on_poll(self, peeked: Peeked) -> None: ...

    @abc.abstractmethod
    def statement(self, holder: str | None, limit: int) -> Statement: ...

    @abc.abstractmethod
    def on_reply(self, rows: list[Row], limit: int, seconds: float) -> list[Claimed]:
        """What was claimed, in the order of delivery. The source has not been due since the loop sent."""

    def _in_order(self, claimed: list[Claimed]) -> list[Claimed]:
        sign = 1 if self._low_first else -1
        return sorted(claimed, key=lambda row: (sign * row.priority, row.id))


# From when a claim is likely to find something, by ``time.monotonic``, in the order of the next turns.
# An idle source is not among them, so a turn costs no more with thousands of queues.
DueTimes = dict[Source, float]


class Sources:
    """Those of all the queues that a session consumes."""

    def __init__(self, session: LoopOwner) -> None:
        self._session = session
        self.by_queue: dict[str, list[Source]] = {}
        # Each has its number in the order in which they were given.
        self.subscriptions: dict[Subscription, int] = {}
        self.due_times: DueTimes = {}

    def add(self, subscription: Subscription) -> None:
        # Only a Celery worker can meet a need, hold a slot or write a task's ending.
        is_plain = subscription.no_ack or self._session.profile.tasks is None
        kinds: Sequence[type[Source]] = (Ready,) if is_plain else (AwaitingEnding, Limited, Needing, Ready)
        self.subscriptions[subscription] = next(reversed(self.subscriptions.values()), 0) + 1
        self.by_queue.setdefault(subscription.queue, []).extend(
            kind(self._session, subscription, self.due_times) for kind in kinds
        )

    def remove(self, subscription: Subscription) -> None:
        self.subscriptions.pop(subscription, None)
        for source in self.by_queue.pop(subscription.queue, ()):
            if source.subscription is subscription:
                self.due_times.pop(source, None)
            else:
                self.by_queue.setdefault(subscription.queue, []).append(source)

    def announce(self, queue: str, hint: str) -> None:
        for source in self.by_queue.get(queue, ()):
            if source.hint == hint:
                source.mark_due()

    def due(self, now: float) -> list[Source]:
        return [source for source, due_at in self.due_times.items() if due_at <= now]

    def foremost(self, due: list[Source]) -> list[Source]:
        """Those that ``queue_order_strategy`` lets take the next turn."""
        strategy = self._session.database.options.queue_order_strategy
        if strategy == "round_robin" or not due:
            return due
        rank = self.subscriptions.__getitem__ if strategy == "priority" else operator.attrgetter("queue")
        first = min((source.subscription for source in due), key=rank)
        return [source for source in due if source.subscription is first]


class Ready(Source):
    hint = "ready"

    def __init__(self, session: LoopOwner, subscription: Subscription, times: DueTimes) -> None:
        super().__init__(session, subscription, times)
        self._cursor = IndexCursor()

    def on_poll(self, peeked: Peeked) -> None:
        if peeked.has_resumed:
            # They are back in their old places, which it may have passed.
            self._cursor.rewind()
        if peeked.ready:
            self.mark_due()

    def statement(self, holder: str | None, limit: int) -> Statement:
        after = self._cursor.for_claim(time.monotonic())
        return claims.ready(holder, self.subscription.queue, limit, low_first=self._low_first, after=after)

    def on_reply(self, rows: list[Row], limit: int, seconds: float) -> list[Claimed]:
        claimed = self._in_order([Claimed(*row) for row in rows])
        last = (claimed[-1].priority, claimed[-1].id) if claimed else None
        is_full = claims.is_full(claimed, limit)
        if again_at := self._cursor.after_claim(last, is_full=is_full, seconds=seconds, now=time.monotonic()):
            self.due_by(again_at)
        return claimed


class _Backlog(NamedTuple):
    """The messages of one need and priority, from an id on, that have been blocked for so many seconds."""

    need: Need
    priority: int
    first_id: int
    seconds: float = 0


class Needing(Source):
    """Those whose need the worker meets, to run them, and those that have waited too long, to fail them."""

    def __init__(self, session: LoopOwner, subscription: Subscription, times: DueTimes) -> None:
        super().__init__(session, subscription, times)
        self._backlogs: list[_Backlog] = []
        # When another worker was last seen to meet the need of messages that have waited too long.
        self._met_at: dict[Need, float] = {}

    def on_poll(self, peeked: Peeked) -> None:
        profile, now = self._session.profile, time.monotonic()
        self._met_at = {need: at for need, at in self._met_at.items() if now - at < profile.defer_seconds}
        self._backlogs = []
        for reason, value, priority, first_id, is_met in peeked.needing or ():
            need = Need(reason, tuple(value))
            if need.is_among(profile.needs_met):
                self._backlogs.append(_Backlog(need, priority, first_id))
            elif is_met:
                # So that its restart, in the middle of a long backlog, does not fail the rest.
                self._met_at[need] = now
            elif is_met is False and need not in self._met_at:
                self._backlogs.append(_Backlog(need, priority, first_id, profile.defer_seconds))
        self._backlogs.sort(
            key=lambda one: (one.priority if self._low_first else -one.priority, one.first_id)
        )
        if self._backlogs:
            self.mark_due()
        else:
            self._times.pop(self, None)

    def statement(self, holder: str | None, limit: int) -> Statement:
        return claims.needing(holder, self.subscription.queue, limit, *self._backlogs[0])

    def on_reply(self, rows: list[Row], limit: int, seconds: float) -> list[Claimed]:
        claimed = self._in_order([Claimed(*row) for row in rows])
        if claims.is_full(claimed, limit):
            self._backlogs[0] = self._backlogs[0]._replace(first_id=claimed[-1].id + 1)
        else:
            del self._backlogs[0]
        if self._backlogs:
            self.mark_due()
        return claimed


class Limited(Source):
    """Those with limits. The claim takes their slots, and first sweeps those that have become free."""

    hint = "limited"

    def on_poll(self, peeked: Peeked) -> None:
        if peeked.has_limited:
            self.mark_due()
        if peeked.must_sweep and self._session.lease:
            self._session.lease.sweeps.add()

    def statement(self, holder: str | None, limit: int) -> Statement:
        queue, wake = self.subscription.queue, self._session.database.options.notify
        return claims.limited(holder, queue, limit, low_first=self._low_first, wake=wake)

    def on_reply(self, rows: list[Row], limit: int, seconds: float) -> list[Claimed]:
        reply = LimitedClaim.read(rows)
        if reply.sweep_again and self._session.lease:
            self._session.lease.sweeps.add(LOCKED_SECONDS)
        if reply.claim_again:
            self.due_by(0.0 if reply.claimed else time.monotonic() + LOCKED_SECONDS)
        return self._in_order(reply.claimed)


class AwaitingEnding(Source):
    """Those that are blocked only until a worker writes their ending. Their functions are not run."""

    def on_poll(self, peeked: Peeked) -> None:
        if peeked.awaits_ending:
            self.mark_due()

    def statement(self, holder: str | None, limit: int) -> Statement:
        has_room = self.subscription.channel.room >= limit
        return claims.awaiting_ending(holder, self.subscription.queue, limit, has_room=has_room)

    def on_reply(self, rows: list[Row], limit: int, seconds: float) -> list[Claimed]:
        if rows:
            self.mark_due()
        return self._in_order([Claimed(*row) for row in rows])
