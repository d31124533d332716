"""Consuming: one connection, one transaction in flight, and no call that waits for its reply.

Each turn writes the endings that have gathered, and claims from the next source that is due, up to the
prefetch. Between turns a poll finds out which sources are due.
"""

import functools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.poison_messages import PoisonMessageIsolation
from celery_workhorse.broker.polling import Polling
from celery_workhorse.broker.sources import LOCKED_SECONDS, AwaitingEnding, Limited, Source, Sources
from celery_workhorse.broker.subscription import LoopOwner, Subscription
from celery_workhorse.db import claims
from celery_workhorse.db.connection import Row, Statement, wait_for_sockets
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.pauses import PAUSED

# The most that one claim takes, however large the prefetch: it bounds the loop's pause and the reply's size.
CLAIM_LIMIT = 256

# The ending of a blocked message is a statement of its own, during which the loop stands still.
_AWAITING_LIMIT = 20

# While a worker has enough in reserve, endings and claims wait this long for others to share a turn.
# The ending of an early-ack task never waits.
_LINGER_SECONDS = 0.01

# Nothing announces the end of a task from an earlier lease, which a suspected poison message waits for.
_ISOLATION_SECONDS = 0.1


class _Step(NamedTuple):
    statement: Statement
    # It gets the rows, and the seconds that the server has taken.
    on_reply: Callable[[list[Row], float], object] = lambda *_: None


