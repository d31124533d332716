"""How a task ended, all that this writes, and the statement that writes it: functions/finish.sql."""

import codecs
import contextlib
import copy
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from celery_workhorse.db.chords import ChordEnd, ChordSize, ChordStart, Part
from celery_workhorse.db.connection import Statement
from celery_workhorse.db.database import Database
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.db.results import Result

# Enough for any traceback that a person would read.
_TEXT_LIMIT = 64 * 1024
_NAME_LIMIT = 1000

_FINISH = "SELECT * FROM workhorse.finish($1, $2, $3, $4, $5, $6)"
_APPLY_WRITES = "SELECT NULL, * FROM workhorse.apply_writes($1, $2, $3)"

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=datetime.isoformat).encode


class Claim(NamedTuple):
    """What the process that ends a task must know of its claim and its history row."""

    message_id: int
    holder: str
    worker: str
    history: bool
    arguments: bytes | None
    release: str | None = None


class Refusal(NamedTuple):
    """Why an ending has had no effect."""

    message_id: int | None
    # "lost", "busy" or "cancelled", or one of those in functions/check_chords.sql.
    verdict: str
    chord: str | None


class DeadLetter(NamedTuple):
    """Why a message became a dead letter. Operators read this, so it must hold no sensitive value."""

    reason: str
    error: str | None = None
    traceback: str | None = None


@dataclasses.dataclass(slots=True, eq=False)
class Writes:
    """The results, messages and chord parts that are written with an ending."""

    results: dict[str, Result] = dataclasses.field(default_factory=dict)
    messages: list[Outgoing] = dataclasses.field(default_factory=list)
    # The body of a chord whose results do not fit in a message. It is enqueued only to become a dead letter.
    blocked: list[Outgoing] = dataclasses.field(default_factory=list)
    chords: list[ChordStart] = dataclasses.field(default_factory=list)
    chord_sizes: list[ChordSize] = dataclasses.field(default_factory=list)
    parts: list[Part] = dataclasses.field(default_factory=list)
    chord_ends: dict[str, ChordEnd] = dataclasses.field(default_factory=dict)
    # For each chord that has a part here: adds what follows the chord. It is told whether it is too large.
    joins: dict[str, Callable[[bool], None]] = dataclasses.field(default_factory=dict)
    # False for those of a chord's member whose message is on another broker or in another database.
    ends_message: bool = True

    def copy(self) -> "Writes":
        return Writes(*(copy.copy(getattr(self, field.name)) for field in dataclasses.fields(self)))

    def encode(self, data: bytearray) -> dict[str, Any]:
        """All but the results, as ``workhorse.apply_writes`` reads them. Bytes are appended to ``data``."""
        lists = {
            "messages": [_row(message, data) for message in self.messages],
            "blocked": [_row(message, data) for message in self.blocked],
            "chords": [_row(chord, data) for chord in self.chords],
            "chord_sizes": [size._asdict() for size in self.chord_sizes],
            "parts": [_row(part, data) for part in self.parts],
            "chord_ends": {group_id: end._asdict() for group_id, end in self.chord_ends.items()},
        }
        return {name: value for name, value in lists.items() if value}


class EncodedEnding(NamedTuple):
    """An ending that is ready for the statement. It is small to pickle, for the way from a prefork child."""

    message_id: int
    # A JSON object without its opening brace.
    fields: str
    data: bytes
    durable: bool
    acked_early: bool
    ended_at: float


@dataclasses.dataclass(slots=True)
class Ending:
    message_id: int
    # Empty until ``outcomes.decide`` has set it.
    outcome: str = ""
    # If so, a crash that forgot this ending would report the task as lost. Any other would only run again.
    acked_early: bool = False
    history: bool = False
    # Counted from 1. It is 0 for a plain ack, by a consumer that tells nothing of the task.
    attempt: int = 0
    parent_id: Any = None
    root_id: Any = None
    group_id: Any = None
    arguments: bytes | None = None
    run_seconds: float | None = None
    error_type: str | None = None
    dead_letter: DeadLetter | None = None
    # Of the worker that writes it. It counts only if no worker has started the task.
    release: str | None = None
    # Whether the worker knows that the task's finish_on has committed.
    recorded: bool = False
    # Whether it is to be refused if the task has been cancelled, because it sends what follows the task.
    unless_cancelled: bool = False
    writes: Writes = dataclasses.field(default_factory=Writes)
    ended_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def is_simple(self) -> bool:
        """A success that writes its result at most. It can share a statement with others."""
        writes = self.writes
        return self.outcome == "succeeded" and not (
            self.recorded or writes.messages or writes.parts or writes.chords or writes.chord_sizes
        )

    def history_at_start(self, encoding: str) -> tuple[int | None, str | None, str | None]:
        """What the history is to say of a run that is handed back, and so never gets to its ending."""
        if not self.history:
            return None, None, None
        parent, root = (
            text and text.encode(encoding, "backslashreplace").decode(encoding)
            for text in (_text(self.parent_id, _NAME_LIMIT), _text(self.root_id, _NAME_LIMIT))
        )
        return self.attempt, parent, root

    def encode(self) -> EncodedEnding:
        data = bytearray(self.arguments or b"")
        fields: dict[str, Any] = {"id": self.message_id, "outcome": self.outcome, "run": self.run_seconds}
        if self.error_type:
            fields["error"] = _text(self.error_type, _NAME_LIMIT)
        if self.release:
            fields["release"] = self.release
        if self.history:
            fields.update(history=True, attempt=self.attempt, root=_text(self.root_id, _NAME_LIMIT))
            if self.parent_id:
                fields["parent"] = _text(self.parent_id, _NAME_LIMIT)
            if self.group_id:
                fields["group_id"] = _text(self.group_id, _NAME_LIMIT)
            if self.error_type and self.outcome != "retried" and self.writes.messages:
                fields["errbacks"] = [_text(message.task_id, _NAME_LIMIT) for message in self.writes.messages]
            if data:
                fields["arguments"] = (0, len(data))
        if self.writes.results:
            fields["results"] = [_row(result, data) for result in self.writes.results.values()]
        if not self.is_simple and (more := self._more(data)):
            fields["more"] = more
        durable = self.acked_early or bool(self.writes.results or fields.get("more"))
        text = _to_json(fields)[1:]
        return EncodedEnding(self.message_id, text, bytes(data), durable, self.acked_early, self.ended_at)

    def _more(self, data: bytearray) -> dict[str, Any]:
        more = {
            **self.writes.encode(data),
            "dead_letter": self.dead_letter and [_text(text, _TEXT_LIMIT) for text in self.dead_letter],
            "recorded": self.recorded,
            "unless_cancelled": self.unless_cancelled,
            # Then the function must look whether the task's finish_on has committed.
            "unsuccessful": self.outcome != "succeeded" and self.attempt > 0,
        }
        return {name: value for name, value in more.items() if value}


