"""Reading and changing the rows of beat's entries."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from celery_workhorse.beat import beats
from celery_workhorse.beat.beat_entries import LAST_SENT
from celery_workhorse.beat.stored_calls import Encoded
from celery_workhorse.contracts.tags import Tags, to_column
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import Where, read

# The row of an entry that was removed from the code stays for a day. It counts only while one of its app's
# latest beats has it. Those of release 0.2 do not say what they have.
_EXISTS = f"""(e.schedule_id IS NOT NULL OR NOT EXISTS (SELECT FROM workhorse.beat b WHERE b.app = e.app)
    OR EXISTS (SELECT FROM workhorse.beat b WHERE b.app = e.app AND e.name = ANY (b.entries)
        AND b.seen_at > (SELECT max(seen_at) FROM workhorse.beat WHERE app = e.app) - {beats.SILENCE}))"""

# A beat of release 0.2 sends a tick without writing the next one.
_NEXT = """least(e.requested_at,
    CASE WHEN NOT e.paused AND (e.next_tick > e.last_tick OR e.error IS NOT NULL) THEN e.next_tick END)"""

_IS_OVERDUE = f"{_NEXT} <= (SELECT clock_timestamp() - interval '1 min')"

_STATE = f"""CASE WHEN e.error IS NOT NULL THEN 'failing' WHEN e.paused THEN 'paused'
    WHEN {_IS_OVERDUE} THEN 'overdue' ELSE 'active' END"""

STATES = ("active", "paused", "overdue", "failing")

_FROM = "workhorse.beat_entry e LEFT JOIN workhorse.schedule s ON s.id = e.schedule_id"

_ROWS = f"""
SELECT e.name, e.app, CASE WHEN e.schedule_id IS NULL THEN 'code' ELSE 'stored' END, {_STATE},
    coalesce(e.sends, e.task), e.spec, e.timezone, e.seconds, e.paused, {LAST_SENT}, {_NEXT}, e.error,
    s.tags, coalesce(e.task_ids, '{{}}')
FROM {_FROM}
"""

# An app without any beat has its stored schedules sent by other apps' beats, so an error comes from those.
_OVERDUE = f"""
SELECT app, cause, count(*), (array_agg(name ORDER BY due, name))[:$1],
    (array_agg(error ORDER BY due, name))[:$1], extract(epoch FROM clock_timestamp() - min(due))::float8
FROM (
    SELECT e.app, e.name, e.error, {_NEXT} AS due, CASE
        WHEN e.error IS NOT NULL AND known.is_live IS NOT FALSE THEN 'failing'
        WHEN known.is_live THEN 'behind' ELSE 'no_beat' END AS cause
    FROM workhorse.beat_entry e
        LEFT JOIN (SELECT app, bool_or({beats.IS_LIVE}) AS is_live FROM workhorse.beat b GROUP BY 1) known
        USING (app)
    WHERE {_IS_OVERDUE} AND {_EXISTS}
) overdue GROUP BY 1, 2 ORDER BY 1, 2
"""

CAUSES = ("no_beat", "failing", "behind")

_BEATS = f"""
SELECT app, coalesce(array_agg(hostname ORDER BY hostname) FILTER (WHERE {beats.IS_LIVE}), '{{}}'),
    max(seen_at)
