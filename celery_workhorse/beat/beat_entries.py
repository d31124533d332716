"""The rows in which beats record their ticks. A beat never waits for a row that another one has locked."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from celery_workhorse.beat.stored_calls import Encoded
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.connection import Connection, Row, Runner
from celery_workhorse.db.database import Database

# Two names of this length fit in one entry of an index.
_NAME_LENGTH = 500

# Even ON CONFLICT DO NOTHING would wait for a beat that is updating the row, hence the NOT EXISTS.
_ADD = """
INSERT INTO workhorse.beat_entry (app, name, times, last_tick, checked_at, seen_at)
SELECT $1, n.name, n.times, $4, $4, $4 FROM unnest($2::text[], $3::text[]) AS n (name, times)
WHERE NOT EXISTS (SELECT FROM workhorse.beat_entry e WHERE e.app = $1 AND e.name = n.name)
ORDER BY n.name ON CONFLICT DO NOTHING
"""

_COLUMNS = """e.app, e.name, e.last_tick, e.task, e.times, e.changed_at, e.resumed_at, e.next_tick,
    e.requested_at, e.paused, e.schedule_id, e.failures, e.xmin::text,
    e.sends, e.spec, e.timezone, e.seconds"""

_READ = f"SELECT {_COLUMNS} FROM workhorse.beat_entry e WHERE app = $1 AND name = ANY($2)"

# A web service or a script may set schedules under an app name that no beat has. Then the task decides.
_IS_OURS = """(e.app = $1 OR e.sends = ANY($2)
    AND NOT EXISTS (SELECT FROM workhorse.beat b WHERE b.app = e.app))"""

# All that an idle beat asks. The subquery for the time makes it a bound of the index scan.
_LOOK = f"""
WITH clock AS MATERIALIZED (SELECT clock_timestamp() AS now)
SELECT now,
    (SELECT check_at FROM workhorse.beat_entry e
     WHERE check_at <= (SELECT now + $3::interval FROM clock) AND {_IS_OURS} ORDER BY check_at LIMIT 1),
    ARRAY(SELECT name FROM workhorse.beat_entry
          WHERE app = $1 AND schedule_id IS NULL
            AND requested_at IS NOT NULL AND (retry_at > now) IS NOT TRUE)
FROM clock
"""

_CHANGE_TIMES = """
UPDATE workhorse.beat_entry SET times = $3, changed_at = checked_at WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry WHERE app = $1 AND name = $2 AND schedule_id IS NULL
    FOR UPDATE SKIP LOCKED)
RETURNING name
"""

# With the timeout, a beat that freezes or is cut off in the middle of a tick leaves it to the others.
_TIMEOUT = "set_config('idle_in_transaction_session_timeout', {}, true)"

_LOCK = f"""
SELECT {_TIMEOUT.format("$6")} FROM workhorse.beat_entry
WHERE app = $1 AND name = $2 AND last_tick = $3 AND paused = $4 AND requested_at IS NOT DISTINCT FROM $5
  AND schedule_id IS NULL
FOR UPDATE SKIP LOCKED
"""

# A tick's statements are prepared, since planning is much of its time. As the table grows, autovacuum's
# analysis has it planned again.
# Both rows are locked, so that both are read again if the schedule has just been replaced.
_LOCK_NEXT = f"""
SELECT {_TIMEOUT.format("$6")}, e.check_at, s.content_type, s.content_encoding, s.body, s.tags,
    {_COLUMNS}
FROM workhorse.beat_entry e JOIN workhorse.schedule s ON s.id = e.schedule_id
WHERE e.check_at <= $3 AND (e.check_at, e.schedule_id) > ($4, $5) AND {_IS_OURS}
ORDER BY e.check_at, e.schedule_id LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED
"""

_NO_FAILURE = "error = NULL, failures = 0, retry_at = NULL"

_RECORD = f"""
UPDATE workhorse.beat_entry
SET last_tick = coalesce($3, last_tick), next_tick = $4, changed_at = coalesce($5, changed_at),
    task = coalesce($6, task), sent_at = coalesce($7, sent_at), task_ids = coalesce($8, task_ids),
    sends = $9, spec = $10, timezone = $11, seconds = $12, requested_at = NULL, {_NO_FAILURE}
