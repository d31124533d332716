"""The rows in which beats record their ticks. A beat never waits for a row that another one has locked."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from celery_workhorse.db import caller_transaction
from celery_workhorse.db.connection import Connection, Row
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

_READ = """
SELECT name, last_tick, task, times, changed_at FROM workhorse.beat_entry WHERE app = $1 AND name = ANY($2)
"""

_CHANGE_TIMES = """
UPDATE workhorse.beat_entry SET times = $3, changed_at = checked_at WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry WHERE app = $1 AND name = $2 FOR UPDATE SKIP LOCKED)
RETURNING name
"""

# With the timeout, a beat that freezes or is cut off in the middle of a tick leaves it to the others.
_LOCK = """
SELECT set_config('idle_in_transaction_session_timeout', $4, true) FROM workhorse.beat_entry
WHERE app = $1 AND name = $2 AND last_tick = $3 FOR UPDATE SKIP LOCKED
"""

_RECORD = """
UPDATE workhorse.beat_entry
SET last_tick = $3, task = coalesce($4, task), changed_at = coalesce($5, changed_at)
WHERE app = $1 AND name = $2
"""

_MARK_SEEN = """
UPDATE workhorse.beat_entry
SET seen_at = $4, checked_at = CASE WHEN name = ANY($3) THEN $4 ELSE checked_at END
WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry WHERE app = $1 AND name = ANY($2) FOR UPDATE SKIP LOCKED)
"""

# A day covers a deploy that is rolled back. Another app's beats may only be down, so its rows get longer.
_PRUNE = """
DELETE FROM workhorse.beat_entry WHERE (app, name) IN (
    SELECT app, name FROM workhorse.beat_entry
    WHERE NOT (app = $1 AND name = ANY($2))
      AND seen_at < $3::timestamptz - CASE WHEN app = $1 THEN interval '1 day' ELSE interval '90 days' END
    FOR UPDATE SKIP LOCKED)
"""

# An entry that has been sent from here keeps a later tick. One that was only added has no tick to keep.
_IMPORT = """
INSERT INTO workhorse.beat_entry AS e (app, name, task, times, last_tick, checked_at, seen_at)
VALUES ($1, $2, $3, $4, $5, $5, clock_timestamp())
ON CONFLICT (app, name) DO UPDATE SET last_tick = excluded.last_tick, task = excluded.task
WHERE e.task IS NULL OR e.last_tick < excluded.last_tick
"""


class EntryRow(NamedTuple):
    name: str
    last_tick: datetime
    task: str | None
    times: str
    # No tick is due before this: when the times were changed, or the end of a custom schedule's wait.
    due_after: datetime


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

    def read_or_add(self, times: Mapping[str, str], now: datetime) -> list[EntryRow]:
        """``times`` is by the entries' names. One that has no row gets one that counts from ``now``."""
        rows = self.database.run(_READ, self.app, list(times))
        if len(rows) < len(times):
            self.database.run(_ADD, self.app, list(times), list(times.values()), now)
            rows = self.database.run(_READ, self.app, list(times))
        return [
            EntryRow(name, _utc(last_tick), task, stored, _utc(changed_at))
            for name, last_tick, task, stored, changed_at in rows
        ]

    def change_times(self, name: str, times: str) -> bool:
        """False if another beat has the row locked."""
        return bool(self.database.run(_CHANGE_TIMES, self.app, name, times))

    @contextlib.contextmanager
    def recording(
        self, row: EntryRow, tick: datetime, task: str | None, due_after: datetime | None
    ) -> Iterator[Connection | None]:
        """The transaction that records a tick. None if another beat has recorded one or is doing so."""
        timeout = min(math.ceil(2000 * self.database.options.deadline_seconds), 2**31 - 1)
        with self.database.transaction() as connection:
            if not connection.run(_LOCK, self.app, row.name, row.last_tick, str(timeout)):
                yield None
                return
            yield connection
            # Last, so that it raises if the block has hidden an error that aborted the transaction.
            connection.run(_RECORD, self.app, row.name, tick, task, due_after)

    def mark_seen_and_prune(self, names: Sequence[str], not_due: Sequence[str], now: datetime) -> None:
        self.database.run(_MARK_SEEN, self.app, list(names), list(not_due), now)
        self.database.run(_PRUNE, self.app, list(names), now)

    def import_tick(self, name: str, task: str, times: str, tick: datetime) -> None:
        self.database.run(_IMPORT, self.app, name, task, times, tick)


@dataclasses.dataclass(frozen=True)
class _OwnConnection:
    """Our connection in the place of an application's. Unlike a driver's cursor, it has a deadline."""

    connection: Connection
    is_in_transaction = True
    owner = None

    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        return self.connection.run(statement.decode(), *params)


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
