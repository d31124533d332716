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
