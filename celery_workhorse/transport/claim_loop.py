"""Consuming: one connection, one statement in flight, and no call that waits for its reply."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from celery_workhorse.store import claims, endings, limits
from celery_workhorse.store.claims import CLAIM_BYTES, Claimed, Wanted
from celery_workhorse.store.connection import Row, wait_for_sockets
from celery_workhorse.store.database import Database
from celery_workhorse.store.endings import EncodedEnding
from celery_workhorse.store.errors import ConnectionLost, StatementError
from celery_workhorse.store.needs import Needing
from celery_workhorse.transport.crowding import Crowding
from celery_workhorse.transport.dead_entries import Pace
from celery_workhorse.transport.lease import Lease
from celery_workhorse.transport.message import Message
from celery_workhorse.transport.poison_messages import PoisonMessageIsolation
from celery_workhorse.transport.starts import Sent
from celery_workhorse.transport.subscription import ConsumingChannel, Subscription
from celery_workhorse.transport.worker_profile import WorkerProfile

# The most that one claim takes, however large the prefetch: it bounds the loop's pause and the reply's size.
CLAIM_LIMIT = 256

# Each ending of a blocked row is a statement of its own, during which the loop stands still.
_BLOCKED_LIMIT = 20

# Publishers that stayed quiet behind a coalesced hint commit soon after it. Look again at these gaps.
_FOLLOW_UP_SECONDS = (0.01, 0.04, 0.16, 0.64)

_SHORTEST_POLL_SECONDS = 0.005

# While a worker has enough in reserve, endings and claims wait this long for others to share a statement.
_LINGER_SECONDS = 0.01

_ISOLATION_SECONDS = 0.1

# After a claim or a sweep has found a limit's key locked by another worker.
_LOCKED_SECONDS = 0.005


class LoopOwner(Protocol):
    """What the loop needs of its session."""

    database: Database
    profile: WorkerProfile
    lease: Lease | None

    def redeclare(self, queue: str) -> None: ...

    def admit(
        self, channel: ConsumingChannel, queue: str, row: Claimed, no_ack: bool, tag: str
    ) -> Message | None: ...


class ClaimLoop:
    """A driver calls ``pump``, waits until ``wake_at`` at most, and calls ``read`` if ``fd`` is ready."""

    def __init__(self, session: LoopOwner) -> None:
        self._session = session
        self._options = session.database.options
        self._low_first = self._options.priority_order == "low_first"
        self.sources: deque[Subscription] = deque()
        self.arrived: deque[tuple[Subscription, Message]] = deque()
        self._isolation = PoisonMessageIsolation(self._options.max_deliveries, self._options.lease_seconds)
        self._queues_by_channel: dict[str, str] = {}
        self._follow_ups: deque[float] = deque()
        self._peek_at = self._turn_at = self._pumped_at = 0.0
        self._must_sweep = False
        self._linger_until: float | None = None
        self._on_reply: Callable[[list[Row]], None] | None = None
        self._sent_at = self._reply_by = 0.0
        self._peek_pace = Pace()
        self._crowding = Crowding(self._options, time.monotonic())
        self._starts_in_flight = Sent({}, [])
        self._connection = session.database.connect()
        self.fd = self._connection.fd

    @property
    def is_busy(self) -> bool:
        return self._on_reply is not None

    @property
    def wake_at(self) -> float:
        if self.is_busy:
            return min(self._reply_by, time.monotonic() + self._options.poll_seconds)
        if self._crowding.rests_until > self._pumped_at:
            return self._crowding.rests_until
        if self._isolation.is_active:
            # Nothing announces the end of a task from an earlier lease.
            return min(self._peek_at, time.monotonic() + _ISOLATION_SECONDS)
        wake_at = min(self._peek_at, self._linger_until or math.inf)
        if lease := self._session.lease:
            wake_at = min(wake_at, lease.starts.wake_at)
            if lease.slots.in_use:
                # A time that had come at the last turn is waiting for a free process.
                later = (source.limited_at for source in self.sources if source.limited_at > self._turn_at)
                wake_at = min(wake_at, lease.slots.wake_at, *later)
        return wake_at

    def add(self, source: Subscription) -> None:
        self.sources.append(source)
        self._listen()

    def remove(self, source: Subscription) -> None:
        """Hands back what was claimed for it and not yet delivered."""
        try:
            self._finish()
        finally:
            self.sources.remove(source)
            undelivered = [message for origin, message in self.arrived if origin is source]
            self.arrived = deque(pair for pair in self.arrived if pair[0] is not source)
            for message in self._isolation.waiting.copy():
                if message.delivery_info["consumer_tag"] == source.tag:
                    self._isolation.waiting.remove(message)
                    undelivered.append(message)
            source.channel.hand_back(undelivered)
        if self.sources:
            self._listen()

    def close(self) -> None:
        self._connection.close()

    def pump(self) -> None:
        """Start the next statement, if one is due."""
        now = self._pumped_at = time.monotonic()
        lease = self._session.lease
        if lease and not lease.is_valid(now):
            raise ConnectionLost("The lease ran out, so other workers may have taken this one's claims.")
        if self.is_busy and now >= self._reply_by:
            # The loop may have been the slow one.
            if not wait_for_sockets((self.fd,), (), 0):
                raise self._connection.timed_out()
            self.read()
        if lease and self._isolation.is_active and not (self.is_busy or self.arrived):
            self._run_alone(self._isolation.next_to_run(lease, self._session.profile, now))
        if self.is_busy or self.arrived or now < self._crowding.rests_until:
            return
        if self._peek_at <= now < self._peek_pace.next_at:
            self._put_off_peek(now)
        if now >= self._crowding.count_at and (shared := self._listened_to()):
            # So that a statement that fails is not sent again at once.
            self._on_counts([])
            self._send(claims.COUNT_CONSUMERS, [shared], self._on_counts)
        elif now >= self._peek_at:
            self._send(claims.PEEK, [self._queues(), self._session.profile.defer_seconds], self._on_peek)
        else:
            self._finish_and_claim(now)

    def read(self) -> None:
        """Take in a reply and notifications. What was claimed waits in ``arrived``."""
        self._take(self._connection.receive)
        # A large reply may take longer than the deadline, so that counts from its latest bytes.
        self._reply_by = time.monotonic() + self._connection.deadline

    def _finish(self) -> None:
        if self.is_busy:
            self._take(self._connection.wait)

    def _take(self, receive: Callable[[], list[Row] | None]) -> None:
        try:
            rows = receive()
        except StatementError as error:
            if not error.is_transient:
                # Celery then logs it and starts over, where any other error would end the worker.
                raise ConnectionLost(f"PostgreSQL refused to deliver messages: {error}") from None
            # The statement's endings are overdue now, so the background thread writes them.
            if self._session.lease:
                self._session.lease.starts.send_again(self._starts_in_flight)
            self._on_reply, self._starts_in_flight, self._peek_at, rows = None, Sent({}, []), 0.0, None
        if rows is not None and self._on_reply:
            on_reply, self._on_reply = self._on_reply, None
            on_reply(rows)
        self._take_hints()

    def _send(self, statement: str, params: list[object], on_reply: Callable[[list[Row]], None]) -> None:
        self._connection.send(statement, params, prepare=True)
        self._on_reply = on_reply
        self._sent_at = time.monotonic()
        self._reply_by = self._sent_at + self._connection.deadline

    def _queues(self) -> list[str]:
        return list({source.queue for source in self.sources})

    def _listened_to(self) -> list[str]:
        """The queues of tasks, if their notifications arrive. Those of remote control are not shared."""
        return [source.queue for source in self.sources if self._queues_by_channel and not source.no_ack]

    def _listen(self) -> None:
        self._finish()
        if self._options.notify and self._connection.direct:
            rows = self._connection.run(claims.LISTEN, self._queues())
            self._queues_by_channel = {channel: queue for queue, channel in rows}
        self._peek_at = 0.0

    def _take_hints(self) -> None:
        for channel, hint in self._connection.notifications():
            queue = self._queues_by_channel.get(channel)
            if look_at := self._crowding.later_look(queue, time.monotonic()):
                self._peek_at = min(self._peek_at, look_at)
                continue
            if hint.startswith("ready"):
                self._mark_ready(queue)
            elif hint.startswith("limited"):
                self._mark_limited(queue)
            if hint not in ("ready", "limited"):
                self._peek_at = min(self._peek_at, time.monotonic() + _FOLLOW_UP_SECONDS[0])
                if hint.endswith("coalesced"):
                    self._follow_ups = deque(_FOLLOW_UP_SECONDS[1:])

    def _mark_ready(self, queue: str | None) -> None:
        for source in self.sources:
            if source.queue == queue:
                source.ready = True

    def _mark_limited(self, queue: str | None) -> None:
        if (lease := self._session.lease) and self._session.profile.count_processes:
            lease.slots.in_use = True
            for source in self.sources:
                if source.queue == queue and not source.no_ack:
                    source.limited_at = 0.0

    def _on_counts(self, rows: list[Row]) -> None:
        self._crowding.note_counts(rows, time.monotonic())
        for source in self.sources:
            source.floor.pace.stretch = self._crowding.stretch(source.queue)

    def _put_off_peek(self, now: float) -> None:
        """A claim finds what is new as well as the poll would, and does not begin at the head."""
        for source in self.sources:
            source.ready = True
        self._peek_at = self._peek_pace.next_at
        if self._follow_ups:
            self._peek_at = min(self._peek_at, now + self._follow_ups.popleft())

    def _on_peek(self, rows: list[Row]) -> None:
        now = time.monotonic()
        self._peek_pace.note(now - self._sent_at, now)
        pause = self._crowding.poll_seconds(self._listened_to())
        if self._follow_ups:
            pause = min(pause, self._follow_ups.popleft())
        for queue, declared, ready, due_in, awaits_ending, needing, has_limited, must_sweep in rows:
            if not declared:
                self._session.redeclare(queue)
            if ready:
                self._mark_ready(queue)
            if has_limited:
                self._mark_limited(queue)
            if must_sweep and self._session.lease:
                self._session.lease.slots.sweep_soon()
            if awaits_ending and self._session.profile.on_blocked:
                for source in self.sources:
                    source.awaits_ending |= source.queue == queue and not source.no_ack
            for source in self.sources:
                if source.queue == queue and not source.no_ack:
                    source.blocked.update(needing or (), self._session.profile, low_first=self._low_first)
            if due_in is not None:
                pause = min(pause, due_in)
        self._peek_at = now + max(pause, _SHORTEST_POLL_SECONDS)

    def _finish_and_claim(self, now: float) -> None:
        lease = self._session.lease
        if lease:
            lease.starts.withdraw_overdue(now)
            if lease.slots.in_use:
                self._see_to_slots(lease, now)
        source, limit = self._next_source(now)
        if source is None and not (lease and (lease.unsent or lease.starts.is_due or self._must_sweep)):
            self._linger_until = None
            return
        urgent = source is not None and (source.no_ack or source.awaits_ending)
        if lease and not (urgent or lease.starts.is_due) and self._has_reserve(len(lease.held), source):
            self._linger_until = self._linger_until or now + _LINGER_SECONDS
            if now < self._linger_until:
                return
        self._linger_until = None
        wanted, needing = (Wanted(), None) if source is None else self._wanted(source, limit, now)
        is_limited = source is not None and source.last_claimed_limited and not wanted.blocked
        to_claim: tuple[object, ...]
        if needing is not None:
            statement, to_claim = claims.CLAIM_NEEDING, (*Wanted(), *wanted[:4], *needing)
        elif is_limited or self._must_sweep:
            ready, limited = (Wanted(), wanted) if is_limited else (wanted, Wanted())
            statement, to_claim, self._must_sweep = claims.CLAIM_LIMITED, (*ready, *limited.limited), False
        else:
            statement, to_claim = claims.CLAIM, wanted
        ended = lease.take_unsent() if lease else []
        self._starts_in_flight = lease.starts.take() if lease else Sent({}, [])
        self._send(
            statement,
            [
                lease and lease.id,
                lease and lease.hostname,
                *(endings.statement_arguments(ended, self._connection.encoding) if ended else [None] * 4),
                "coalesced" if self._options.notify else None,
                *self._starts_in_flight.arguments,
                *to_claim,
            ],
            lambda rows: self._on_turn(ended, source, wanted, rows),
        )

    def _see_to_slots(self, lease: Lease, now: float) -> None:
        self._turn_at = now
        lease.slots.hand_back_overdue(now)
        if lease.slots.take_due(now):
            self._must_sweep = True
            # The statement that sweeps can then claim what has been waiting for those slots.
            for queue in lease.slots.queues:
                self._mark_limited(queue)

    def _wanted(self, source: Subscription, limit: int, now: float) -> tuple[Wanted, Needing | None]:
        lease = self._session.lease
        claimant = None if source.no_ack or lease is None else lease.id
        if source.awaits_ending:
            source.awaits_ending = False
            return Wanted(claimant, source.queue, limit, blocked=True), None
        # To the back, so that every queue gets its turn.
        self.sources.remove(source)
        self.sources.append(source)
        source.last_claimed_limited = source.limited_at <= now and not (
            source.last_claimed_limited and (source.ready or source.blocked.to_claim)
        )
        if source.last_claimed_limited:
            assert lease is not None
            source.limited_at = math.inf
            names, _ = lease.starts.with_claim(limit, limit)
            return Wanted(claimant, source.queue, limit, low_first=self._low_first, start_tasks=names), None
        source.last_claimed_blocked = bool(source.blocked.to_claim) and not (
            source.ready and source.last_claimed_blocked
        )
        if source.last_claimed_blocked:
            return Wanted(claimant, source.queue, limit), source.blocked.to_claim[0]
        source.ready = False
        floor = source.floor.for_claim(now)
        wanted = Wanted(claimant, source.queue, limit, CLAIM_BYTES, self._low_first, *floor)
        profile = self._session.profile
        if claimant and lease and profile.concurrency:
            names, count = lease.starts.with_claim(limit, profile.concurrency - profile.count_unfinished())
            wanted = wanted._replace(start_tasks=names, start_count=count)
        return wanted, None

    def _on_turn(
        self, ended: list[EncodedEnding], source: Subscription | None, wanted: Wanted, rows: list[Row]
    ) -> None:
        now = time.monotonic()
        self._crowding.note_statement(now - self._sent_at, now)
        verdicts = {row[0]: row[1] for row in rows if row[1] not in claims.CLAIMED}
        starts, self._starts_in_flight = self._starts_in_flight, Sent({}, [])
        if lease := self._session.lease:
            lease.confirm(ended, verdicts)
            lease.starts.confirm(starts, verdicts)
        claimed = [Claimed(*row) for row in rows if row[1] in claims.CLAIMED]
        if lease and verdicts:
            again, retry_at = {row[1] for row in rows}, now + _LOCKED_SECONDS
            if limits.SWEEP_AGAIN in again:
                lease.slots.sweep_at = min(lease.slots.sweep_at, retry_at)
            if limits.CLAIM_AGAIN in again and source is not None:
                source.limited_at = min(source.limited_at, 0.0 if claimed else retry_at)
        if source is not None:
            self._on_claim(source, wanted, claimed)

    def _has_reserve(self, held: int, source: Subscription | None) -> bool:
        concurrency = self._session.profile.concurrency
        if concurrency is None:
            return False
        return held > concurrency and (source is None or 2 * held > source.channel.prefetch_count)

    def _next_source(self, now: float) -> tuple[Subscription | None, int]:
        ready = [
            source
            for source in self.sources
            if source.ready or source.blocked.to_claim or source.limited_at <= now
        ]
        for source in ready:
            # Remote control first, so that a task does not overtake the revoke that was sent before it.
            if source.no_ack and source.queue.endswith(".pidbox"):
                return source, source.limit
        for source in self.sources:
            # They take no place in the pool, so a busy worker writes their endings too.
            if source.awaits_ending:
                return source, _BLOCKED_LIMIT
        most = self._most_to_claim(ready, now)
        for source in ready:
            if source.no_ack:
                return source, source.limit
            channel = source.channel
            if channel.room > 0 and most > 0 and not self._isolation.stops_claims(now):
                rivals = sum(other.channel is channel for other in ready)
                share = -(-(channel.prefetch_count or CLAIM_LIMIT) // rivals)
                return source, min(channel.room, share, source.limit, most)
        return None, 0

    def _most_to_claim(self, ready: list[Subscription], now: float) -> int:
        """A task with limits is not prefetched, since it would hold its slots while other workers are idle.

        While one waits, nothing else is either, or else no process would ever be free for it.
        """
        lease, profile = self._session.lease, self._session.profile
        if not (lease and lease.slots.in_use and profile.count_processes) or lease.starts.is_in_short_run(
            now
        ):
            return CLAIM_LIMIT
        if all(source.limited_at > now for source in ready):
            return CLAIM_LIMIT
        # Each count can be too high: one by what Celery holds back itself, and one by what has just ended.
        return profile.count_processes() - min(len(lease.held), profile.count_unfinished())

    def _on_claim(self, source: Subscription, wanted: Wanted, rows: list[Claimed]) -> None:
        sign = 1 if self._low_first else -1
        claimed = sorted(rows, key=lambda row: (sign * row.priority, row.id))
        is_full = len(claimed) == wanted.limit or sum(len(row.body) for row in claimed) >= wanted.max_bytes
        if wanted.blocked:
            source.awaits_ending = bool(claimed)
        elif source.last_claimed_limited:
            pass
        elif source.last_claimed_blocked:
            source.blocked.advance(claimed[-1].id if is_full else None)
        else:
            last, now = (claimed[-1].priority, claimed[-1].id) if claimed else None, time.monotonic()
            if source.floor.after_claim(last, is_full=is_full, seconds=now - self._sent_at, now=now):
                source.ready = True
            elif source.floor.pace.is_slow and wanted.skip_id:
                # For what may have come back ahead of the floor.
                self._peek_at = min(self._peek_at, source.floor.pace.next_at)
        for row in claimed:
            message = self._session.admit(source.channel, source.queue, row, source.no_ack, source.tag)
            if message and not (message.lease and self._isolation.admits(message, time.monotonic())):
                self.arrived.append((source, message))

    def _run_alone(self, message: Message | None) -> None:
        if message is not None:
            tag = message.delivery_info["consumer_tag"]
            self.arrived.extend((source, message) for source in self.sources if source.tag == tag)

    def deliver_one(self) -> None:
        source, message = self.arrived.popleft()
        source.callback(message)
