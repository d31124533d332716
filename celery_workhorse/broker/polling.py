"""Finding out which queues are worth a claim: by notifications, and by a poll for what those miss."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from celery_workhorse.broker.crowding import Crowding
from celery_workhorse.broker.dead_entries import Pace
from celery_workhorse.broker.subscription import LoopOwner, Subscription
from celery_workhorse.db import claims
from celery_workhorse.db.connection import Connection, Row

# Publishers that stayed quiet behind a coalesced hint commit soon after it. Look again at these gaps.
_FOLLOW_UP_SECONDS = (0.01, 0.04, 0.16, 0.64)

_SHORTEST_POLL_SECONDS = 0.005

# Its text, its parameters, and what takes its reply.
Statement = tuple[str, list[object], Callable[[list[Row]], None]]


class Polling:
    """Notes what it finds on the claim loop's subscriptions. The loop sends its statements."""

    def __init__(self, session: LoopOwner, sources: Sequence[Subscription], crowding: Crowding) -> None:
        self._session = session
        self._options = session.database.options
        self._sources = sources
        self._crowding = crowding
        self._queues_by_channel: dict[str, str] = {}
        self._follow_ups: deque[float] = deque()
        self._peek_pace = Pace()
        self.peek_at = self._sent_at = 0.0

    def look_by(self, moment: float) -> None:
        self.peek_at = min(self.peek_at, moment)

    def due_statement(self, now: float) -> Statement | None:
        """The caller must send it at once."""
        if self.peek_at <= now < self._peek_pace.next_at:
            self._put_off_peek(now)
        if now >= self._crowding.count_at and (shared := self._listened_to()):
            # So that a statement that fails is not sent again at once.
            self._on_counts([])
            return claims.COUNT_CONSUMERS, [shared], self._on_counts
        if now < self.peek_at:
            return None
        self._sent_at = now
        return claims.PEEK, [self._queues(), self._session.profile.defer_seconds], self._on_peek

    def listen(self, connection: Connection) -> None:
        if self._options.notify and connection.direct:
            rows = connection.run(claims.LISTEN, self._queues())
            self._queues_by_channel = {channel: queue for queue, channel in rows}
        self.peek_at = 0.0

    def take_hints(self, notifications: Iterable[tuple[str, str]]) -> None:
        for channel, hint in notifications:
            queue = self._queues_by_channel.get(channel)
            if look_at := self._crowding.later_look(queue, time.monotonic()):
                self.look_by(look_at)
                continue
            if hint.startswith("ready"):
                self._mark_ready(queue)
            elif hint.startswith("limited"):
                self.mark_limited(queue)
            if hint not in ("ready", "limited"):
                self.look_by(time.monotonic() + _FOLLOW_UP_SECONDS[0])
                if hint.endswith("coalesced"):
                    self._follow_ups = deque(_FOLLOW_UP_SECONDS[1:])

    def _mark_ready(self, queue: str | None) -> None:
        for source in self._sources:
            if source.queue == queue:
                source.ready = True

    def mark_limited(self, queue: str | None) -> None:
        if (lease := self._session.lease) and self._session.profile.count_processes:
            lease.slots.in_use = True
            for source in self._sources:
                if source.queue == queue and not source.no_ack:
                    source.limited_at = 0.0

    def _on_counts(self, rows: list[Row]) -> None:
        self._crowding.note_counts(rows, time.monotonic())
        for source in self._sources:
            source.floor.pace.stretch = self._crowding.stretch(source.queue)

    def _put_off_peek(self, now: float) -> None:
        """A claim finds what is new as well as the poll would, and does not begin at the head."""
        for source in self._sources:
            source.ready = True
        self.peek_at = self._peek_pace.next_at
        if self._follow_ups:
            self.look_by(now + self._follow_ups.popleft())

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
                self.mark_limited(queue)
            if must_sweep and self._session.lease:
                self._session.lease.slots.sweep_soon()
            if awaits_ending and self._session.profile.on_blocked:
                for source in self._sources:
                    source.awaits_ending |= source.queue == queue and not source.no_ack
            for source in self._sources:
                if source.queue == queue and not source.no_ack:
                    low_first = self._options.priority_order == "low_first"
                    source.blocked.update(needing or (), self._session.profile, low_first=low_first)
            if due_in is not None:
                pause = min(pause, due_in)
        self.peek_at = now + max(pause, _SHORTEST_POLL_SECONDS)

    def _queues(self) -> list[str]:
        return list({source.queue for source in self._sources})

    def _listened_to(self) -> list[str]:
        """The queues of tasks, if their notifications arrive. Those of remote control are not shared."""
        return [source.queue for source in self._sources if self._queues_by_channel and not source.no_ack]
