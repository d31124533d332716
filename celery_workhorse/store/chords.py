"""Chords: members recorded by id, and an end that happens once."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.store import caller_transaction, publishing
from celery_workhorse.store.connection import Runner
from celery_workhorse.store.database import Database

_BEGIN = """
INSERT INTO workhorse.chord AS c (group_id, expires_at, header, body)
VALUES ($1, now() + $2::float8 * interval '1 s', $3, $4)
ON CONFLICT (group_id) DO UPDATE
SET state = 'open', expires_at = excluded.expires_at, header = excluded.header, body = excluded.body
WHERE c.state = 'open' OR $5
"""

_RESIZE = """
INSERT INTO workhorse.chord AS c (group_id, expires_at, size, added)
VALUES ($1, now() + $2::float8 * interval '1 s', $3, $4)
ON CONFLICT (group_id) DO UPDATE SET size = coalesce(excluded.size, c.size), added = c.added + excluded.added
WHERE c.state = 'open'
"""

# One snapshot for both tables: an end that commits meanwhile cannot leave the chord open but empty.
_READ = """
SELECT NULL, NULL, header, body, -1 AS group_index, -1 AS arrival
FROM workhorse.chord WHERE group_id = $1 AND state = 'open'
UNION ALL
SELECT task_id, state, value, NULL, group_index, arrival FROM workhorse.chord_part WHERE group_id = $1
ORDER BY group_index, arrival
"""

_NEEDS = """
SELECT FROM workhorse.chord WHERE group_id = $1 AND state = 'open' AND (
    returned >= size + added
    OR NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = $1 AND task_id = $2))
"""

_END = """
WITH ended AS (
    UPDATE workhorse.chord
    SET state = $2, size = NULL, added = 0, returned = 0, header = NULL, body = NULL,
        expires_at = now() + $3::float8 * interval '1 s'
    WHERE group_id = $1 AND state = 'open'
    RETURNING 1
), emptied AS (
    DELETE FROM workhorse.chord_part WHERE group_id = $1 AND EXISTS (SELECT FROM ended)
)
-- A worker that is stopped or cut off before its commit must not keep the chord locked.
SELECT set_config('idle_in_transaction_session_timeout', $4, true) FROM ended
"""


class Part(NamedTuple):
    task_id: str
    state: str
    value: bytes


class OpenChord(NamedTuple):
    header: bytes | None
    body: bytes | None
    parts: list[Part]


def _producer(database: Database) -> Runner:
    """A chord's count must roll back with its members, where they are in the caller's transaction."""
    return caller_transaction.current_transaction(database, if_same=True) or database


def begin(
    database: Database,
    group_id: str,
    keep_seconds: float,
    header: bytes | None,
    body: bytes | None,
    *,
    reopen: bool,
) -> None:
    _producer(database).run(_BEGIN, group_id, keep_seconds, header, body, reopen)


def set_size(database: Database, group_id: str, keep_seconds: float, size: int) -> None:
    _producer(database).run(_RESIZE, group_id, keep_seconds, size, 0)


def add_member(database: Database, group_id: str, keep_seconds: float) -> None:
    _producer(database).run(_RESIZE, group_id, keep_seconds, None, 1)


def return_part(
    database: Database, group_id: str, keep_seconds: float, index: int | None, part: Part
) -> bool:
    """True when the chord is open and every member has returned."""
    rows = database.run(
        "SELECT workhorse.return_chord_part($1, $2, $3, $4, $5, $6)",
        group_id,
        part.task_id,
        index,
        part.state,
        part.value,
        keep_seconds,
        prepare=True,
    )
    return bool(rows[0][0])


def read_open(database: Database, group_id: str) -> OpenChord | None:
    rows = database.run(_READ, group_id)
    if not rows or rows[0][0] is not None:
        return None
    return OpenChord(rows[0][2], rows[0][3], [Part(*row[:3]) for row in rows[1:]])


def read_body(database: Database, group_id: str) -> bytes | None:
    rows = database.run("SELECT body FROM workhorse.chord WHERE group_id = $1", group_id)
    return rows[0][0] if rows else None


def needs(database: Database, group_id: str, task_id: str) -> bool:
    """Whether the chord is open, and lacks either this member's part or only its end."""
    return bool(database.run(_NEEDS, group_id, task_id))


def end(
    database: Database,
    group_id: str,
    state: str,
    keep_seconds: float,
    messages: Sequence[publishing.Outgoing],
) -> None:
    """End the chord and enqueue what follows it, in one transaction; or neither, if it has ended."""
    with database.transaction() as connection:
        if connection.run(_END, group_id, state, keep_seconds, f"{connection.deadline:f}s"):
            publishing.publish_many(connection, messages, wake="always" if database.options.notify else None)