def _row(row: Any, data: bytearray) -> dict[str, Any]:
    """The fields of a named tuple. Its bytes are appended to ``data``, and replaced by their place there."""
    fields: dict[str, Any] = row._asdict()
    if "envelope" in fields:
        fields["envelope"] = fields["envelope"].encode()
    for name, value in fields.items():
        if type(value) is bytes:
            fields[name] = (len(data), len(value))
            data += value
    return fields


def _text(value: object, limit: int) -> str | None:
    return None if value is None else str(value)[:limit].replace("\0", r"\x00")


def _escape_in_json(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    escaped = error.object[error.start : error.end].encode("ascii", "backslashreplace").decode()
    return escaped.replace("\\", "\\\\"), error.end


codecs.register_error("workhorse.escape_in_json", _escape_in_json)


def _storable(text: str, encoding: str) -> str:
    """An error's text may hold what the database's encoding lacks, or a lone surrogate."""
    return text if text.isascii() else text.encode(encoding, "workhorse.escape_in_json").decode(encoding)


def finish_statement(
    holder: str, worker: str, endings: Sequence[EncodedEnding], encoding: str, *, wake: bool
) -> Statement:
    """The one statement that ends messages. Its rows are refusals."""
    now, start = time.monotonic(), 0
    objects = []
    for ending in endings:
        objects.append(f'{{"at":{start},"ago":{now - ending.ended_at:.6f},{ending.fields}')
        start += len(ending.data)
    text, data = _storable(f"[{','.join(objects)}]", encoding), b"".join([one.data for one in endings])
    durable = any(ending.durable for ending in endings)
    return Statement(_FINISH, (holder, worker, text, data, durable, "coalesced" if wake else None))


def apply_writes(database: Database, writes: Writes) -> list[Refusal]:
    """For writes that end no message."""
    data = bytearray()
    text = _storable(_to_json(writes.encode(data)), database.encoding)
    rows = database.run(
        _APPLY_WRITES, text, bytes(data), "always" if database.options.notify else None, prepare=True
    )
    return [Refusal._make(row) for row in rows]


def write_and_join(database: Database, own: Writes, write: Callable[[Writes], Sequence[Refusal]]) -> bool:
    """Write, and join each chord that these writes complete. Returns False if they are refused for good.

    The server refuses writes that would complete a chord and do not say what follows it. The join then adds
    that, and they are written again. So the chord's end and its body's message share one transaction.
    """
    writes = own
    while refused := write(writes):
        verdicts = {refusal.chord: refusal.verdict for refusal in refused}
        if not {"lost", "cancelled"}.isdisjoint(verdicts.values()):
            return False
        if "changed" in verdicts.values():
            writes = own
            continue
        writes = writes.copy()
        with collecting(Collector(database, writes)):
            for chord, verdict in verdicts.items():
                writes.joins[str(chord)](verdict == "too_large")
    return True


@dataclasses.dataclass(slots=True)
class Collector:
    """While one is current, what Celery publishes and stores is added to ``writes`` and not written."""

    database: Database
    writes: Writes
    # A thread or an asyncio task that has copied the context may outlive the ending.
    open: bool = True
    # Whether it is around the app's own hooks, and not around Celery's sending what follows a task.
    for_hooks: bool = False


collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


def collected_writes(database: Database) -> Writes | None:
    """Where a write to this database belongs, if it is a part of a task's ending."""
    current = collector.get()
    if current is None or not current.open:
        return None
    return current.writes if is_same_database(current.database, database) else None


def is_following_up() -> bool:
    """Whether Celery is sending what follows a task or a chord. A chord may end in another database."""
    current = collector.get()
    return current is not None and current.open and not current.for_hooks


@contextlib.contextmanager
def collecting(new: Collector | None) -> Iterator[None]:
    token = collector.set(new)
    try:
        yield
    finally:
        collector.reset(token)
        if new is not None:
            new.open = False


class CurrentEnding(Protocol):
    """What a publish and the result backend may know of the task that runs or ends in this thread."""

    database: Database
    claim: Claim
    task_id: Any
    tags: dict[str, str]
    ending: Ending
    # Whether the task has sent a message under its own id, by some other way than retry() or replace().
    continued: bool
    # Once it is, a hook may store results as any other code does.
    is_written: bool


current_ending: ContextVar[CurrentEnding | None] = ContextVar("current_ending", default=None)
