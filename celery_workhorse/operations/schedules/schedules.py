"""Beat's entries as an operator sees them, and the audited actions on them."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.beat import beat_entries, stored_rows, stored_times
from celery_workhorse.beat.beat_entries import storable
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.headers import VERSION
from celery_workhorse.db import audit
from celery_workhorse.db.connection import Connection
from celery_workhorse.message import UndecodableError
from celery_workhorse.operations import decoding, paging, redacted_fields, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import BadRequest, NotFound, Refused
from celery_workhorse.operations.schedules import outcomes, sql
from celery_workhorse.operations.schedules.sql import STATES, Filter

__all__ = ["STATES", "Filter"]

# Not the others: a header can hold a token that no contract names.
_OPTIONS = ("queue", "priority", "countdown", "expires")

_MOST_STEPS = 100


class Schedule(NamedTuple):
    name: str
    app: str
    # "code" or "stored".
    source: str
    state: str
    # Of a stored canvas, its first task.
    task: str | None
    # None for an entry that only beats of release 0.2 have had.
    schedule: str | None
    timezone: str | None
    paused: bool
    last_tick: datetime | None
    last_outcome: str | None
    last_task_id: str | None
    next_tick: datetime | None
    error: str | None
    # Each is NAME=VALUE. The tasks of a canvas may have different values for one name.
    tags: list[str]


class Page(NamedTuple):
    schedules: list[Schedule]
    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


class Step(NamedTuple):
    task: str
    version: Any
    options: dict[str, Any]
    call: redacted_fields.Call


class Detail(NamedTuple):
    schedule: Schedule
    # The tasks of a stored schedule, with their callbacks.
    steps: list[Step]
    # Why they are not shown, or not all of them.
    not_shown: str | None


def page(admin: Admin, chosen: Filter, position: paging.Position) -> Page:
    if chosen.state not in (None, *STATES):
        raise BadRequest(f"A schedule's state is one of: {', '.join(STATES)}.", field="state")
    after, backwards = _key_of(position.cursor), position.before is not None
    found = sql.page(admin.database, chosen, after, backwards=backwards, limit=position.limit + 1)
    rows, place = paging.cut(found, position, _cursor_of, lambda: sql.count(admin.database, chosen))
    return Page(_with_outcomes(admin, rows), *place)


def _cursor_of(row: sql.Row) -> str:
    return base64.urlsafe_b64encode(json.dumps([row.name, row.app], ensure_ascii=False).encode()).decode()


def _key_of(cursor: str | None) -> tuple[str, str] | None:
    if cursor is None:
        return None
    try:
        name, app = json.loads(base64.urlsafe_b64decode(cursor))
    except (RecursionError, TypeError, ValueError):
        raise paging.foreign(cursor) from None
    return str(name), str(app)


def _with_outcomes(admin: Admin, rows: Sequence[sql.Row]) -> list[Schedule]:
    states = outcomes.states_of(admin, [task_id for row in rows for task_id in row.task_ids])
    return [_shown(row, states) for row in rows]


def _shown(row: sql.Row, states: Mapping[str, str]) -> Schedule:
    outcome, task_id = outcomes.of_tick(row.task_ids, states) if row.last_tick else (None, None)
    return Schedule(
        *row[:5],
        row.spec if row.seconds is None else _interval_in_words(row.seconds),
        row.timezone,
        row.paused,
        row.last_tick,
        outcome,
        task_id,
        row.next_tick,
        row.error,
        row.tags or [],
    )


def _interval_in_words(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next((one for one in units if seconds % one[1] == 0), ("s", 1))
    return f"every {seconds / size:.12g}{unit}"


def _find(admin: Admin, name: str, app: str | None) -> sql.Row:
    """Without ``app``, that of any app. If several have the name, that of the app which the command has."""
    found = sql.named(admin.database, [name, storable(name)], app)
    if not found:
        raise NotFound(f"There is no schedule {name!r}. One in the code is known once a beat has started.")
    own = [row for row in found if row.app == storable(str(admin.app.main or ""))]
    if len(found) > 1 and not own:
        apps = ", ".join(repr(row.app) for row in found)
        raise BadRequest(f"Several apps have a schedule {name!r}: {apps}. Say which.", field="app")
    return (own or found)[0]


def show(admin: Admin, name: str, app: str | None = None) -> Detail:
    row = _find(admin, name, app)
    (schedule,) = _with_outcomes(admin, [row])
    if (stored := sql.call(admin.database, row)) is None:
        return Detail(schedule, [], "Its arguments are in the app's code.")
    found: list[tuple[signatures.Signature, signatures.Supplied]] = []

    def note(signature: signatures.Signature, supplied: signatures.Supplied) -> signatures.Signature:
        found.append((signature, supplied))
        return signature

    try:
        signatures.rewrite(stored.signature(None), note, 0)
    except UndecodableError as error:
        return Detail(schedule, [], f"Its arguments are not shown. {error}")
    reader = redacted_fields.Reader(admin, "", lambda _: None)
    steps = [
        Step(
            one["task"],
            decoding.showable(one["options"].get(VERSION)),
            decoding.showable({key: one["options"][key] for key in _OPTIONS if key in one["options"]}),
            reader.unsent_call(one, supplied),
        )
        for one, supplied in found[:_MOST_STEPS]
    ]
    more = len(found) - len(steps)
    return Detail(schedule, steps, f"It has {more:,} more tasks." if more else None)


def pause(admin: Admin, name: str, app: str | None = None) -> bool:
    """Once this has returned, no tick is sent. False if it was paused already."""
    row = _find(admin, name, app)
    return _act(admin, "pause", row, lambda connection: sql.pause(connection, row.app, row.name))


def resume(admin: Admin, name: str, app: str | None = None) -> bool:
    """The ticks of the pause are not made up for. False if it was not paused."""
    row = _find(admin, name, app)

    def change(connection: Connection) -> bool:
        if (locked := beat_entries.wait_and_lock(connection, row.app, row.name)) is None:
            return False
        entry, now = locked
        next_tick = None
        if entry.schedule_id is not None:
            timetable = stored_times.parse(admin.app, entry.described).timetable
            next_tick = timetable.due(entry._replace(resumed_at=now), now).next_check
        return sql.resume(connection, row.app, row.name, now, next_tick)

    return _act(admin, "resume", row, change)


def run_now(admin: Admin, name: str, app: str | None = None) -> bool:
    """A beat sends it, even if it is paused, and its ticks stay where they are. False if no beat runs."""
    row = _find(admin, name, app)
    _act(admin, "run", row, lambda connection: sql.request_run(connection, row.app, row.name))
    beats = sql.beats_by_app(admin.database)
    return any(one.live for one in [one for one in beats if one.app == row.app] or beats)


def run_in_words(name: str, has_beat: bool) -> str:
    return (
        f"A beat sends {name!r} within a second."
        if has_beat
        else f"No beat runs. The next one sends {name!r}."
    )


def delete(admin: Admin, name: str, app: str | None = None) -> None:
    """An entry in the code can be deleted only once no beat has it, as when its app is gone."""
    row = _find(admin, name, app)
    if row.source == "code" and stored_rows.now_and_is_in_code(admin.database, row.app, row.name)[1]:
        raise Refused(
            f"The schedule {name!r} is in the code of a beat that runs. Remove it there, or pause it."
        )
    change = sql.delete_entry_in_code if row.source == "code" else stored_rows.delete
    _act(admin, "delete", row, lambda connection: change(connection, row.app, row.name))


def _act(admin: Admin, verb: str, row: sql.Row, change: Callable[[Connection], bool]) -> bool:
    with statements.transaction(admin.database) as connection:
        if has_changed := change(connection):
            audit.record(connection, admin.actor, f"{verb}_schedule", row.name, app=row.app)
    return has_changed