class ClaimLoop:
    """A driver calls ``pump``, waits until ``wake_at`` at most, and calls ``read`` if ``fd`` is ready."""

    def __init__(self, session: LoopOwner) -> None:
        self._session = session
        options = session.database.options
        self._sources = Sources(session)
        self._polling = Polling(session, self._sources)
        self._isolation = PoisonMessageIsolation(options.max_deliveries, options.lease_seconds)
        self._in_flight: list[_Step] = []
        self._sent_at = self._reply_by = self._pumped_at = 0.0
        self._linger_until = math.inf
        # Claimed, and not yet delivered.
        self.arrived: deque[tuple[Subscription, Message]] = deque()
        # Any thread may set this, to make Celery connect again before the worker claims more.
        self.failure: ConnectionLost | None = None
        self._connection = session.database.connect()

    @property
    def subscriptions(self) -> list[Subscription]:
        return list(self._sources.subscriptions)

    @property
    def fd(self) -> int:
        return self._connection.fd

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def wake_at(self) -> float:
        if self.is_busy:
            return min(self._reply_by, time.monotonic() + self._session.database.options.poll_seconds)
        times = list(self._sources.due_times.values())
        if lease := self._session.lease:
            times.append(lease.sweeps.due_at)
        if self._isolation.is_active:
            times.append(time.monotonic() + _ISOLATION_SECONDS)
        # A source that was due at the last pump waits for room in the prefetch, and an ack announces that.
        return min(self._polling.due_at, self._linger_until, *(at for at in times if at > self._pumped_at))

    def add(self, subscription: Subscription) -> None:
        self._await_reply()
        self._sources.add(subscription)
        self._polling.listen(self._connection, subscription.queue)

    def remove(self, subscription: Subscription) -> None:
        """Hands back what was claimed for it and not yet delivered."""
        try:
            self._await_reply()
        finally:
            self._sources.remove(subscription)
            undelivered = [message for origin, message in self.arrived if origin is subscription]
            self.arrived = deque(pair for pair in self.arrived if pair[0] is not subscription)
            subscription.channel.hand_back([*undelivered, *self._isolation.remove(subscription)])
        if self._sources.subscriptions:
            self._polling.listen(self._connection, subscription.queue)

    def close(self, after_wait: Callable[[Callable[[], None]], None]) -> None:
        after_wait(self._connection.close)

    def pump(self) -> None:
        """Start the next poll or turn, if one is due."""
        now = self._pumped_at = time.monotonic()
        lease = self._session.lease
        if self.failure is not None:
            raise self.failure
        if lease and not lease.is_valid(now):
            raise ConnectionLost("The lease ran out, so other workers may have taken this one's claims.")
        if self.is_busy and now >= self._reply_by:
            # The loop may have been the slow one.
            if not wait_for_sockets((self.fd,), (), 0):
                raise self._connection.timed_out()
            self.read()
        # What has arrived may fill the worker's processes.
        if self.is_busy or self.arrived:
            return
        if lease and (suspect := self._isolation.next_to_run(lease, self._session.profile, now)):
            self.arrived.append(suspect)
        elif poll := self._polling.statement(now):
            self._send([_Step(poll, self._polling.on_reply)])
        else:
            self._take_turn(lease, now)

    def read(self) -> None:
        """Take in a reply and notifications. What was claimed waits in ``arrived``."""
        self._receive(self._connection.receive)
        # A large reply may take longer than the deadline, so that counts from its latest bytes.
        self._reply_by = time.monotonic() + self._connection.deadline

    def deliver_one(self) -> None:
        subscription, message = self.arrived.popleft()
        subscription.callback(message)

    def _take_turn(self, lease: Lease | None, now: float) -> None:
        must_sweep = lease is not None and lease.sweeps.due_at <= now
        if lease and must_sweep:
            # The claim that sweeps can then take what has been waiting for those slots.
            for queue in lease.sweeps.queues.copy():
                self._sources.announce(queue, "limited")
        source, limit = self._next_source(now)
        has_work = source is not None or must_sweep or (lease and lease.endings.has_unsent)
        may_linger = has_work and lease and self._may_linger(lease, source)
        until = min(self._linger_until, now + _LINGER_SECONDS) if may_linger else now
        if lease and now < until:
            self._linger_until = until
            if lease.endings.is_urgent and (written := lease.endings.take_unsent(self._connection.encoding)):
                self._send([_Step(*written)])
            return
        self._linger_until = math.inf
        if not has_work:
            return
        written = lease.endings.take_unsent(self._connection.encoding) if lease else None
        steps = [_Step(*written) if written else _Step(claims.SKIP_DISK_WAIT)]
        if lease and must_sweep:
            lease.sweeps.take_due(now)
            if not isinstance(source, Limited):
                sweep = claims.limited(None, None, 0, wake=lease.database.options.notify)
                steps.append(_Step(sweep, functools.partial(_on_sweep, lease)))
        if source is not None:
            holder = None if source.subscription.no_ack or lease is None else lease.id
            steps.append(
                _Step(source.statement(holder, limit), functools.partial(self._on_claim, source, limit))
            )
            del self._sources.due_times[source]
        self._send(steps)

    def _next_source(self, now: float) -> tuple[Source | None, int]:
        """The source whose turn it is, and how many messages may be claimed from it."""
        due = self._sources.due(now)
        for source in due:
            # Remote control first, so that a task does not overtake the revoke that was sent before it.
            if source.subscription.no_ack and source.subscription.queue.endswith(".pidbox"):
                return source, source.subscription.limit
        for source in due:
            # They take no place in the pool, so a busy worker writes their endings too.
            if isinstance(source, AwaitingEnding):
                room = source.subscription.channel.room
                return source, room if 0 < room < _AWAITING_LIMIT else _AWAITING_LIMIT
        most = 0 if self._isolation.stops_claims(now) else CLAIM_LIMIT
        foremost = self._sources.foremost([source for source in due if not source.subscription.no_ack])
        if self._session.lease and any(isinstance(source, Limited) for source in foremost):
            # A task with limits is not prefetched, since it would hold its slots while other workers are
            # idle. While one waits nothing else is either, or no process would ever be free for it.
            most = min(most, self._session.profile.free_processes(len(self._session.lease.held)))
        has_turn = set(foremost)
        for source in due:
            subscription, channel = source.subscription, source.subscription.channel
            if subscription.no_ack:
                return source, subscription.limit
            if source in has_turn and min(most, channel.room) > 0:
                rivals = {one.subscription for one in foremost if one.subscription.channel is channel}
                share = math.ceil((channel.prefetch_count or CLAIM_LIMIT) / len(rivals))
                return source, min(most, channel.room, share, subscription.limit)
        return None, 0

    def _may_linger(self, lease: Lease, source: Source | None) -> bool:
        """Whether each process has a task, and more than half of the prefetch is still there."""
        concurrency = self._session.profile.concurrency
        if concurrency is None or len(lease.held) <= concurrency:
            return False
        if source is None:
            return True
        channel = source.subscription.channel
        if source.subscription.no_ack or isinstance(source, AwaitingEnding):
            return False
        # A task with early ack has left the prefetch while it runs, and is still held.
        return len(lease.held) + len(channel.unacked) > channel.prefetch_count

    def _on_claim(self, source: Source, limit: int, rows: list[Row], seconds: float) -> None:
        subscription = source.subscription
        for row in source.on_reply(rows, limit, seconds):
            if row.blocked_on == PAUSED:
                # The poll tells when the pause ends, which it may have done already.
                self._polling.look_soon(subscription.queue)
            message = self._session.admit(
                subscription.channel, subscription.queue, row, subscription.no_ack, subscription.tag
            )
            if message and not self._isolation.holds_back(subscription, message, time.monotonic()):
                self.arrived.append((subscription, message))

    def _send(self, steps: list[_Step]) -> None:
        self._connection.send([step.statement for step in steps], prepare=True)
        self._in_flight, self._sent_at = steps, time.monotonic()
        self._reply_by = self._sent_at + self._connection.deadline

    def _await_reply(self) -> None:
        if self.is_busy:
            self._receive(self._connection.wait)

    def _receive(self, receive: Callable[[], list[list[Row]] | None]) -> None:
        try:
            replies = receive()
        except StatementError as error:
            if not error.is_transient:
                # Celery then logs it and starts over, where any other error would end the worker.
                raise ConnectionLost(f"PostgreSQL refused to deliver messages: {error}") from None
            # The turn's endings are overdue now, so the background thread writes them.
            self._in_flight, replies = [], None
            self._polling.poll_all()
        if replies is not None and self._in_flight:
            steps, self._in_flight, seconds = self._in_flight, [], time.monotonic() - self._sent_at
            for step, rows in zip(steps, replies[-len(steps) :], strict=True):
                step.on_reply(rows, seconds)
        self._polling.take_hints(self._connection.notifications())


def _on_sweep(lease: Lease, rows: list[Row], _seconds: float) -> None:
    if claims.LimitedClaim.read(rows).sweep_again:
        lease.sweeps.add(LOCKED_SECONDS)
