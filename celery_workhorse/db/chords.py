"""Recording each member of a chord, and ending the chord exactly once."""

from typing import NamedTuple

from celery_workhorse.db import caller_transaction
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database

# One snapshot for both tables: an end that commits meanwhile cannot leave the chord open but empty.
_READ = """
SELECT NULL, NULL, header, size, added, -1 AS group_index, -1 AS arrival, NULL AS tags
FROM workhorse.chord WHERE group_id = $1 AND state = 'open'
UNION ALL
SELECT task_id, state, value, NULL, NULL, group_index, arrival, tags
FROM workhorse.chord_part WHERE group_id = $1 AND $2
ORDER BY group_index, arrival
"""

_NEEDS = """
SELECT FROM workhorse.chord WHERE group_id = $1 AND state = 'open' AND (
    returned >= size + added
    OR NOT EXISTS (SELECT FROM workhorse.chord_part WHERE group_id = $1 AND task_id = $2))
"""


# An open chord that has a kept copy was applied again, so the copy is of an earlier run.
_NOTE_FAILURE = """
WITH noted AS (
    INSERT INTO workhorse.chord_failure
    SELECT group_id, $2::text, cause FROM workhorse.chord, (
        SELECT $4::text WHERE $4 IS NOT NULL
        UNION SELECT task_id FROM workhorse.chord_failure WHERE group_id = $5) causes (cause)
    WHERE group_id = $1 AND state = 'open'
    ON CONFLICT DO NOTHING RETURNING 1
)
SELECT workhorse.delete_chords(ARRAY[$3::text]) FROM noted LIMIT 1
"""

# It serves only a picture, so it need not wait for the disk.
_RECORD_HISTORY = """
INSERT INTO workhorse.chord_history (group_id, expires_at, members, body)
SELECT $1, now() + $2 * interval '1 day', $3, $4 FROM set_config('synchronous_commit', 'off', true)
ON CONFLICT (group_id) DO UPDATE
SET expires_at = excluded.expires_at, members = excluded.members, body = excluded.body, ended_at = now()
"""

# Begins the id under which a failed chord is kept. See functions/end_chord.sql.
KEPT = "failed:"


class ChordStart(NamedTuple):
    group_id: str
    seconds: float
    # The header's shape, where it nests groups.
    header: bytes | None
    body: bytes | None


class ChordSize(NamedTuple):
    group_id: str
    seconds: float
    size: int


class Part(NamedTuple):
    """What one member has returned."""

    group_id: str
    task_id: str
    place: int | None
    state: str
    # Empty for a member that has been erased.
    value: bytes
    seconds: float = 0
    # The chord fails as soon as its parts are larger than this together.
    max_bytes: int | None = None
    tags: tuple[str, ...] | None = None


class ChordEnd(NamedTuple):
    state: str
    seconds: float
    # How many members had returned and been added when the chord was read. None if that does not matter.
    members: tuple[int, int] | None


class OpenChord(NamedTuple):
    header: bytes | None
    size: int | None
    added: int
    parts: list[Part]


def _producer(database: Database) -> Runner:
    """A chord's count must roll back with its members, where they are in the caller's transaction."""
    return caller_transaction.current_transaction(database, if_same=True) or database


def begin(database: Database, chord: ChordStart, *, reopen: bool) -> None:
    _producer(database).run("SELECT FROM workhorse.begin_chord($1, $2, $3, $4, $5)", *chord, reopen)


def set_size(database: Database, size: ChordSize) -> None:
    _producer(database).run("SELECT FROM workhorse.resize_chord($1, $2, $3, NULL)", *size)


def add_member(database: Database, group_id: str, keep_seconds: float, task_id: str) -> None:
    statement = "SELECT FROM workhorse.resize_chord($1, $2, NULL, $3)"
    _producer(database).run(statement, group_id, keep_seconds, task_id)


def note_failure(
    database: Database, part: Part, *, dead_task_id: str | None = None, inner_chord: str | None = None
) -> None:
    """Record which dead letters a member's failure is due to: one task's, or those of a chord inside it."""
    database.run(_NOTE_FAILURE, part.group_id, part.task_id, KEPT + part.group_id, dead_task_id, inner_chord)


def record_history(
    database: Database, group_id: str, days: float, members: list[str], body: list[str]
) -> None:
    database.run(_RECORD_HISTORY, group_id, days, members, body)


def read_open(database: Database, group_id: str, *, with_parts: bool) -> OpenChord | None:
    rows = database.run(_READ, group_id, with_parts)
    if not rows or rows[0][0] is not None:
        return None
    parts = [
        Part(group_id, task_id, place, state, value, tags=tags and tuple(tags))
        for task_id, state, value, _, _, place, _, tags in rows[1:]
    ]
    return OpenChord(rows[0][2], rows[0][3], rows[0][4], parts)


def tags_of_parts(database: Database, group_id: str) -> list[list[str] | None]:
    rows = database.run(
        "SELECT DISTINCT tags FROM workhorse.chord_part WHERE group_id = $1 AND value <> ''", group_id
    )
    return [tags for (tags,) in rows]


def read_body(database: Database, group_id: str) -> bytes | None:
    rows = database.run("SELECT body FROM workhorse.chord WHERE group_id = $1", group_id)
    return rows[0][0] if rows else None


def needs(database: Database, group_id: str, task_id: str) -> bool:
    """Whether the chord is open, and lacks either this member's part or only its end."""
    return bool(database.run(_NEEDS, group_id, task_id))
