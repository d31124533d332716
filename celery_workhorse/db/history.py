"""Reading the history of attempts, and rewriting its arguments once a key is marked sensitive."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Connection, Runner

# Notes each task whose sensitive keys have changed. All the history that exists by now is to be read again.
_NOTE_CHANGES = """
INSERT INTO workhorse.history_redaction AS r
SELECT p.task, p.sensitive::text, ids.first, ids.last
FROM workhorse.contract_policy p,
    (SELECT coalesce(min(id), 1) AS first, coalesce(max(id), 0) AS last FROM workhorse.attempt) ids
WHERE p.sensitive -> 'payload' IS NOT NULL AND NOT EXISTS (
    SELECT FROM workhorse.history_redaction WHERE task = p.task AND sensitive = p.sensitive::text)
ORDER BY p.task
ON CONFLICT (task) DO UPDATE
SET sensitive = excluded.sensitive, next_id = excluded.next_id, last_id = excluded.last_id
"""

# Tasks that were marked together share one pass over the table.
_ADVANCE = """
WITH start AS (SELECT min(next_id) AS id FROM workhorse.history_redaction WHERE next_id <= last_id)
UPDATE workhorse.history_redaction SET next_id = start.id + $1 FROM start
WHERE next_id <= last_id AND next_id < start.id + $1 RETURNING task, start.id
"""

_ARGUMENTS = """
SELECT id, task, contract_version, arguments FROM workhorse.attempt
WHERE id >= $1 AND id < $1 + $2 AND arguments IS NOT NULL
  AND (task = ANY ($3) OR task IN (SELECT name FROM workhorse.previous_name p WHERE p.task = ANY ($3)))
"""

_REWRITE = """
UPDATE workhorse.attempt a SET arguments = new.arguments
FROM unnest($1::bigint[], $2::bytea[]) new (id, arguments) WHERE a.id = new.id
"""


class RecordedAttempt(NamedTuple):
    task: str
    contract_version: str | None
    queue: str
    worker: str | None
    attempt: int
    enqueued_at: datetime
    started_at: datetime | None
    finished_at: datetime
    outcome: str
    error_type: str | None
    arguments: bytes | None
    task_id: str | None
    parent_id: str | None
    tags: list[str] | None
    release: str | None
    id: int


_ATTEMPTS = f"SELECT {', '.join(RecordedAttempt._fields)} FROM workhorse.attempt"


def is_empty(runner: Runner) -> bool:
    return runner.run("SELECT max(id) FROM workhorse.attempt")[0][0] is None


def has_worker_for(runner: Runner, task: str) -> bool:
    """Whether a worker has the task. It has then stored the task's contract, if there is one."""
    return bool(
        runner.run("SELECT EXISTS (SELECT FROM workhorse.consumer WHERE tasks::jsonb ? $1)", task)[0][0]
    )


def attempts_by_id(runner: Runner, ids: Sequence[int]) -> list[RecordedAttempt]:
    """Newest first."""
    rows = runner.run(f"{_ATTEMPTS} WHERE id = ANY ($1) ORDER BY id DESC", list(ids))
    return [RecordedAttempt._make(row) for row in rows]


def attempts_of(runner: Runner, task_id: str, limit: int) -> list[RecordedAttempt]:
    """The latest ones, oldest first."""
    # The expression keeps the planner from walking the primary key.
    statement = f"{_ATTEMPTS} WHERE task_id = $1 ORDER BY id + 0 DESC LIMIT $2"
    return [RecordedAttempt._make(row) for row in reversed(runner.run(statement, task_id, limit))]


def next_to_redact(transaction: Connection, batch: int) -> list[tuple[int, str, str | None, bytes]] | None:
    """The id, task, version and arguments of the next attempts to look at. None once there are no more."""
    if not transaction.run("SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.redact', 0))")[0][0]:
        return None
    transaction.run(_NOTE_CHANGES)
    due = transaction.run(_ADVANCE, batch)
    return transaction.run(_ARGUMENTS, due[0][1], batch, [task for task, _ in due]) if due else None


def rewrite_arguments(transaction: Connection, changes: Sequence[tuple[int, bytes]]) -> None:
    if changes:
        transaction.run(_REWRITE, *map(list, zip(*changes, strict=True)))
