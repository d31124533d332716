"""The statements on stored schedules. Whoever changes one locks its call first, and then its entry."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.beat import beats
from celery_workhorse.beat.beat_entries import Times
from celery_workhorse.beat.stored_calls import Encoded
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database

# One batch: this many small calls, or what may be held in memory of large ones.
_BATCH_ROWS, _BATCH_BYTES = 500, 32 * 1024 * 1024

_IS_IN_CODE = f"""
SELECT clock_timestamp(),
    EXISTS (SELECT FROM workhorse.beat b WHERE b.app = $1 AND {beats.IS_LIVE} AND $2 = ANY (b.entries))
"""

# With the same times it goes on as it was, so an app may set all its schedules at each start. With others,
# none of them counts as missed, unless it lies after a tick that is still due. A beat then works that out.
_SET = """
WITH call AS (
    INSERT INTO workhorse.schedule AS s
        (app, name, imported, versions, tags, content_type, content_encoding, body)
    VALUES ($1, $2, $3, $4::text[], nullif($5::text[], '{}'), $6, $7, $8)
    ON CONFLICT (app, name) DO UPDATE
    SET (set_at, imported, versions, tags, content_type, content_encoding, body)
        = (excluded.set_at, excluded.imported, excluded.versions, excluded.tags, excluded.content_type,
           excluded.content_encoding, excluded.body)
    WHERE s.imported OR NOT excluded.imported
    RETURNING id, app, name
)
INSERT INTO workhorse.beat_entry AS e
    (app, name, schedule_id, sends, spec, timezone, seconds, times, last_tick, checked_at, next_tick, seen_at)
SELECT app, name, id, $9::text, $10::text, $11::text, $12::float8, $13::text, $14::timestamptz,
    $14::timestamptz, $15::timestamptz, 'infinity'
FROM call
ON CONFLICT (app, name) DO UPDATE SET (schedule_id, sends, spec, timezone, seconds, times, seen_at)
        = (excluded.schedule_id, excluded.sends, excluded.spec, excluded.timezone, excluded.seconds,
           excluded.times, excluded.seen_at),
    error = NULL, failures = 0, retry_at = NULL,
    changed_at = CASE WHEN e.times = excluded.times THEN e.changed_at
        ELSE least(excluded.checked_at, CASE WHEN NOT e.paused THEN e.next_tick - interval '1 us' END) END,
    next_tick = CASE
        WHEN e.schedule_id IS NULL THEN excluded.checked_at
        WHEN (e.times, e.seconds) IS NOT DISTINCT FROM (excluded.times, excluded.seconds) THEN e.next_tick
        WHEN excluded.seconds IS NOT NULL THEN greatest(
            e.last_tick + excluded.seconds * interval '1 s', least(e.next_tick, excluded.checked_at))
        WHEN e.next_tick <= excluded.checked_at THEN e.next_tick
        ELSE excluded.next_tick END
RETURNING true
"""

_SCAN = f"""
SELECT id, app, name, (SELECT sends FROM workhorse.beat_entry WHERE schedule_id = id),
    content_type, content_encoding, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY id) - octet_length(body) AS before FROM (
        SELECT * FROM workhorse.schedule WHERE id > $1 AND ($2::text[] IS NULL OR versions && $2)
        ORDER BY id LIMIT {_BATCH_ROWS}) s
) summed WHERE before < {_BATCH_BYTES} ORDER BY id
"""

_REPLACE = """
UPDATE workhorse.schedule SET versions = $3, body = $4 WHERE id = (
    SELECT id FROM workhorse.schedule WHERE id = $1 AND sha256(body) = $2 FOR NO KEY UPDATE SKIP LOCKED)
RETURNING true
"""


class NewSchedule(NamedTuple):
    app: str
    name: str
    versions: list[str]
    tags: list[str]
    call: Encoded
    sends: str
    times: Times
    # As a timetable has them.
    fixed_times: str
    now: datetime
    first_tick: datetime


class StoredCall(NamedTuple):
    id: int
    app: str
    name: str
    # Its first task.
    sends: str
    call: Encoded


def now_and_is_in_code(database: Database, app: str, name: str) -> tuple[datetime, bool]:
    """The database's time, and whether a live beat has an entry of that name in its code."""
    ((now, is_in_code),) = database.run(_IS_IN_CODE, app, name)
    return now, is_in_code


def write(runner: Runner, new: NewSchedule, *, imported: bool = False) -> bool:
    """False if it is ``imported``, and the app has set that name."""
    call = (new.app, new.name, imported, new.versions, new.tags, *new.call)
    return bool(runner.run(_SET, *call, new.sends, *new.times, new.fixed_times, new.now, new.first_tick))


def set_tags(runner: Runner, app: str, name: str, tags: Iterable[str]) -> None:
    statement = "UPDATE workhorse.schedule SET tags = $3 WHERE app = $1 AND name = $2"
    runner.run(statement, app, name, sorted(tags))


def delete(runner: Runner, app: str, name: str) -> bool:
    statement = "DELETE FROM workhorse.schedule WHERE app = $1 AND name = $2 RETURNING true"
    return bool(runner.run(statement, app, name))


def count(database: Database) -> int:
    return int(database.run("SELECT count(*) FROM workhorse.schedule")[0][0])


def count_by_version(runner: Runner) -> dict[str, int]:
    """The keys are those of ``stored_calls.version_key``."""
    return dict(runner.run("SELECT key, count(*) FROM workhorse.schedule, unnest(versions) key GROUP BY 1"))


def scan(database: Database, versions: list[str] | None = None) -> Iterator[list[StoredCall]]:
    """Those of all apps, or those that have one of these versions."""
    after = 0
    while rows := database.run(_SCAN, after, versions):
        after = rows[-1][0]
        yield [StoredCall(row[0], row[1], row[2], row[3], Encoded(*row[4:])) for row in rows]


def replace_calls(
    runner: Runner, changes: Sequence[tuple[StoredCall, list[str], Encoded]]
) -> list[StoredCall]:
    """Gives each its new versions and call. Leaves and returns those that are locked or have changed."""
    return [
        old
        for old, versions, new in changes
        if not runner.run(_REPLACE, old.id, hashlib.sha256(old.call.body).digest(), versions, new.body)
    ]
