"""Finding out which sources are worth a claim: by notifications, and by a poll for what those miss."""

import math
import random
import time
from collections import deque
from collections.abc import Iterable

from celery_workhorse.broker.index_cursor import HeadScans
from celery_workhorse.broker.sources import Peeked, Sources
from celery_workhorse.broker.subscription import LoopOwner
from celery_workhorse.db.connection import Connection, Row, Statement

_PEEK = "SELECT * FROM workhorse.peek($1, $2)"

# Publishers that stayed quiet behind a coalesced hint commit soon after it. Look again at these gaps.
_FOLLOW_UP_SECONDS = (0.01, 0.04, 0.16, 0.64)

_SHORTEST_POLL_SECONDS = 0.005

# A poll of so many empty queues takes as long as one quick scan, and must not count as a slow one.
_QUEUES_IN_A_SCAN = 100

# About so many of a queue's consumers answer a notification at once, or each task would cost the server a
# statement for every idle worker. The others poll within this many seconds for each consumer.
_PROMPT_CONSUMERS = 8
_SECONDS_EACH = 0.001


class Polling:
    """Notes what it finds on the claim loop's sources. The loop sends its statement."""

    def __init__(self, session: LoopOwner, sources: Sources) -> None:
        self._session = session
        self._sources = sources
        self._queues_by_channel: dict[str, str] = {}
        self._scans = HeadScans()
        self._all_at = 0.0
        # The queues that are to be polled sooner than all the others, and those of the poll in flight.
        self._sooner: dict[str, float] = {}
        self._polled: list[str] = []
        self._follow_ups: dict[str, deque[float]] = {}
        self.due_at = self._later_at = 0.0

    def poll_all(self) -> None:
        self.due_at = self._all_at = 0.0

    def look_soon(self, queue: str) -> None:
        self._look_by(queue, time.monotonic() + _FOLLOW_UP_SECONDS[0])

    def listen(self, connection: Connection, queue: str) -> None:
        """After a subscription to the queue was added or removed."""
        if self._session.database.options.notify and connection.direct:
            is_wanted = queue in self._sources.by_queue
            ((channel,),) = connection.run("SELECT workhorse.listen($1, $2)", queue, is_wanted)
            self._queues_by_channel[channel] = queue
            if not is_wanted:
                del self._queues_by_channel[channel]
        self.poll_all()

    def take_hints(self, notifications: Iterable[tuple[str, str]]) -> None:
        for channel, text in notifications:
            queue, lease = self._queues_by_channel.get(channel, ""), self._session.lease
            now, consumers = time.monotonic(), lease.consumers.get(queue, 0) if lease else 0
            if random.random() * consumers > _PROMPT_CONSUMERS:
                if self._later_at <= now:
                    self._later_at = now + random.random() * consumers * _SECONDS_EACH
                self._look_by(queue, self._later_at)
                continue
            hint, _, is_coalesced = text.partition(" ")
            self._sources.announce(queue, hint)
            if is_coalesced or hint == "scheduled":
                self.look_soon(queue)
            if is_coalesced:
                self._follow_ups[queue] = deque(_FOLLOW_UP_SECONDS[1:])

    def statement(self, now: float) -> Statement | None:
        """The poll, if one is due. The caller must send it, and give its reply to ``on_reply``."""
        if now < self.due_at:
            return None
        is_for_all = self._all_at <= now
        due = self._sources.by_queue if is_for_all else [q for q, at in self._sooner.items() if at <= now]
        self._polled = [queue for queue in due if queue in self._sources.by_queue]
        self._sooner = {} if is_for_all else {q: at for q, at in self._sooner.items() if at > now}
        poll_seconds = self._session.database.options.poll_seconds
        if is_for_all:
            self._all_at = now + poll_seconds
        self.due_at = min(self._all_at, *self._sooner.values(), math.inf)
        for queue in self._follow_ups.keys() & self._polled:
            self._look_by(queue, now + self._follow_ups[queue].popleft())
            if not self._follow_ups[queue]:
                del self._follow_ups[queue]
        if now < self._scans.next_at:
            # A claim finds what is new as well as the poll would, and does not begin at the head.
            for queue in self._polled:
                self._sources.announce(queue, "ready")
                self._look_by(queue, self._scans.next_at)
            return None
        return Statement(_PEEK, (self._polled, self._session.profile.defer_seconds)) if self._polled else None

    def on_reply(self, rows: list[Row], seconds: float) -> None:
        now = time.monotonic()
        self._scans.note(seconds / (1 + len(self._polled) // _QUEUES_IN_A_SCAN), now)
        for peeked in map(Peeked._make, rows):
            for source in self._sources.by_queue.get(peeked.queue, ()):
                source.on_poll(peeked)
            if not peeked.declared:
                self._session.redeclare(peeked.queue)
            if peeked.due_in is not None:
                self._look_by(peeked.queue, now + max(peeked.due_in, _SHORTEST_POLL_SECONDS))
        # However short the interval, and however slow the poll, claims get their turns in between.
        self._all_at = max(self._all_at, now + _SHORTEST_POLL_SECONDS)
        self.due_at = max(self.due_at, now + _SHORTEST_POLL_SECONDS)

    def _look_by(self, queue: str, moment: float) -> None:
        if moment < min(self._all_at, self._sooner.get(queue, math.inf)):
            self._sooner[queue] = moment
            self.due_at = min(self.due_at, moment)
