"""Live messages, the history and stored results, by filter and by task id."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.scans import Rows
from celery_workhorse.operations.statements import Where, read
from celery_workhorse.operations.stored_rows import Result

# On the table's own columns, so that the index of each state can serve.
_STATES = {
    "ready": "consumer IS NULL AND (due_at IS NULL OR due_at <= now())",
    "scheduled": "due_at > now() AND due_at < 'infinity'",
    "blocked": "due_at = 'infinity'",
    "claimed": "consumer IS NOT NULL",
    "running": (
        "consumer = ANY (ARRAY(SELECT id FROM workhorse.consumer WHERE expires_at > now())) "
        "AND started_at IS NOT NULL AND workhorse.awaits_ending(blocked_on) IS NOT TRUE"
    ),
}
LIVE_STATES = tuple(_STATES)

_CANCELLABLE = """
NOT EXISTS (
    SELECT FROM workhorse.revocation r WHERE r.task_id = t.task_id AND r.revoked_at >= t.enqueued_at)
"""

# Not a task that has been redriven since. Subqueries, so that only the rows of one page are looked up.
_IS_STILL_SO = """
outcome <> 'succeeded'
AND (SELECT true FROM workhorse.attempt WHERE task_id = t.task_id AND (id > t.id) IS TRUE LIMIT 1) IS NULL
AND (SELECT true FROM workhorse.message WHERE task_id = t.task_id LIMIT 1) IS NULL
"""

_LIVE = f"""
SELECT message_id, task_id, task, contract_version, queue,
    CASE WHEN state = 'claimed' AND (SELECT {_STATES["running"]} FROM workhorse.message WHERE id = message_id)
         THEN 'running' ELSE state END,
    priority, enqueued_at, due_at, worker, deferrals, cancelled, started_at, blocked_on,
    state = 'claimed' AND NOT EXISTS (
        SELECT FROM workhorse.message m JOIN workhorse.consumer c ON c.id = m.consumer
        WHERE m.id = message_id AND c.expires_at > now())
FROM workhorse.tasks_view
"""

_QUEUES = """
SELECT wanted, EXISTS (SELECT FROM workhorse.queue WHERE name = wanted AND paused),
    EXISTS (SELECT FROM workhorse.consumer WHERE wanted = ANY (queues) AND expires_at > now())
FROM unnest($1::text[]) wanted
"""


class Filter(NamedTuple):
    task: str | None = None
    queue: str | None = None
    # None: every live state.
    state: str | None = None
    version: str | None = None
    message_ids: Sequence[int] | None = None

    def _where(self, *conditions: str) -> Where:
        where = Where([*conditions]).add("task = ?", self.task).add("queue = ?", self.queue)
        return where.add("contract_version = ?", self.version)

    def live(self, *conditions: str) -> Rows:
        where = self._where("task IS NOT NULL", *conditions, *([_STATES[self.state]] if self.state else []))
        return Rows("message", where.add("id = ANY (?)", self.message_ids and list(self.message_ids)))

    @property
    def names_running_tasks(self) -> bool:
        """Cancelling a backlog must not stop the work that is under way."""
        return self.state == "running" or self.message_ids is not None

    def cancellable(self) -> Rows:
        waiting = [] if self.names_running_tasks else ["started_at IS NULL"]
        return self.live("task_id IS NOT NULL", _CANCELLABLE, *waiting)

    def ended(self, outcomes: Sequence[str]) -> Rows:
        where = self._where() if "succeeded" in outcomes else self._where(_IS_STILL_SO)
        return Rows("attempt", where.add("outcome = ANY (?)", list(outcomes)))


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
    # It is claimed under a lease that has run out.
    is_lost: bool


class QueueState(NamedTuple):
    paused: bool
    has_consumer: bool


class Finished(NamedTuple):
    task_id: str
    task: str | None
    state: str
    stored_at: datetime


def live_by_message(runner: Runner, message_ids: Sequence[int]) -> list[LiveTask]:
    rows = runner.run(f"{_LIVE} WHERE message_id = ANY ($1) ORDER BY message_id", list(message_ids))
    return [LiveTask._make(row) for row in rows]


def live(runner: Runner, task_ids: Sequence[str]) -> list[LiveTask]:
    """A task has several messages if it was routed to several queues."""
    rows = runner.run(f"{_LIVE} WHERE task_id = ANY ($1) ORDER BY message_id + 0", list(task_ids))
    return [LiveTask._make(row) for row in rows]


def content(runner: Runner, message_id: int) -> tuple[str, bytes] | None:
    """The envelope and the body, unless the task has ended meanwhile."""
    rows = runner.run("SELECT envelope, body FROM workhorse.message WHERE id = $1", message_id)
    return (rows[0][0], rows[0][1]) if rows else None


def queue_states(runner: Runner, queues: Sequence[str]) -> dict[str, QueueState]:
    return {row[0]: QueueState(*row[1:]) for row in runner.run(_QUEUES, list(queues))}


def result_page(
    database: Database,
    *,
    task: str | None,
    state: str,
    after: tuple[datetime, str] | None,
    descending: bool,
    limit: int,
) -> list[Finished]:
    """Each page scans the table: an index for this would slow every task's end."""
    where = Where().add("state = ?", state).add("task = ?", task)
    beyond, order = ("<", "DESC") if descending else (">", "ASC")
    if after:
        key = f"({where.param(after[0])}, {where.param(after[1])})"
        where.conditions.append(f"(stored_at, task_id) {beyond} {key}")
    statement = (
        f"SELECT task_id, task, state, stored_at FROM workhorse.results_view WHERE {where} "
        f"ORDER BY stored_at {order}, task_id {order} LIMIT {where.param(limit)}"
    )
    return [Finished._make(row) for row in read(database, statement, *where.params)]


def count_results(database: Database, *, task: str | None, state: str) -> int:
    where = Where().add("state = ?", state).add("task = ?", task)
    return int(
        read(database, f"SELECT count(*) FROM workhorse.results_view WHERE {where}", *where.params)[0][0]
    )


def result(runner: Runner, task_id: str) -> Result | None:
    rows = runner.run(
        "SELECT task, state, stored_at, content_type, meta FROM workhorse.result "
        "WHERE task_id = $1 AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE",
        task_id,
    )
    return Result._make(rows[0]) if rows else None
