"""Native chords: the last member to return enqueues the body, once."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from celery import current_task, states
from celery.backends import base
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet, allow_join_result
from kombu.exceptions import EncodeError, OperationalError
from kombu.utils.encoding import ensure_bytes

from celery_workhorse.broker import publishing
from celery_workhorse.contracts import signatures, tags
from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError
from celery_workhorse.db import chords, endings, settings
from celery_workhorse.db.chords import ChordEnd, ChordSize, ChordStart, OpenChord, Part
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Collector, Refusal, Writes
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.outages import retry_through_outage
from celery_workhorse.db.tags import passed_on, passing_on
from celery_workhorse.encryption import chord_parts
from celery_workhorse.encryption.values import EncryptedResult

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DAY = 86400.0

# A member may be due in weeks; the chord must still be there then, whatever result_expires says.
_OPEN_SECONDS = 30 * _DAY

TOO_LARGE = (
    "The results of the chord's members are too large for the message of its body, which holds 64 MiB at "
    "most. Let the members return references to their data, or make the body immutable."
)


class Chords(base.Backend):
    database: Database

    def apply_chord(self, header_result_args: tuple[Any, ...], body: Any, **_: Any) -> None:
        group_id, members = header_result_args[:2]
        shape = None
        # A lazy header is a subclass of list, and must not be consumed here.
        if type(members) in (list, tuple) and any(isinstance(member, ResultSet) for member in members):
            shape = json.dumps([_shape(member) for member in members]).encode()
        spare_body = None
        with contextlib.suppress(EncodeError):
            spare_body = ensure_bytes(self.encode(dict(body)))
        chord = ChordStart(str(group_id), self._open_seconds, shape, spare_body)
        if (writes := endings.collected_writes(self.database)) is not None:
            writes.chords.append(chord)
            return
        # A signature that is applied again runs again, but a redelivered task must not end its chord twice.
        repeat = bool(current_task and (current_task.request.delivery_info or {}).get("redelivered"))
        self._retry_through_outage(lambda: chords.begin(self.database, chord, reopen=not repeat))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        size = ChordSize(str(group_id), self._open_seconds, chord_size)
        if (writes := endings.collected_writes(self.database)) is not None:
            # Celery also sizes a group whose members count towards the chord around it, and 5.5 does so
            # under that chord's id.
            if any(chord.group_id == size.group_id for chord in reversed(writes.chords)):
                writes.chord_sizes.append(size)
        else:
            self._retry_through_outage(lambda: chords.set_size(self.database, size))

    def add_to_chord(self, group_id: str, result: Any) -> None:
        self._retry_through_outage(
            lambda: chords.add_member(self.database, str(group_id), self._open_seconds, str(result.id))
        )

    def chord_body(self, group_id: str) -> Any:
        """The body of an open chord, for a member that is too damaged to name it."""
        raw = self._retry_through_outage(lambda: chords.read_body(self.database, group_id))
        return raw and chord_parts.read_body(self.decode(raw))

    def chord_needs(self, group_id: str, task_id: str) -> bool:
        return self._retry_through_outage(lambda: chords.needs(self.database, str(group_id), task_id))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if not (request.group and request.id):
            return
        part = self._part(request, state, result)
        collected = endings.collected_writes(self.database)
        writes = Writes(ends_message=False) if collected is None else collected
        writes.parts.append(part)
        writes.joins[part.group_id] = functools.partial(self._join, part.group_id, request.chord)
        ending = endings.current_ending.get()
        if state != states.SUCCESS and writes.ends_message and ending and ending.ending.dead_letter:
            self._note_failure(part, dead_task_id=str(ending.task_id))
        if collected is None:
            endings.write_and_join(self.database, writes, self._apply)

    def _apply(self, writes: Writes) -> list[Refusal]:
        return self._retry_through_outage(lambda: endings.apply_writes(self.database, writes))

    def _note_failure(self, part: Part, **cause: str) -> None:
        self._retry_through_outage(lambda: chords.note_failure(self.database, part, **cause))

    def _part(self, request: Any, state: str, result: Any) -> Part:
        receivers = signatures.first_tasks(request.chord)
        if state == states.SUCCESS and receivers and all(task.get("immutable") for task in receivers):
            result = None
        encrypted = chord_parts.encrypt(self.app, request, result) if state == states.SUCCESS else None
        value = ensure_bytes(self.encode(list(encrypted or [self.encode_result(result, state)])))
        return Part(
            str(request.group),
            str(request.id),
            request.group_index,
            state,
            value,
            self._open_seconds,
            MAX_BYTES,
            tuple(tags.to_column(passed_on()) or ()) or None,
        )

    @functools.cached_property
    def _open_seconds(self) -> float:
        stated = self.app.conf.get("result_chord_expires")
        if stated is None:
            return max(self.expires or 0, _OPEN_SECONDS)
        # As on Redis, 0 keeps it. A century is within the range of PostgreSQL's timestamps.
        return float(self.prepare_expires(stated, float)) or 36500 * _DAY

    def _retry_through_outage(self, action: Callable[[], T]) -> T:
        return retry_through_outage(action, self.database.outage_seconds)

    def _read(self, group_id: str, *, with_parts: bool) -> OpenChord | None:
        return self._retry_through_outage(
            lambda: chords.read_open(self.database, group_id, with_parts=with_parts)
        )

    def _ended(self, writes: Writes, state: str, members: tuple[int, int] | None = None) -> ChordEnd:
        """An ended chord goes with its results, unless a member may still return.

        That is so if it ends before they all have, or if their messages are elsewhere and can come again.
        """
        seconds = self.expires or _DAY
        return ChordEnd(state, seconds if members and writes.ends_message else max(seconds, _DAY), members)

    def _join(self, group_id: str, body: Any, too_large: bool) -> None:
        """Add the chord's end, and its body or its failure, to the writes of its last member.

        A body for another broker is sent before the end, so a crash repeats it and cannot lose it.
        """
        writes = endings.collected_writes(self.database)
        assert writes is not None
        chord = self._read(group_id, with_parts=not too_large)
        if chord is None:
            return
        body = maybe_signature(body, app=self.app)
        if too_large:
            writes.chord_ends[group_id] = self._ended(writes, "failed")
            each = self._retry_through_outage(lambda: chords.tags_of_parts(self.database, group_id))
            own = [part.tags for part in writes.parts if part.group_id == group_id]
            with passing_on(tags.shared(map(tags.from_column, [*own, *each]))):
                self._fail_as_too_large(group_id, body)
            return
        members = (len(chord.parts), chord.added)
        parts = _merged(chord.parts, [part for part in writes.parts if part.group_id == group_id])
        if chord.size is not None and len(parts) >= chord.size + chord.added:
            earlier = len(writes.parts)
            with passing_on(_tags_of_body(parts)):
                state = self._call_body(group_id, chord._replace(parts=parts), body)
            writes.chord_ends[group_id] = self._ended(writes, state, members)
            if any(part.state != states.SUCCESS for part in parts):
                for outer in writes.parts[earlier:]:
                    self._note_failure(outer, inner_chord=group_id)
                # An ending does not store its part of a chord that it ends, but a resume needs them all.
                stored, kept_id = set(chord.parts), chords.KEPT + group_id
                writes.parts += [
                    part._replace(group_id=kept_id, max_bytes=None) for part in parts if part not in stored
                ]

    def _call_body(self, group_id: str, chord: OpenChord, body: Any) -> str:
        self._record_history(group_id, chord, body)
        try:
            self._send(body, self._values(chord, body))
        except (ConnectionLost, OperationalError):
            # No fault of the chord's: it stays open for this member's next delivery.
            raise
        except SizeLimitError:
            return self._fail_as_too_large(group_id, body)
        except Exception as error:
            failure = error if isinstance(error, ChordError) else ChordError(f"Callback error: {error!r}")
            # Not the error of a member, which may quote a secret that only that member's worker knew of.
            logger.error("Chord %r has failed: %s", group_id, str(failure).partition(" raised ")[0])
            self.chord_error_from_stack(body, failure)
            return "failed"
        return "succeeded"

    def _record_history(self, group_id: str, chord: OpenChord, body: Any) -> None:
        history = settings.history(self.app.conf)
        if history.mode != "off":
            members = [part.task_id for part in chord.parts]
            ids = ((task.get("options") or {}).get("task_id") for task in signatures.first_tasks(body))
            first = [str(task_id) for task_id in ids if task_id]
            # An id that the database cannot hold is refused when the body is sent.
            with contextlib.suppress(StatementError):
                self._retry_through_outage(
                    lambda: chords.record_history(self.database, group_id, history.days, members, first)
                )

    def _send(self, body: Any, values: list[Any], *, blocked: bool = False) -> None:
        """Enqueue all of the body, or nothing."""
        writes = endings.collected_writes(self.database)
        assert writes is not None
        sent = Writes(ends_message=writes.ends_message)
        with endings.collecting(Collector(self.database, sent)), publishing.batch():
            body.delay(values)
        (writes.blocked if blocked else writes.messages).extend(sent.messages)
        writes.chords += sent.chords
        writes.chord_sizes += sent.chord_sizes
        writes.parts += sent.parts
        writes.joins.update(sent.joins)

    def _fail_as_too_large(self, group_id: str, body: Any) -> str:
        logger.error("Chord %r has failed. %s", group_id, TOO_LARGE)
        if (writes := endings.collected_writes(self.database)) and writes.ends_message:
            with contextlib.suppress(SizeLimitError):
                # A worker ends this message without running it, so the body gets a dead letter.
                self._send(body, [], blocked=True)
                return "failed"
        try:
            raise ChordError(TOO_LARGE)
        except ChordError as error:
            self.chord_error_from_stack(body, error)
        return "failed"

    def _values(self, chord: OpenChord, body: Any) -> list[Any]:
        values = {part.task_id: self._value_of(part, body) for part in chord.parts}
        if chord.header is None:
            return list(values.values())
        unplaced = dict(values)

        def fill(node: str | list[Any]) -> Any:
            if isinstance(node, list):
                return [fill(child) for child in node]
            if node in values:
                unplaced.pop(node, None)
                return values[node]
            with allow_join_result():
                return self.app.AsyncResult(node).get(timeout=self.app.conf.result_chord_join_timeout)

        return [*fill(json.loads(chord.header)), *unplaced.values()]

    def _value_of(self, part: Part, body: Any) -> Any:
        if not part.value:
            raise ChordError("A member of the chord has been erased.")
        value, *encryption = self.decode(part.value)
        if encryption:
            return chord_parts.decrypt(self.app, EncryptedResult(value, *encryption), part.task_id, body)
        if part.state in states.EXCEPTION_STATES:
            value = self.exception_to_python(value)
        if part.state in states.PROPAGATE_STATES:
            cause = value if isinstance(value, Exception) else None
            raise ChordError(f"Dependency {part.task_id} raised {value!r}") from cause
        return value


def _merged(stored: Sequence[Part], new: Sequence[Part]) -> list[Part]:
    """In the order of the header, and then of arrival. A member's success is final."""
    parts = {part.task_id: part for part in stored}
    for part in new:
        if part.task_id not in parts or parts[part.task_id].state != states.SUCCESS:
            parts[part.task_id] = part
    return sorted(parts.values(), key=lambda part: (part.place is None, part.place or 0))


def _tags_of_body(parts: Sequence[Part]) -> tags.Tags:
    """Those that all the members share. If the chord fails with a member's error, that member's."""
    first = next((part for part in parts if part.state in states.PROPAGATE_STATES), None)
    if first is not None and first.state == states.FAILURE:
        return tags.from_column(first.tags)
    return tags.shared(tags.from_column(part.tags) for part in parts if part.value)


def _shape(result: Any) -> str | list[Any]:
    return [_shape(member) for member in result.results] if isinstance(result, ResultSet) else str(result.id)