WHERE app = $1 AND name = $2
"""

# These write what a beat has found out about a row, unless that has changed since it was read.
_IF_UNCHANGED = """(app, name) IN (
    SELECT app, name FROM workhorse.beat_entry WHERE app = $1 AND name = $2 AND xmin::text = $3
    FOR UPDATE SKIP LOCKED)"""

_DESCRIBE = f"""
UPDATE workhorse.beat_entry
SET sends = $4, spec = $5, timezone = $6, seconds = $7, next_tick = $8, {_NO_FAILURE} WHERE {_IF_UNCHANGED}
"""

_NOTE_FAILURE = f"""
UPDATE workhorse.beat_entry
SET error = $4, retry_at = $5, failures = failures + 1, next_tick = coalesce(next_tick, $5),
    sends = coalesce(sends, $6)
WHERE {_IF_UNCHANGED}
"""

_MARK_SEEN = """
UPDATE workhorse.beat_entry
SET seen_at = $4, checked_at = CASE WHEN name = ANY($3) THEN $4 ELSE checked_at END
WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry WHERE app = $1 AND name = ANY($2) AND schedule_id IS NULL
    FOR UPDATE SKIP LOCKED)
"""

# A day covers a deploy that is rolled back. Another app's beats may only be down, so its rows get longer.
_PRUNE = """
DELETE FROM workhorse.beat_entry WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry
    WHERE schedule_id IS NULL AND NOT (app = $1 AND name = ANY($2))
      AND seen_at < $3::timestamptz - CASE WHEN app = $1 THEN interval '1 day' ELSE interval '90 days' END
    FOR UPDATE SKIP LOCKED)
"""

# An entry that has been sent from here keeps a later tick. One that was only added has no tick to keep.
_IMPORT = """
INSERT INTO workhorse.beat_entry AS e (app, name, task, times, last_tick, sent_at, checked_at, seen_at)
VALUES ($1, $2, $3, $4, $5, CASE WHEN $3::text IS NOT NULL THEN $5::timestamptz END, $5, clock_timestamp())
ON CONFLICT (app, name) DO UPDATE SET last_tick = excluded.last_tick, task = excluded.task,
    sent_at = excluded.sent_at, task_ids = NULL, next_tick = coalesce($6, e.next_tick)
