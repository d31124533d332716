"""Live messages and stored results, by page and by task id."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.store.admin.statements import Where, read
from celery_workhorse.store.connection import Runner
from celery_workhorse.store.database import Database

# On the table's own columns, so that the index of each state can serve.
_STATES = {
    "ready": "consumer IS NULL AND (due_at IS NULL OR due_at <= now())",
    "scheduled": "due_at > now() AND due_at < 'infinity'",
    "blocked": "due_at = 'infinity'",
    "claimed": "consumer IS NOT NULL",
}
LIVE_STATES = tuple(_STATES)

_LIVE = """
SELECT message_id, task_id, task, contract_version, queue, state, priority, enqueued_at, due_at, worker,
    deferrals, cancelled, started_at, blocked_on
FROM workhorse.tasks_view
"""


class LiveTask(NamedTuple):
    message_id: int
    task_id: str | None
    task: str
    version: str | None
    queue: str
    state: str
    priority: int
    enqueued_at: datetime
    due_at: datetime | None
    worker: str | None
    deferrals: int
    cancelled: bool
    started_at: datetime | None
    blocked_on: str | None


class Finished(NamedTuple):
    task_id: str
    task: str | None
    state: str
    stored_at: datetime


class Result(NamedTuple):
    task: str | None
    state: str
    stored_at: datetime
    content_type: str
    meta: bytes


def live_page(
    database: Database,
    *,
    task: str | None,
    queue: str | None,
    state: str | None,
    version: str | None,
    after: int | None,
    limit: int,
) -> list[LiveTask]:
    """Oldest first."""
    where = Where(["task IS NOT NULL", *([_STATES[state]] if state else [])])
    where.add("task = ?", task).add("queue = ?", queue).add("contract_version = ?", version)
    where.add("id > ?", after)
    page = f"SELECT id FROM workhorse.message WHERE {where} ORDER BY id LIMIT {where.param(limit)}"
    statement = f"{_LIVE} WHERE message_id = ANY (ARRAY({page})) ORDER BY message_id"
    return [LiveTask._make(row) for row in read(database, statement, *where.params)]


def live(runner: Runner, task_ids: Sequence[str]) -> list[LiveTask]:
    """A task has several messages if it was routed to several queues."""
    rows = runner.run(f"{_LIVE} WHERE task_id = ANY ($1) ORDER BY message_id", list(task_ids))
    return [LiveTask._make(row) for row in rows]


def content(runner: Runner, message_id: int) -> tuple[str, bytes] | None:
    """The envelope and the body, unless the task has ended meanwhile."""
    rows = runner.run("SELECT envelope, body FROM workhorse.message WHERE id = $1", message_id)
    return (rows[0][0], rows[0][1]) if rows else None


def finished_page(
    database: Database, *, task: str | None, state: str, after: tuple[datetime, str] | None, limit: int
) -> list[Finished]:
    """Newest first. Each page scans the table: an index for this would slow every task's end."""
    where = Where().add("state = ?", state).add("task = ?", task)
    if after:
        where.conditions.append(f"(stored_at, task_id) < ({where.param(after[0])}, {where.param(after[1])})")
    statement = (
        f"SELECT task_id, task, state, stored_at FROM workhorse.results_view WHERE {where} "
        f"ORDER BY stored_at DESC, task_id DESC LIMIT {where.param(limit)}"
    )
    return [Finished._make(row) for row in read(database, statement, *where.params)]


def result(runner: Runner, task_id: str) -> Result | None:
    rows = runner.run(
        "SELECT task, state, stored_at, content_type, meta FROM workhorse.result "
        "WHERE task_id = $1 AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE",
        task_id,
    )
    return Result._make(rows[0]) if rows else None
