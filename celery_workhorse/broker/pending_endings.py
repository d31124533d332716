"""The endings that a lease has been handed and the server has not yet confirmed."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable

from celery_workhorse.db import endings
from celery_workhorse.db.connection import Row, Statement
from celery_workhorse.db.endings import EncodedEnding, Refusal

# A statement, and what takes its rows.
Writing = tuple[Statement, Callable[..., None]]


class PendingEndings:
    """Any thread adds them. The claim loop writes them, and a background thread those that it has not.

    Writing one twice does no harm, so the two need no lock.
    """

    def __init__(self, holder: str, worker: str, *, wake: bool) -> None:
        self._statement = functools.partial(endings.finish_statement, holder, worker, wake=wake)
        self._unconfirmed: dict[int, EncodedEnding] = {}
        self._unsent: deque[EncodedEnding] = deque()
        self._seen_before: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._unconfirmed)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_urgent(self) -> bool:
        """Until its ending is written, a crash would report an early-ack task as lost."""
        return any(ending.acked_early for ending in self._unsent.copy())

    def add(self, ending: EncodedEnding) -> None:
        self._unconfirmed[ending.message_id] = ending
        self._unsent.append(ending)

    def discard(self, message_id: int) -> None:
        self._unconfirmed.pop(message_id, None)

    def all(self) -> list[EncodedEnding]:
        return list(self._unconfirmed.copy().values())

    def overdue(self) -> list[EncodedEnding]:
        """Those that were unconfirmed at the last call too: the loop is busy, or its statement has failed."""
        pending, before = self._unconfirmed.copy(), self._seen_before
        self._seen_before = set(pending)
        return [ending for message_id, ending in pending.items() if message_id in before]

    def take_unsent(self, encoding: str) -> Writing | None:
        taken = []
        with contextlib.suppress(IndexError):
            while True:
                ending = self._unsent.popleft()
                if ending.message_id in self._unconfirmed:
                    taken.append(ending)
        return self.writing(taken, encoding) if taken else None

    def writing(self, some: list[EncodedEnding], encoding: str) -> Writing:
        return self._statement(some, encoding), functools.partial(self._confirm, some)

    def _confirm(self, sent: Iterable[EncodedEnding], rows: list[Row], *_: object) -> None:
        busy = {refusal.message_id for refusal in map(Refusal._make, rows) if refusal.verdict == "busy"}
        for ending in sent:
            if ending.message_id not in busy:
                self.discard(ending.message_id)
