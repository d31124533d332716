"""What an application's tests need of the store. None of it is fit for a large table."""

import contextlib
import uuid
from collections.abc import Callable
from typing import NamedTuple

from celery_workhorse.db import caller_transaction, claims, limits, schema
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database

_READ = """
SELECT task_id, task, queue, envelope, body FROM workhorse.message
WHERE task IS NOT NULL AND consumer IS NULL ORDER BY id
"""

# A deferred task waits for other code, however far the clock is put forward. One that was put back for its
# unique key waits for another task, and so comes last.
_NEXT = """
UPDATE workhorse.message SET due_at = NULL WHERE id = (
    SELECT id FROM workhorse.message m
    WHERE task IS NOT NULL AND consumer IS NULL
      AND (deferrals = 0 AND blocked_on IS NULL AND ($1 OR (due_at > now()) IS NOT TRUE)
           OR $1 AND blocked_on IN ('unique key', 'order'))
      AND NOT EXISTS (SELECT FROM workhorse.queue WHERE name = m.queue AND paused)
    ORDER BY blocked_on NULLS FIRST, due_at NULLS FIRST, id LIMIT 1)
RETURNING queue
"""

_RESUME = "SELECT workhorse.resume_paused(ARRAY(SELECT DISTINCT queue FROM workhorse.message))"

# No backlog has to wait for another queue's head start.
_LIMITED = """
WITH woken AS (UPDATE workhorse.limit_backlog SET woken_at = now() WHERE woken_at > now())
SELECT (SELECT queue FROM workhorse.limit_backlog b
        WHERE waits_on IS NULL AND NOT EXISTS (SELECT FROM workhorse.queue WHERE name = b.queue AND paused)
        ORDER BY turn_at LIMIT 1),
    EXISTS (SELECT FROM workhorse.limit_slot WHERE free_at <= now())
"""

_SKIP_RATE = """
UPDATE workhorse.limit_slot SET free_at = now() WHERE ctid = (
    SELECT ctid FROM workhorse.limit_slot
    WHERE per IS NOT NULL AND key IN (SELECT waits_on FROM workhorse.limit_backlog) ORDER BY free_at LIMIT 1)
RETURNING 1
"""

_WITHOUT_LIMIT_KEYS = _READ.replace("ORDER BY", "AND limit_keys IS NULL AND blocked_on IS NULL ORDER BY")

# Naming due_at has the table's trigger block it, if it is due.
_SET_LIMIT_KEYS = (
    "UPDATE workhorse.message SET limit_keys = $2, due_at = due_at WHERE task_id = $1 AND limit_keys IS NULL"
)

_EMPTYING = """
SELECT format('DELETE FROM %I.%I', schemaname, tablename) FROM pg_tables
WHERE schemaname = $1 AND tablename NOT IN ('schema_migration', 'function_revision')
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
    """The queue of the task that is to run next, if there is one. With ``scheduled`` no wait is kept."""
    while True:
        database.run(_RESUME)
        if rows := database.run(_NEXT, False):
            return str(rows[0][0])
        if queue := _next_limited(database):
            return queue
        if scheduled and (rows := database.run(_NEXT, True)):
            return str(rows[0][0])
        if not (scheduled and database.run(_SKIP_RATE)):
            return None


def _next_limited(runner: Runner) -> str | None:
    while True:
        limits.sweep(runner, wake=False)
        queue, can_sweep = runner.run(_LIMITED)[0]
        if queue or not can_sweep:
            return str(queue) if queue else None


def startable(database: Database, limit_keys_of: Callable[[Waiting], str | None]) -> list[Waiting]:
    """Claims all that is due, as workers with any number of processes would, and takes that back."""
    claimant = str(uuid.uuid4())
    with database.transaction() as connection:
        connection.run_script("SAVEPOINT trial")
        for waiting in map(Waiting._make, connection.run(_WITHOUT_LIMIT_KEYS)):
            if keys := limit_keys_of(waiting):
                connection.run(_SET_LIMIT_KEYS, waiting.task_id, keys)
        while queue := next((row[0] for row in connection.run(_NEXT, False)), None) or _next_limited(
            connection
        ):
            if not claims.claim(connection, claims.ready(claimant, queue, 1)):
                claims.claim_limited(connection, claims.limited(claimant, queue, 1))
        rows = connection.run(_READ.replace("consumer IS NULL", "consumer = $1"), claimant)
        connection.run_script("ROLLBACK TO trial")
    return [Waiting._make(row) for row in rows]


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
