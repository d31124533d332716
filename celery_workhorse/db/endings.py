"""How a task ended, all that this writes, and the statement that writes it: ``finish_v2`` in schema.sql."""

import codecs
import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.db.chords import ChordEnd, ChordSize, ChordStart, Part
from celery_workhorse.db.connection import Connection, id_array
from celery_workhorse.db.database import Database
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.db.results import Result

# Enough for any traceback that a person would read.
_TEXT_LIMIT = 64 * 1024
_NAME_LIMIT = 1000

_FINISH = "SELECT * FROM workhorse.finish_v2($1, $2, $3, $4, $5, $6, $7)"

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=datetime.isoformat).encode


class Cause(NamedTuple):
    """Why a message became a dead letter. Operators read this, so it must hold no sensitive value."""

    reason: str
    error: str | None = None
    traceback: str | None = None


@dataclasses.dataclass(slots=True)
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

    def copy(self) -> "Writes":
        return Writes(*(getattr(self, field.name).copy() for field in dataclasses.fields(self)))


class EncodedEnding(NamedTuple):
    """An ending that is ready for the statement. It is small to pickle, for the way from a prefork child."""

    message_id: int
    # A JSON object without its opening brace.
    fields: str
    data: bytes
    durable: bool
    ended_at: float


@dataclasses.dataclass(slots=True)
class Ending:
    message_id: int
    outcome: str
    # False if a crash that forgets this ending would only make the task run again.
    durable: bool = False
    history: bool = False
    # Counted from 1. It is 0 for a plain ack, by a consumer that tells nothing of the task.
    attempt: int = 0
    parent_id: Any = None
    root_id: Any = None
    arguments: bytes | None = None
    run_seconds: float | None = None
    error_type: str | None = None
    cause: Cause | None = None
    # Whether the worker knows that the task's finish_on has committed.
    recorded: bool = False
    writes: Writes = dataclasses.field(default_factory=Writes)
    ended_at: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def is_simple(self) -> bool:
        """A success that writes its result at most. It can share a statement with others."""
        writes = self.writes
        return self.outcome == "succeeded" and not (
            self.recorded or writes.messages or writes.parts or writes.chords or writes.chord_sizes
        )

    def encode(self) -> EncodedEnding:
        data = bytearray(self.arguments or b"")
        fields: dict[str, Any] = {"id": self.message_id, "outcome": self.outcome, "run": self.run_seconds}
        if self.error_type:
            fields["error"] = _text(self.error_type, _NAME_LIMIT)
        if self.history:
            fields.update(history=True, attempt=self.attempt, root=_text(self.root_id, _NAME_LIMIT))
            if self.parent_id:
                fields["parent"] = _text(self.parent_id, _NAME_LIMIT)
            if data:
                fields["arguments"] = (0, len(data))
        if self.writes.results:
            fields["results"] = [_row(result, data) for result in self.writes.results.values()]
        if not self.is_simple and (more := self._more(data)):
            fields["more"] = more
        durable = self.durable or bool(self.writes.results or fields.get("more"))
        return EncodedEnding(self.message_id, _to_json(fields)[1:], bytes(data), durable, self.ended_at)

    def _more(self, data: bytearray) -> dict[str, Any]:
        writes = self.writes
        more = {
            "messages": [_row(message, data) for message in writes.messages],
            "blocked": [_row(message, data) for message in writes.blocked],
            "chords": [_row(chord, data) for chord in writes.chords],
            "chord_sizes": [size._asdict() for size in writes.chord_sizes],
            "parts": [_row(part, data) for part in writes.parts],
            "chord_ends": {group_id: end._asdict() for group_id, end in writes.chord_ends.items()},
            "dead_letter": self.cause and [_text(text, _TEXT_LIMIT) for text in self.cause],
            "recorded": self.recorded,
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


def statement_arguments(endings: Sequence[EncodedEnding], encoding: str) -> tuple[str, str, bytes, bool]:
    """The ids, the JSON, the bytes and whether the commit must wait for the disk."""
    now, start = time.monotonic(), 0
    objects = []
    for ending in endings:
        objects.append(f'{{"at":{start},"ago":{now - ending.ended_at:.6f},{ending.fields}')
        start += len(ending.data)
    text = f"[{','.join(objects)}]"
    if not text.isascii():
        # An error's text may hold what the database's encoding lacks, or a lone surrogate.
        text = text.encode(encoding, "workhorse.escape_in_json").decode(encoding)
    return (
        id_array(ending.message_id for ending in endings),
        text,
        b"".join([ending.data for ending in endings]),
        any(ending.durable for ending in endings),
    )


def finish(
    runner: Connection | Database, holder: str, worker: str, endings: Sequence[EncodedEnding], *, wake: bool
) -> list[tuple[int, str, str | None]]:
    """The message id, the verdict and the chord of each ending that did not take effect."""
    arguments = statement_arguments(endings, runner.encoding)
    return runner.run(_FINISH, holder, worker, *arguments, "coalesced" if wake else None, prepare=True)


@dataclasses.dataclass(slots=True)
class Collector:
    """While one is current, what Celery publishes and stores is added to ``writes`` and not written."""

    database: Database
    writes: Writes
    # A thread or an asyncio task that has copied the context may outlive the ending.
    open: bool = True


collector: ContextVar[Collector | None] = ContextVar("collector", default=None)


def collected_writes(database: Database) -> Writes | None:
    """Where a write to this database belongs, if it is a part of a task's ending."""
    current = collector.get()
    if current is None or not current.open:
        return None
    return current.writes if is_same_database(current.database, database) else None


@contextlib.contextmanager
def collecting(new: Collector | None) -> Iterator[None]:
    token = collector.set(new)
    try:
        yield
    finally:
        collector.reset(token)
        if new is not None:
            new.open = False


@dataclasses.dataclass(slots=True)
class RunningClaim:
    """The claim whose task runs in this thread or greenlet."""

    database: Database
    holder: str
    message_id: int
    task_id: str
    # Whether the task has sent a message under its own id, by some other way than retry() or replace().
    continued: bool = False
    # Once the message has been finished here, a hook may store results as any other code does.
    finished: bool = False


running_claim: ContextVar[RunningClaim | None] = ContextVar("running_claim", default=None)

# The worker's ``OpenEnding``. It is kept here because the patches, which lie below the worker, look at it.
current_ending: ContextVar[Any] = ContextVar("current_ending", default=None)
