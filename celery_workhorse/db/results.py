"""Stored results and groups."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.connection import Connection
from celery_workhorse.db.database import Database

# A task id, the number of the store that wrote the result, and its encoded meta.
Stored = tuple[str, int, bytes]


class Result(NamedTuple):
    """The arguments of ``workhorse.store_result``."""

    task_id: str
    state: str
    task: str | None
    attempt: int | None
    seconds: float | None
    content_type: str
    meta: bytes
    tags: list[str] | None = None


_STORE = "SELECT workhorse.store_result($1, $2, $3, $4, $5, $6, $7, $8)"
_STORE_IF_HELD = _STORE + " WHERE (SELECT consumer FROM workhorse.message WHERE id = $10) = $9"

# Celery lets a revoke overwrite these states. A message's mark tells of a start that has stored no state.
_HAS_NOT_STARTED = """
(SELECT state NOT IN ('PENDING', 'RECEIVED', 'RETRY', 'REJECTED') AND (expires_at <= now()) IS NOT TRUE
 FROM workhorse.result WHERE task_id = given.id) IS NOT TRUE
AND (SELECT true FROM workhorse.message WHERE task_id = given.id AND started_at IS NOT NULL LIMIT 1) IS NULL
"""

# The planner may take the tables for empty, and would then read them whole for each id.
_BY_INDEX = "SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true)"

_NOT_STARTED = f"SELECT id FROM unnest($1::text[]) given (id) WHERE {_HAS_NOT_STARTED}"

# By id, as endings and waiters lock them.
_STORE_UNLESS_STARTED = f"""
SELECT workhorse.store_result(id, state, task, attempt, seconds, content_type, meta, NULL)
FROM unnest($1::text[], $2::text[], $3::text[], $4::integer[], $5::float8[], $6::text[], $7::bytea[])
    given (id, state, task, attempt, seconds, content_type, meta)
WHERE {_HAS_NOT_STARTED} ORDER BY id
"""

# A row that is locked is being stored or watched again, and either way it is still wanted.
_UNWATCH = """
WITH watched AS (
    SELECT task_id, state IS NULL AND waiters = ARRAY[$2::text] AS is_unused FROM workhorse.result
    WHERE task_id = ANY ($1) AND $2 = ANY (waiters) FOR UPDATE SKIP LOCKED
), deleted AS (
    DELETE FROM workhorse.result WHERE task_id = ANY (ARRAY(SELECT task_id FROM watched WHERE is_unused))
), updated AS (
    UPDATE workhorse.result SET waiters = array_remove(waiters, $2)
    WHERE task_id = ANY (ARRAY(SELECT task_id FROM watched WHERE NOT is_unused))
)
SELECT set_config('synchronous_commit', 'off', true)
"""


def store(database: Database, result: Result) -> None:
    database.run(_STORE, *result, prepare=True)


def store_if_held(database: Database, result: Result, holder: str, message_id: int) -> None:
    """Store a running task's own state, unless its worker has lost the claim."""
    database.run(_STORE_IF_HELD, *result, holder, message_id)


def not_started(database: Database, task_ids: Sequence[str]) -> list[str]:
    """Those that neither run nor have a final result."""
    with database.transaction() as connection:
        connection.run(_BY_INDEX)
        return [task_id for (task_id,) in connection.run(_NOT_STARTED, list(task_ids))]


def store_unless_started(database: Database, results: Sequence[Result]) -> None:
    """In one statement. Their tags stay as they are."""
    *columns, _tags = map(list, zip(*results, strict=True))
    with database.transaction() as connection:
        connection.run(_BY_INDEX)
        connection.run(_STORE_UNLESS_STARTED, *columns)


def read(
    database: Database, task_ids: Sequence[str], *, channel: str | None = None, only_ready: bool = False
) -> list[Stored]:
    """With a channel, also ask for a notification on it at every later store."""
    return database.run(
        "SELECT * FROM workhorse.watch_results($1, $2, $3)", list(task_ids), channel, only_ready, prepare=True
    )


def unwatch(database: Database, task_ids: Sequence[str], channel: str) -> None:
    """Take back what ``read`` has asked for, and delete the rows that only recorded the wait."""
    database.run(_UNWATCH, list(task_ids), channel)


def listen(connection: Connection, channel: str) -> None:
    connection.run(f'LISTEN "{channel}"')


def forget(database: Database, task_id: str) -> None:
    database.run("DELETE FROM workhorse.result WHERE task_id = $1", task_id)


def save_group(database: Database, group_id: str, keep_seconds: float | None, meta: bytes) -> None:
    database.run(
        "INSERT INTO workhorse.result_group VALUES ($1, now() + $2::float8 * interval '1 s', $3) "
        "ON CONFLICT (group_id) DO UPDATE SET expires_at = excluded.expires_at, meta = excluded.meta",
        group_id,
        keep_seconds,
        meta,
    )


def read_group(database: Database, group_id: str) -> bytes | None:
    rows = database.run(
        "SELECT meta FROM workhorse.result_group WHERE group_id = $1 AND (expires_at <= now()) IS NOT TRUE",
        group_id,
    )
    return rows[0][0] if rows else None


def delete_group(database: Database, group_id: str) -> None:
    database.run("DELETE FROM workhorse.result_group WHERE group_id = $1", group_id)
