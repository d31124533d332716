"""Native chords: the last member to return enqueues the body, once."""

import contextlib
import json
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from celery import current_task, states
from celery.backends import base
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet, allow_join_result
from kombu.exceptions import EncodeError, OperationalError
from kombu.utils.encoding import ensure_bytes

from celery_workhorse.store import chords, publishing
from celery_workhorse.store.database import Database
from celery_workhorse.store.errors import ConnectionLost
from celery_workhorse.store.identity import is_same_database
from celery_workhorse.store.outages import retry_through_outage

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DAY = 86400.0

# A member may be due in weeks; the chord must still be there then, whatever result_expires says.
_OPEN_SECONDS = 30 * _DAY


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
        # A signature that is applied again runs again, but a redelivered task must not end its chord twice.
        repeat = bool(current_task and (current_task.request.delivery_info or {}).get("redelivered"))
        self._retry_through_outage(
            lambda: chords.begin(
                self.database, group_id, self._open_seconds, shape, spare_body, reopen=not repeat
            )
        )

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._retry_through_outage(
            lambda: chords.set_size(self.database, group_id, self._open_seconds, chord_size)
        )

    def add_to_chord(self, group_id: str, result: Any) -> None:
        # Not repeated after a lost reply: counting a member twice would hang the chord.
        chords.add_member(self.database, group_id, self._open_seconds)

    def chord_body(self, group_id: str) -> Any:
        """The body of an open chord, for a member that is too damaged to name it."""
        raw = self._retry_through_outage(lambda: chords.read_body(self.database, group_id))
        return raw and self.decode(raw)

    def chord_needs(self, group_id: str, task_id: str) -> bool:
        return self._retry_through_outage(lambda: chords.needs(self.database, group_id, task_id))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **_: Any) -> None:
        if not (request.group and request.id):
            return
        value = ensure_bytes(self.encode([self.encode_result(result, state)]))
        part = chords.Part(request.id, state, value)
        if self._retry_through_outage(
            lambda: chords.return_part(
                self.database, request.group, self._open_seconds, request.group_index, part
            )
        ):
            self._end_chord(request.group, maybe_signature(request.chord, app=self.app))

    @property
    def _open_seconds(self) -> float:
        return max(self.expires or 0, _OPEN_SECONDS)

    def _retry_through_outage(self, action: Callable[[], T]) -> T:
        return retry_through_outage(action, self.database.outage_seconds)

    def _end_chord(self, group_id: str, body: Any) -> None:
        chord = self._retry_through_outage(lambda: chords.read_open(self.database, group_id))
        if chord is None:
            return
        with publishing.collect() as following:
            state = self._call_body(group_id, chord, body)
        ours = []
        for database, outbox in following.outboxes.items():
            if is_same_database(self.database, database):
                ours += outbox.messages
            else:
                # No transaction spans both. Before the end, so that a crash repeats it and cannot lose it.
                outbox.flush()
        keep = max(self.expires or 0, _DAY)
        self._retry_through_outage(lambda: chords.end(self.database, group_id, state, keep, ours))

    def _call_body(self, group_id: str, chord: chords.OpenChord, body: Any) -> str:
        try:
            with publishing.batch():
                body.delay(self._join(chord))
        except (ConnectionLost, OperationalError):
            # No fault of the chord's: it stays open for this member's next delivery.
            raise
        except Exception as error:
            failure = error if isinstance(error, ChordError) else ChordError(f"Callback error: {error!r}")
            logger.error("Chord %r raised: %r", group_id, failure)
            self.chord_error_from_stack(body, failure)
            return "failed"
        return "succeeded"

    def _join(self, chord: chords.OpenChord) -> list[Any]:
        values = {part.task_id: self._value_of(part) for part in chord.parts}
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

    def _value_of(self, part: chords.Part) -> Any:
        (value,) = self.decode(part.value)
        if part.state in states.EXCEPTION_STATES:
            value = self.exception_to_python(value)
        if part.state in states.PROPAGATE_STATES:
            cause = value if isinstance(value, Exception) else None
            raise ChordError(f"Dependency {part.task_id} raised {value!r}") from cause
        return value


def _shape(result: Any) -> str | list[Any]:
    return [_shape(member) for member in result.results] if isinstance(result, ResultSet) else result.id