WHERE e.task IS NULL OR e.last_tick < excluded.last_tick AND excluded.task IS NOT NULL
"""

# Of a tick's tasks, so many are kept for telling its outcome.
MOST_TASK_IDS = 1000

# Release 0.2 kept no sent_at. Until an entry is first sent, its last_tick only says when it was added.
LAST_SENT = "coalesce(e.sent_at, CASE WHEN e.task IS NOT NULL THEN e.last_tick END)"

LONG_AGO = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Times(NamedTuple):
    """When an entry is due: by a cron string in a zone, or at an interval."""

    # For any other schedule in the code, its kind.
    spec: str | None = None
    timezone: str | None = None
    seconds: float | None = None


class EntryRow(NamedTuple):
    app: str
    name: str
    last_tick: datetime
    task: str | None
    times: str
    # No tick is due before this: when the times were changed, or the end of a custom schedule's wait.
    due_after: datetime
    resumed_at: datetime
    next_tick: datetime | None
    requested_at: datetime | None
    is_paused: bool
    # None for an entry in the code.
    schedule_id: int | None
    failures: int
    # Differs after any change of the row.
    revision: str
    sends: str | None
    described: Times

    @classmethod
    def of(cls, row: Sequence[Any]) -> "EntryRow":
        values: list[Any] = [_utc(value) if isinstance(value, datetime) else value for value in row[:-3]]
        return cls._make([*values, Times(*row[-3:])])


class Look(NamedTuple):
    now: datetime
    # When the first stored schedule is to be checked, if that is soon.
    stored_at: datetime | None
    # The entries in the code that an operator wants to run now.
    requested: list[str]


class Sent(NamedTuple):
    task: str
    at: datetime
    task_ids: list[str]


class LockedSchedule(NamedTuple):
    row: EntryRow
    call: Encoded
    tags: list[str]
    # Its place in the order in which stored schedules are checked.
    position: tuple[datetime, int]


def storable(name: str) -> str:
    """A name that any database can hold and index. Different names stay different."""
    if name.isascii() and name.isprintable() and len(name) <= _NAME_LENGTH:
        return name
    escaped = ascii(name)[1:-1]
    return f"{escaped[: _NAME_LENGTH - 17]} {hashlib.sha256(escaped.encode()).hexdigest()[:16]}"


class BeatEntries:
    """The rows of one app. All names must be ``storable``, and all times are returned in UTC."""

    def __init__(self, database: Database, app: str) -> None:
        self.database = database
        self.app = app

    def now(self) -> datetime:
        return _utc(self.database.run("SELECT clock_timestamp()")[0][0])

    def look(self, tasks: Sequence[str], ahead: timedelta) -> Look:
        """``tasks`` are those of the app's code."""
        ((now, stored_at, requested),) = self.database.run(_LOOK, self.app, list(tasks), ahead)
        return Look(_utc(now), stored_at and _utc(stored_at), requested)

    def read_or_add(self, times: Mapping[str, str], now: datetime) -> list[EntryRow]:
        """``times`` is by the entries' names. One that has no row gets one that counts from ``now``."""
        rows = self.database.run(_READ, self.app, list(times))
        if len(rows) < len(times):
            self.database.run(_ADD, self.app, list(times), list(times.values()), now)
            rows = self.database.run(_READ, self.app, list(times))
        return [EntryRow.of(row) for row in rows]

    def change_times(self, name: str, times: str) -> bool:
        """False if another beat has the row locked."""
        return bool(self.database.run(_CHANGE_TIMES, self.app, name, times))

    def lock(self, transaction: Connection, row: EntryRow) -> bool:
        """False if another beat has recorded a tick or is doing so, or if an operator has acted on it."""
        unchanged = (row.last_tick, row.is_paused, row.requested_at)
        return bool(transaction.run(_LOCK, row.app, row.name, *unchanged, self._timeout))

    def lock_next_stored(
        self, transaction: Connection, tasks: Sequence[str], now: datetime, after: tuple[datetime, int]
    ) -> LockedSchedule | None:
        found = transaction.run(_LOCK_NEXT, self.app, list(tasks), now, *after, self._timeout, prepare=True)
        if not found:
            return None
        row = EntryRow.of(found[0][6:])
        return LockedSchedule(
            row, Encoded(*found[0][2:5]), found[0][5] or [], (found[0][1], row.schedule_id or 0)
        )

    @property
    def _timeout(self) -> str:
        return str(min(math.ceil(2000 * self.database.options.deadline_seconds), 2**31 - 1))

    def record(
        self,
        transaction: Connection,
        row: EntryRow,
        tick: datetime | None,
        next_tick: datetime,
        due_after: datetime | None,
        sent: Sent | None,
    ) -> None:
        ticks = (tick, next_tick, due_after, *(sent or [None] * 3))
        transaction.run(_RECORD, row.app, row.name, *ticks, row.sends, *row.described, prepare=True)

    def describe(self, row: EntryRow, task: str, times: Times, next_tick: datetime) -> None:
        """For an entry in the code that is not due. Only the commands and the dashboard read this."""
        if (row.sends, row.described, row.next_tick, row.failures) != (task, times, next_tick, 0):
            self.database.run(_DESCRIBE, row.app, row.name, row.revision, task, *times, next_tick)

    def note_failure(self, row: EntryRow, task: str | None, error: str, retry_at: datetime) -> None:
        self.database.run(_NOTE_FAILURE, row.app, row.name, row.revision, error, retry_at, task)

    def mark_seen_and_prune(self, names: Sequence[str], not_due: Sequence[str], now: datetime) -> None:
        self.database.run(_MARK_SEEN, self.app, list(names), list(not_due), now)
        self.database.run(_PRUNE, self.app, list(names), now)


def wait_and_lock(transaction: Connection, app: str, name: str) -> tuple[EntryRow, datetime] | None:
    """For an operator's action. Also returns the database's time."""
    statement = f"SELECT {_COLUMNS} FROM workhorse.beat_entry e WHERE app = $1 AND name = $2 FOR UPDATE"
    if not (found := transaction.run(statement, app, name)):
        return None
    return EntryRow.of(found[0]), _utc(transaction.run("SELECT clock_timestamp()")[0][0])


def import_tick(
    runner: Runner,
    key: tuple[str, str],
    task: str | None,
    times: str,
    tick: datetime,
    next_tick: datetime | None = None,
) -> None:
    """``key`` is the app and the name. Without ``task``, it has never run, and counts from then."""
    runner.run(_IMPORT, *key, task, times, tick, next_tick)


@dataclasses.dataclass(frozen=True)
class _OwnConnection:
    """Our connection in the place of an application's. Unlike a driver's cursor, it has a deadline."""

    connection: Connection
    is_in_transaction = True
    owner = None

    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        return self.connection.run(statement.decode(), *params, prepare=True)


@contextlib.contextmanager
def publishing_on(transaction: Connection) -> Iterator[None]:
    """Has the tasks that are enqueued inside the block join the transaction, as ``publish_on`` does."""
    caller = _OwnConnection(transaction)
    token = caller_transaction.chosen_source.set(lambda: caller)
    try:
        yield
    finally:
        caller_transaction.chosen_source.reset(token)


def _utc(moment: datetime) -> datetime:
    """The session's time zone may have clock changes, across which Python subtracts wall times."""
    return moment.astimezone(timezone.utc)
