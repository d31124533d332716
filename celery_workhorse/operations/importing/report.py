"""What an import has done, in a size that does not grow with the number of messages."""

from collections import Counter
from typing import NamedTuple

_MAX_REASONS = 100
_MAX_ID_LENGTH = 100


class QueueCount(NamedTuple):
    queue: str
    moved: int
    left: int


class Reason(NamedTuple):
    queue: str
    messages: int
    # Of the first of those messages, if it could be read.
    task_id: str | None
    reason: str


class Report(NamedTuple):
    # The URL without its user, password and options.
    source: str
    moved: int
    # An interrupted import had enqueued these, and they were only removed from the source.
    moved_earlier: int
    left: int
    queues: list[QueueCount]
    reasons: list[Reason]
    warnings: list[str]


class Tally:
    def __init__(self) -> None:
        self.moved: Counter[str] = Counter()
        self.moved_earlier = 0
        self._left: Counter[str] = Counter()
        self._reasons: dict[tuple[str, str], Reason] = {}
        self._warnings: dict[str, None] = {}

    def add_queue(self, queue: str) -> None:
        """So that the report has it even if it is empty."""
        self.moved[queue] += 0

    def leave(self, queue: str, reason: str, task_id: object = None, messages: int = 1) -> None:
        self._left[queue] += messages
        if known := self._reasons.get((queue, reason)):
            self._reasons[queue, reason] = known._replace(messages=known.messages + messages)
        elif len(self._reasons) < _MAX_REASONS:
            shown = task_id[:_MAX_ID_LENGTH] if isinstance(task_id, str) else None
            self._reasons[queue, reason] = Reason(queue, messages, shown, reason)

    def warn(self, warning: str) -> None:
        self._warnings[warning] = None

    def report(self, source: str) -> Report:
        return Report(
            source,
            self.moved.total(),
            self.moved_earlier,
            self._left.total(),
            [
                QueueCount(name, self.moved[name], self._left[name])
                for name in sorted({*self.moved, *self._left})
            ],
            list(self._reasons.values()),
            list(self._warnings),
        )
