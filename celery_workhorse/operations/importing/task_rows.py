"""Makes the row for a message of the old broker, or says why that message has to stay there."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kombu.exceptions import EncodeError

from celery_workhorse.broker import envelope
from celery_workhorse.contracts.errors import SizeLimitError
from celery_workhorse.contracts.headers import IMPORTED
from celery_workhorse.db.publishing import TASK_FIELDS, Outgoing
from celery_workhorse.db.url import is_workhorse_url
from celery_workhorse.message import NeedsAppError, TaskMessage, UndecodableError, accepted_by, plain_type
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.importing import sql
from celery_workhorse.operations.importing.source import SourceMessage

_OPEN_CHORD = (
    "It is part of a chord that another result backend is counting, and would never complete it here. Let an "
    "old worker finish the chord. If the app keeps that backend, give the app with -A."
)

# The task that polls for a chord's end, on the backends that do not count its members.
_CHORD_UNLOCK = "celery.chord_unlock"


class _Row(NamedTuple):
    outgoing: Outgoing
    # The group ids of the chords that wait for it.
    chords: set[str]


class TaskRows:
    def __init__(self, admin: Admin) -> None:
        self._results = admin.results
        self._accept = accepted_by(admin.app) or ()
        backend = admin.app.conf.result_backend
        self._keeps_old_backend = bool(backend) and not is_workhorse_url(backend)

    def of(self, messages: Sequence[SourceMessage]) -> list[Outgoing | str]:
        """For each message, its row or the reason."""
        rows = [self._row_or_reason(message) for message in messages]
        chords = {chord for row in rows if isinstance(row, _Row) for chord in row.chords}
        if not self._keeps_old_backend:
            # No id that Celery makes is unfit for a statement.
            chords = sql.known_chords(self._results, {c for c in chords if c.isascii() and c.isprintable()})
        return [
            row if isinstance(row, str) else row.outgoing if row.chords <= chords else _OPEN_CHORD
            for row in rows
        ]

    def _row_or_reason(self, message: SourceMessage) -> _Row | str:
        if message.content is None:
            return "It is not a message of Kombu's."
        try:
            return message.obstacle or self._row(message.content, message.queue)
        except UndecodableError as error:
            return str(error)
        except SizeLimitError:
            return "It is larger than 64 MiB, which is the most that this broker takes."
        except (EncodeError, ArithmeticError, AttributeError, TypeError, ValueError, RecursionError) as error:
            return f"Its headers, properties or embedded signatures are malformed ({type(error).__name__})."

    def _call(self, content: dict[str, Any]) -> TaskMessage:
        """A body that could run code is decoded only if a worker of this app would do so too."""
        call = TaskMessage.encoded(content, content["body"])
        try:
            _ = call.body
        except NeedsAppError:
            if plain_type(content["content_type"]) in self._accept:
                return TaskMessage.encoded(content, content["body"], self._accept)
        return call

    def _row(self, content: dict[str, Any], queue: str) -> _Row:
        call = self._call(content)
        try:
            chords = set(_chords_of(call.parts[2], call.group_id))
        except NeedsAppError:
            if "task" not in call.headers:
                raise
            chords = {str(call.group_id)} if call.group_id else set()
        fields = call.fields
        if not (fields.get("task") and fields.get("id")):
            raise UndecodableError("It is not a call of a task.")
        if fields["task"] == _CHORD_UNLOCK:
            chords.add(_CHORD_UNLOCK)
        if fields is not call.headers:
            content = {**content, "properties": {**content["properties"], TASK_FIELDS: fields}}
        content = {**content, "properties": {**content["properties"], IMPORTED: True}}
        # Straight to its queue: the old broker has done the routing.
        return _Row(envelope.pack(content, "", queue), chords)


def _chords_of(options: Mapping[str, Any], group_id: object) -> Iterator[str]:
    """Also those that wait for a later step of its chain. A chord that is such a step has not begun."""
    if options.get("chord") and group_id:
        yield str(group_id)
    for signature in (*(options.get("chain") or ()), *(options.get("callbacks") or ()), options.get("chord")):
        yield from _chords_of_signature(signature)


def _chords_of_signature(signature: Any) -> Iterator[str]:
    if not signature:
        return
    options = signature.get("options") or {}
    yield from _chords_of({**options, "callbacks": options.get("link")}, options.get("group_id"))
    if signature.get("subtask_type") in ("chain", "chord", "group"):
        parts = signature["kwargs"]
        for inner in (*(parts.get("tasks") or ()), parts.get("body")):
            yield from _chords_of_signature(inner)
