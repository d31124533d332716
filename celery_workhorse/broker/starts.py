"""Marking tasks with early ack as started, which must be on disk before their functions are called.

A mark that waits for a free process costs that process a commit of its own for each task. So the claim
itself marks the tasks that will start at once: those for which a process is free, and in a run of very
short tasks all that it takes. A mark whose task then has to wait is taken back.
"""

import time
from collections.abc import Callable, Container
from typing import NamedTuple

from celery_workhorse.db.connection import id_array

# For how long a task may be marked and not yet started. If the worker dies meanwhile, it counts as lost.
_AHEAD_SECONDS = 0.05

# After this many tasks in a row that each took less than this, a whole claim is marked.
_RUN_LENGTH = 50
_SHORT_SECONDS = 0.02

# Their names go with each claim.
_MOST_NAMES = 20

# It is told whether the claim still stood.
OnMarked = Callable[[bool], None]


class Sent(NamedTuple):
    to_mark: dict[int, OnMarked]
    to_unmark: list[int]

    @property
    def arguments(self) -> tuple[str | None, str | None]:
        return (
            id_array(self.to_mark) if self.to_mark else None,
            id_array(self.to_unmark) if self.to_unmark else None,
        )


class Starts:
    """Only the loop's thread uses it, apart from ``forget``."""

    def __init__(self) -> None:
        self._to_mark: dict[int, OnMarked] = {}
        self._to_unmark: list[int] = []
        # Those that a claim has marked, each with the time at which its mark is to be taken back.
        self._ahead: dict[int, float] = {}
        # The tasks with early ack that have run here most recently.
        self._names: dict[str, None] = {}
        self._short_in_a_row = 0
        self._last_ended_at = 0.0

    @property
    def is_due(self) -> bool:
        return bool(self._to_mark or self._to_unmark)

    @property
    def wake_at(self) -> float:
        return min(self._ahead.copy().values(), default=float("inf"))

    def is_in_short_run(self, now: float) -> bool:
        """Whether a whole prefetch is likely to start within moments."""
        return self._short_in_a_row >= _RUN_LENGTH and now - self._last_ended_at < _AHEAD_SECONDS

    def with_claim(self, limit: int, free_processes: int) -> tuple[list[str] | None, int]:
        """The names of the tasks that a claim may mark, and among how many of its first messages."""
        count = limit if self._short_in_a_row >= _RUN_LENGTH else min(limit, free_processes)
        return (list(self._names), count) if self._names and count > 0 else (None, 0)

    def note_marked(self, message_id: int) -> None:
        self._ahead[message_id] = time.monotonic() + _AHEAD_SECONDS

    def use_mark(self, message_id: int) -> bool:
        """Whether its claim has marked it a moment ago, so that it may start now."""
        return self._ahead.pop(message_id, 0) > time.monotonic()

    def mark(self, message_id: int, on_marked: OnMarked) -> None:
        self._to_mark[message_id] = on_marked

    def unmark(self, message_id: int) -> None:
        self._to_unmark.append(message_id)

    def note_run(self, name: str | None, seconds: float) -> None:
        """``name`` is None for a task that a claim must not mark."""
        self._short_in_a_row = self._short_in_a_row + 1 if seconds < _SHORT_SECONDS else 0
        self._last_ended_at = time.monotonic()
        if name is not None and name not in self._names:
            self._names = dict.fromkeys([name, *self._names][:_MOST_NAMES])

    def withdraw_overdue(self, now: float) -> None:
        for message_id, until in self._ahead.copy().items():
            if until <= now and self._ahead.pop(message_id, 0.0):
                self.unmark(message_id)
                self._short_in_a_row = 0

    def take(self) -> Sent:
        sent = Sent(self._to_mark, self._to_unmark)
        self._to_mark, self._to_unmark = {}, []
        return sent

    def confirm(self, sent: Sent, lost: Container[int]) -> None:
        for message_id, on_marked in sent.to_mark.items():
            on_marked(message_id not in lost)

    def send_again(self, sent: Sent) -> None:
        self._to_mark.update(sent.to_mark)
        self._to_unmark += sent.to_unmark

    def forget(self, message_id: int) -> None:
        self._ahead.pop(message_id, None)
        self._to_mark.pop(message_id, None)
