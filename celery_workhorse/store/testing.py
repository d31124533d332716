"""What an application's tests need of the store. None of it is fit for a large table."""

import contextlib
from typing import NamedTuple

from celery_workhorse.store import caller_transaction, schema
from celery_workhorse.store.database import Database

_READ = """
SELECT task_id, task, queue, envelope, body FROM workhorse.message
WHERE task IS NOT NULL AND consumer IS NULL ORDER BY id
"""

# A deferred task waits for other code, however far the clock is put forward.
_NEXT = """
UPDATE workhorse.message SET due_at = NULL WHERE id = (
    SELECT id FROM workhorse.message m
    WHERE task IS NOT NULL AND consumer IS NULL AND deferrals = 0 AND blocked_on IS NULL
      AND ($1 OR (due_at > now()) IS NOT TRUE)
      AND NOT EXISTS (SELECT FROM workhorse.queue WHERE name = m.queue AND paused)
    ORDER BY due_at NULLS FIRST, id LIMIT 1)
RETURNING queue
"""

_EMPTYING = """
SELECT format('DELETE FROM %I.%I', schemaname, tablename) FROM pg_tables
WHERE schemaname = $1 AND tablename <> 'schema_migration'
"""


class Waiting(NamedTuple):
    task_id: str
    task: str
    queue: str
    envelope: str
    body: bytes


def empty_database(database: Database) -> None:
    with contextlib.closing(database.connect(check_schema=False)) as connection:
        schema.migrate(connection)
        # Not DROP or TRUNCATE, which would wait for the transaction that spans a Django TestCase.
        for (statement,) in connection.run(_EMPTYING, connection.schema):
            connection.run(statement)


def read(database: Database) -> list[Waiting]:
    """Inside a transaction that enqueues join, it sees what that has written so far."""
    runner = caller_transaction.current_transaction(database, if_same=True) or database
    return [Waiting._make(row) for row in runner.run(_READ)]


def make_next_ready(database: Database, *, scheduled: bool) -> str | None:
    """The queue of the task that is to run next, if there is one."""
    rows = database.run(_NEXT, scheduled)
    return rows[0][0] if rows else None


def last_dead_letter(database: Database) -> int:
    return int(database.run("SELECT coalesce(max(id), 0) FROM workhorse.dead_letter")[0][0])


def failures_after(database: Database, dead_letter: int) -> list[tuple[str, str, str]]:
    """The name, the id and the cause of each task that has become a dead letter since."""
    rows = database.run(
        "SELECT task, task_id, concat_ws(E'\\n', coalesce(error, reason), traceback) "
        "FROM workhorse.dead_letter WHERE id > $1 ORDER BY id",
        dead_letter,
    )
    return [(task, task_id, cause) for task, task_id, cause in rows]
