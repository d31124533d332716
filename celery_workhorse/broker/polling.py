"""Finding out which sources are worth a claim: by notifications, and by a poll for what those miss."""

import random
import time
from collections import deque
from collections.abc import Iterable, Sequence

from celery_workhorse.broker.index_cursor import HeadScans
from celery_workhorse.broker.sources import Peeked, Source
from celery_workhorse.broker.subscription import LoopOwner
from celery_workhorse.db.connection import Connection, Row, Statement

_PEEK = "SELECT * FROM workhorse.peek($1, $2)"

# Publishers that stayed quiet behind a coalesced hint commit soon after it. Look again at these gaps.
_FOLLOW_UP_SECONDS = (0.01, 0.04, 0.16, 0.64)

_SHORTEST_POLL_SECONDS = 0.005

# About so many of a queue's consumers answer a notification at once, or each task would cost the server a
# statement for every idle worker. The others poll within this many seconds for each consumer.
_PROMPT_CONSUMERS = 8
_SECONDS_EACH = 0.001


class Polling:
    """Notes what it finds on the claim loop's sources. The loop sends its statement."""

    def __init__(self, session: LoopOwner, sources: Sequence[Source]) -> None:
        self._session = session
        self._sources = sources
        self._queues_by_channel: dict[str, str] = {}
        self._follow_ups: deque[float] = deque()
        self._scans = HeadScans()
        self.due_at = self._later_at = 0.0

    def look_by(self, moment: float) -> None:
        self.due_at = min(self.due_at, moment)

    def listen(self, connection: Connection) -> None:
        if self._session.database.options.notify and connection.direct:
            rows = connection.run("SELECT * FROM workhorse.listen($1)", self._queues())
            self._queues_by_channel = {channel: queue for queue, channel in rows}
        self.look_by(0.0)

    def take_hints(self, notifications: Iterable[tuple[str, str]]) -> None:
        for channel, text in notifications:
            queue, now, lease = (
                self._queues_by_channel.get(channel, ""),
                time.monotonic(),
                self._session.lease,
            )
            consumers = lease.consumers.get(queue, 0) if lease else 0
            if random.random() * consumers > _PROMPT_CONSUMERS:
                if self._later_at <= now:
                    self._later_at = now + random.random() * consumers * _SECONDS_EACH
                self.look_by(self._later_at)
                continue
            hint, _, is_coalesced = text.partition(" ")
            for source in self._sources:
                if source.hint == hint and source.subscription.queue == queue:
                    source.mark_due()
            if is_coalesced or hint == "scheduled":
                self.look_by(now + _FOLLOW_UP_SECONDS[0])
            if is_coalesced:
                self._follow_ups = deque(_FOLLOW_UP_SECONDS[1:])

    def statement(self, now: float) -> Statement | None:
        """The poll, if one is due. The caller must send it, and give its reply to ``on_reply``."""
        if self.due_at <= now < self._scans.next_at:
            # A claim finds what is new as well as the poll would, and does not begin at the head.
            for source in self._sources:
                if source.hint == "ready":
                    source.mark_due()
            self._pause(now, self._scans.next_at - now)
        if now < self.due_at:
            return None
        return Statement(_PEEK, (self._queues(), self._session.profile.defer_seconds))

    def on_reply(self, rows: list[Row], seconds: float) -> None:
        now, by_queue = time.monotonic(), {row[0]: Peeked(*row) for row in rows}
        self._scans.note(seconds, now)
        for source in self._sources:
            source.on_poll(by_queue[source.subscription.queue])
        for peeked in by_queue.values():
            if not peeked.declared:
                self._session.redeclare(peeked.queue)
        waits = [peeked.due_in for peeked in by_queue.values() if peeked.due_in is not None]
        self._pause(now, min([self._session.database.options.poll_seconds, *waits]))

    def _pause(self, now: float, seconds: float) -> None:
        if self._follow_ups:
            seconds = min(seconds, self._follow_ups.popleft())
        self.due_at = now + max(seconds, _SHORTEST_POLL_SECONDS)

    def _queues(self) -> list[str]:
        return list({source.subscription.queue for source in self._sources})