FROM workhorse.beat b GROUP BY 1 ORDER BY 1
"""

_KEY = "app = $1 AND name = $2"
_NO_FAILURE = "error = NULL, failures = 0, retry_at = NULL"


class Filter(NamedTuple):
    # A part of the name, or the whole of the task's name, of a tag or of a tag's value.
    search: str | None = None
    task: str | None = None
    state: str | None = None
    tags: Tags | None = None


class Row(NamedTuple):
    name: str
    app: str
    source: str
    state: str
    task: str | None
    spec: str | None
    timezone: str | None
    seconds: float | None
    paused: bool
    last_tick: datetime | None
    next_tick: datetime | None
    error: str | None
    tags: list[str] | None
    task_ids: list[str]


class Overdue(NamedTuple):
    app: str
    cause: str
    total: int
    # Of those that have waited longest.
    names: list[str]
    errors: list[str | None]
    seconds: float


class Beats(NamedTuple):
    app: str
    # The host of each that is live.
    live: list[str]
    last_seen_at: datetime


def _where(chosen: Filter) -> Where:
    return (
        Where([_EXISTS])
        .add(
            "(strpos(lower(e.name), lower(?::text)) > 0 OR e.sends = ?::text OR s.tags IS NOT NULL AND EXISTS"
            " (SELECT FROM unnest(s.tags) tag WHERE ?::text IN (tag, substr(tag, strpos(tag, '=') + 1))))",
            chosen.search,
        )
        .add(
            "(e.sends = ? OR EXISTS"
            " (SELECT FROM unnest(s.versions) key WHERE substr(key, strpos(key, ' ') + 1) = ?))",
            chosen.task,
        )
        .add(f"{_STATE} = ?", chosen.state)
        .add("s.tags @> ?::text[]", to_column(chosen.tags))
    )


def page(
    database: Database, chosen: Filter, after: tuple[str, str] | None, *, backwards: bool, limit: int
) -> list[Row]:
    """``after`` is a name and an app."""
    where, (beyond, order) = _where(chosen), ("<", "DESC") if backwards else (">", "ASC")
    if after:
        where.conditions.append(f"(e.name, e.app) {beyond} ({', '.join(map(where.param, after))})")
    statement = f"{_ROWS} WHERE {where} ORDER BY e.name {order}, e.app {order} LIMIT {where.param(limit)}"
    return [Row._make(row) for row in read(database, statement, *where.params)]


def count(database: Database, chosen: Filter) -> int:
    where = _where(chosen)
    return int(read(database, f"SELECT count(*) FROM {_FROM} WHERE {where}", *where.params)[0][0])


def named(database: Database, names: Sequence[str], app: str | None) -> list[Row]:
    where = Where([_EXISTS]).add("e.name = ANY (?)", list(names)).add("e.app = ?", app)
    return [Row._make(row) for row in read(database, f"{_ROWS} WHERE {where} ORDER BY e.app", *where.params)]


def call(database: Database, row: Row) -> Encoded | None:
    statement = f"SELECT content_type, content_encoding, body FROM workhorse.schedule WHERE {_KEY}"
    return next(map(Encoded._make, read(database, statement, row.app, row.name)), None)


def overdue(database: Database, most_names: int) -> list[Overdue]:
    return [Overdue._make(row) for row in read(database, _OVERDUE, most_names)]


def beats_by_app(database: Database) -> list[Beats]:
    return [Beats._make(row) for row in read(database, _BEATS)]


def pause(runner: Runner, app: str, name: str) -> bool:
    """This and the next ones wait for a tick that is being sent. They return whether the row has changed."""
    return _update(runner, f"paused = true, requested_at = NULL, {_NO_FAILURE}", "NOT paused", app, name)


def resume(runner: Runner, app: str, name: str, now: datetime, next_tick: datetime | None) -> bool:
    """Without ``next_tick``, the beat that has the entry's schedule will work it out."""
    changes = "paused = false, resumed_at = $3, next_tick = coalesce($4, greatest(next_tick, $3))"
    return _update(runner, changes, "paused", app, name, now, next_tick)


def request_run(runner: Runner, app: str, name: str) -> bool:
    changes = "requested_at = coalesce(requested_at, clock_timestamp()), retry_at = NULL"
    return _update(runner, changes, "true", app, name)


def delete_entry_in_code(runner: Runner, app: str, name: str) -> bool:
    statement = f"DELETE FROM workhorse.beat_entry WHERE {_KEY} AND schedule_id IS NULL RETURNING true"
    return bool(runner.run(statement, app, name))


def _update(runner: Runner, changes: str, condition: str, *params: Any) -> bool:
    statement = f"UPDATE workhorse.beat_entry SET {changes} WHERE {_KEY} AND {condition} RETURNING true"
    return bool(runner.run(statement, *params))
