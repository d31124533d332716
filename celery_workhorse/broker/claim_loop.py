"""Consuming: one connection, one statement in flight, and no call that waits for its reply."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from celery_workhorse.broker.crowding import Crowding
from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.poison_messages import PoisonMessageIsolation
from celery_workhorse.broker.polling import Polling
from celery_workhorse.broker.read_ahead import ReadAhead
from celery_workhorse.broker.starts import Sent
from celery_workhorse.broker.subscription import ConsumingChannel, LoopOwner, Subscription
from celery_workhorse.db import claims, endings, limits
from celery_workhorse.db.claims import CLAIM_BYTES, Claimed, Wanted
from celery_workhorse.db.connection import Row, wait_for_sockets
from celery_workhorse.db.endings import EncodedEnding
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.needs import Needing

# The most that one claim takes, however large the prefetch: it bounds the loop's pause and the reply's size.
CLAIM_LIMIT = 256

# Each ending of a blocked row is a statement of its own, during which the loop stands still.
_BLOCKED_LIMIT = 20

# While a worker has enough in reserve, endings and claims wait this long for others to share a statement.
_LINGER_SECONDS = 0.01

_ISOLATION_SECONDS = 0.1

# After a claim or a sweep has found a limit's key locked by another worker.
_LOCKED_SECONDS = 0.005

# So many bytes of a body cost a claim about as much time as another message does.
_BYTES_LIKE_A_ROW = 16 * 1024


class ClaimLoop:
    """A driver calls ``pump``, waits until ``wake_at`` at most, and calls ``read`` if ``fd`` is ready."""

    def __init__(self, session: LoopOwner) -> None:
        self._session = session
        self._options = session.database.options
        self._low_first = self._options.priority_order == "low_first"
        self.sources: deque[Subscription] = deque()
        self.arrived: deque[tuple[Subscription, Message]] = deque()
        self._isolation = PoisonMessageIsolation(self._options.max_deliveries, self._options.lease_seconds)
        self._ahead = ReadAhead()
        self._turn_at = self._pumped_at = 0.0
        self._must_sweep = False
        self._linger_until: float | None = None
        self._on_reply: Callable[[list[Row]], None] | None = None
        self._sent_at = self._reply_by = self._delivered_at = 0.0
        self._crowding = Crowding(self._options, time.monotonic())
        self._polling = Polling(session, self.sources, self._crowding)
        self._starts_in_flight = Sent({}, [])
        self._connection = session.database.connect()

    @property
    def fd(self) -> int:
        return self._connection.fd

    @property
    def is_busy(self) -> bool:
        return self._on_reply is not None

    @property
    def wake_at(self) -> float:
        if self.is_busy:
            return min(self._reply_by, time.monotonic() + self._options.poll_seconds)
        if self._isolation.is_active:
            # Nothing announces the end of a task from an earlier lease.
            return min(self._polling.peek_at, time.monotonic() + _ISOLATION_SECONDS)
        wake_at = min(self._polling.peek_at, self._linger_until or math.inf)
        if self._crowding.rests_until > self._pumped_at:
            wake_at = min(wake_at, self._crowding.rests_until)
        if lease := self._session.lease:
            wake_at = min(wake_at, lease.starts.wake_at, self._ahead.wake_at)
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
            self._hand_back_ahead()
        if self.sources:
            self._listen()

    def close(self, after_wait: Callable[[Callable[[], None]], None]) -> None:
        if self._session.lease:
            self._ahead.drop(self._session.lease)
        after_wait(self._connection.close)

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
        if self._ahead.waiting:
            self._admit(self._ahead.take(self._session.profile))
        if lease and self._isolation.is_active and not (self.is_busy or self.arrived):
            self._run_alone(self._isolation.next_to_run(lease, self._session.profile, now))
        if self.is_busy:
            return
        # What has arrived may need a mark, or fill the processes. In a run of short tasks neither matters,
        # and the server can work while Celery takes it in.
        if self.arrived and (self._isolation.is_active or not (lease and lease.starts.is_in_short_run(now))):
            return
        if statement := self._polling.due_statement(now):
            self._send(*statement)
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
            self._on_reply, self._starts_in_flight, rows = None, Sent({}, []), None
            self._polling.look_by(0.0)
        if rows is not None and self._on_reply:
            on_reply, self._on_reply = self._on_reply, None
            on_reply(rows)
        self._polling.take_hints(self._connection.notifications())

    def _send(self, statement: str, params: list[object], on_reply: Callable[[list[Row]], None]) -> None:
        self._connection.send(statement, params, prepare=True)
        self._on_reply = on_reply
        self._sent_at = time.monotonic()
        self._reply_by = self._sent_at + self._connection.deadline

    def _listen(self) -> None:
        self._finish()
        self._polling.listen(self._connection)

    def _finish_and_claim(self, now: float) -> None:
        lease = self._session.lease
        if lease:
            lease.starts.withdraw_overdue(now)
            if self._ahead.wake_at <= now:
                self._hand_back_ahead()
            if lease.slots.in_use:
                self._see_to_slots(lease, now)
        source, limit = self._next_source(now)
        if source is None and not (lease and (lease.unsent or lease.starts.is_due or self._must_sweep)):
            self._linger_until = None
            return
        urgent = source is not None and (source.no_ack or source.awaits_ending)
        if lease and not (urgent or lease.starts.is_due) and self._has_reserve(lease, source, now):
            self._linger_until = self._linger_until or now + _LINGER_SECONDS
            if now < self._linger_until:
                return
        self._linger_until = None
        wanted, needing = (Wanted(), None) if source is None else self._wanted(source, limit, now)
        is_ahead = source is not None and not urgent and limit > self._ahead.room_behind(source.channel)
        if is_ahead:
            wanted = wanted._replace(start_tasks=None, start_count=0)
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
            lambda rows: self._on_turn(ended, source, wanted, is_ahead, rows),
        )

    def _see_to_slots(self, lease: Lease, now: float) -> None:
        self._turn_at = now
        lease.slots.hand_back_overdue(now)
        if lease.slots.take_due(now):
            self._must_sweep = True
            # The statement that sweeps can then claim what has been waiting for those slots.
            for queue in lease.slots.queues:
                self._polling.mark_limited(queue)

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
        self,
        ended: list[EncodedEnding],
        source: Subscription | None,
        wanted: Wanted,
        is_ahead: bool,
        rows: list[Row],
    ) -> None:
        now = time.monotonic()
        verdicts = {row[0]: row[1] for row in rows if row[1] not in claims.CLAIMED}
        starts, self._starts_in_flight = self._starts_in_flight, Sent({}, [])
        if lease := self._session.lease:
            lease.confirm(ended, verdicts)
            lease.starts.confirm(starts, verdicts)
        claimed = [Claimed(*row) for row in rows if row[1] in claims.CLAIMED]
        if wanted.claimant:
            size = len(ended) + sum(1 + len(row.body) // _BYTES_LIKE_A_ROW for row in claimed)
            durable = any(ending.durable for ending in ended) or any(row.taken_in for row in claimed)
            durable = durable or bool(starts.to_mark or wanted.start_count)
            waited = self._waited(now)
            self._crowding.note_claim(now - self._sent_at, now, size=size, durable=durable, waited=waited)
        if lease and verdicts:
            again, retry_at = {row[1] for row in rows}, now + _LOCKED_SECONDS
            if limits.SWEEP_AGAIN in again:
                lease.slots.sweep_at = min(lease.slots.sweep_at, retry_at)
            if limits.CLAIM_AGAIN in again and source is not None:
                source.limited_at = min(source.limited_at, 0.0 if claimed else retry_at)
        if source is not None:
            claimed = self._on_claim(source, wanted, claimed)
            if is_ahead:
                # Handing back a poison message would clear its mark, and it would kill one more worker.
                self._ahead.add(source, [row for row in claimed if not row.isolated], now)
                claimed = [row for row in claimed if row.isolated]
            self._admit((source, row, now) for row in claimed)

    def _waited(self, now: float) -> float:
        """The time that the server has surely taken: a reply may have come while Celery took tasks in."""
        return now - max(self._sent_at, self._delivered_at)

    def _has_reserve(self, lease: Lease, source: Subscription | None, now: float) -> bool:
        concurrency = self._session.profile.concurrency
        if concurrency is None:
            return False
        held = len(lease.held) + len(self._ahead.waiting)
        if source is None or held <= concurrency:
            return held > concurrency
        # A task with early ack has left the prefetch while it runs.
        acked = len(lease.held) - len(source.channel.unacked)
        return 2 * held > self._most_held(source.channel, now) + acked

    def _most_held(self, channel: ConsumingChannel, now: float) -> int:
        if self._isolation.is_active:
            return channel.prefetch_count
        return max(channel.prefetch_count, self._session.profile.throughput.count_recent(channel, now))

    def _next_source(self, now: float) -> tuple[Subscription | None, int]:
        ready = [
            source
            for source in self.sources
            if (source.ready or source.blocked.to_claim or source.limited_at <= now)
            and not self._crowding.is_resting(source.queue, now)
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
            most_held = self._most_held(channel, now)
            room = channel.room + most_held - channel.prefetch_count - self._ahead.count(channel)
            if room > 0 and most > 0 and not self._isolation.stops_claims(now):
                rivals = sum(other.channel is channel for other in ready)
                share = -(-(most_held or CLAIM_LIMIT) // rivals)
                return source, min(room, share, source.limit, most)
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

    def _on_claim(self, source: Subscription, wanted: Wanted, rows: list[Claimed]) -> list[Claimed]:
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
            if source.floor.after_claim(last, is_full=is_full, seconds=self._waited(now), now=now):
                source.ready = True
            elif source.floor.pace.is_slow and wanted.skip_id:
                # For what may have come back ahead of the floor.
                self._polling.look_by(source.floor.pace.next_at)
        return claimed

    def _admit(self, claimed: Iterable[tuple[Subscription, Claimed, float]]) -> None:
        for source, row, claimed_at in claimed:
            message = self._session.admit(source.channel, source.queue, row, source.no_ack, source.tag)
            if message is None:
                continue
            # Its age was taken at the claim.
            message.received_at = claimed_at
            if not (message.lease and self._isolation.admits(message, time.monotonic())):
                self.arrived.append((source, message))
        if self._isolation.is_active:
            # They would share the blame if the suspect kills this worker.
            self._hand_back_ahead()

    def _hand_back_ahead(self) -> None:
        if self._ahead.waiting and self._session.lease:
            self._session.profile.throughput.reset()
            self._ahead.hand_back(self._session.lease)

    def _run_alone(self, message: Message | None) -> None:
        if message is not None:
            tag = message.delivery_info["consumer_tag"]
            self.arrived.extend((source, message) for source in self.sources if source.tag == tag)

    def deliver_one(self) -> None:
        source, message = self.arrived.popleft()
        source.callback(message)
        self._delivered_at = time.monotonic()
