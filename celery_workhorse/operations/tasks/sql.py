"""Live messages, the history and stored results, by filter and by task id."""

import dataclasses
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations import filters
from celery_workhorse.operations.scans import Rows
from celery_workhorse.operations.statements import Where, read
from celery_workhorse.operations.stored_rows import Result

# On the table's own columns, so that the index of each state can serve.
_STATES = {
    "ready": "consumer IS NULL AND (due_at IS NULL OR due_at <= now())",
    "scheduled": "due_at > now() AND due_at < 'infinity'",
    # Those of the scheduled ones that wait to retry. Only a message's headers say so.
    "retrying": """due_at > now() AND due_at < 'infinity' AND envelope ~ '"retries": ?[1-9]'""",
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
         THEN 'running'
         WHEN state = 'scheduled'
            AND (SELECT {_STATES["retrying"]} FROM workhorse.message WHERE id = message_id)
         THEN 'retrying' ELSE state END,
    priority, enqueued_at, due_at, worker, deferrals, cancelled, started_at, blocked_on,
    state = 'claimed' AND NOT EXISTS (
        SELECT FROM workhorse.message m JOIN workhorse.consumer c ON c.id = m.consumer
        WHERE m.id = message_id AND c.expires_at > now()),
    (SELECT tags FROM workhorse.message WHERE id = message_id), release
FROM workhorse.tasks_view
"""

_QUEUES = """
SELECT wanted, EXISTS (SELECT FROM workhorse.queue WHERE name = wanted AND paused),
    EXISTS (SELECT FROM workhorse.consumer WHERE wanted = ANY (queues) AND expires_at > now())
FROM unnest($1::text[]) wanted
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filter(filters.Filter):
    # None: every live state.
    state: str | None = None
    message_ids: Sequence[int] | None = None

    def live(self, *conditions: str) -> Rows:
        in_state = [_STATES[self.state]] if self.state in _STATES else []
        where = self.where("message", "task IS NOT NULL", *conditions, *in_state)
        return self.rows_in("message", where.add("id = ANY (?)", self.message_ids and list(self.message_ids)))

    @property
    def names_running_tasks(self) -> bool:
        """Cancelling a backlog must not stop the work that is under way."""
        return self.state in ("running", "any") or self.message_ids is not None

    def cancellable(self) -> Rows:
        waiting = [] if self.names_running_tasks else ["started_at IS NULL"]
        return self.live("task_id IS NOT NULL", _CANCELLABLE, *waiting)

    def ended(self, outcomes: Sequence[str]) -> Rows:
        where = self.where("attempt", *([] if "succeeded" in outcomes else [_IS_STILL_SO]))
        return self.rows_in("attempt", where.add("outcome = ANY (?)", list(outcomes)))

    def last_attempts(self) -> Rows:
        return self.rows_in("attempt", self.where("attempt", f"(outcome = 'succeeded' OR {_IS_STILL_SO})"))

    def beyond_results(self) -> str | None:
        """The first filter that is given, and is for something that a result does not record."""
        recorded = ("task", "state", "tag", "tag_value", "since", "until")
        return next((name for name in self.named() if name not in recorded), None)

    def results(self, states: Iterable[str], *conditions: str) -> Where:
        where = self.where("result", "(expires_at <= now()) IS NOT TRUE", *conditions)
        return where.add("state = ANY (?)", list(states))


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
    tags: list[str] | None
    release: str | None


class QueueState(NamedTuple):
    paused: bool
    has_consumer: bool


class Finished(NamedTuple):
    task_id: str
    task: str | None
    state: str
    stored_at: datetime
    tags: list[str] | None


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
    database: Database, where: Where, *, after: tuple[datetime, str] | None, descending: bool, limit: int
) -> list[Finished]:
    """Without a tag, each page scans the table: an index for this would slow every task's end."""
    beyond, order = ("<", "DESC") if descending else (">", "ASC")
    if after:
        key = f"({where.param(after[0])}, {where.param(after[1])})"
        where.conditions.append(f"(stored_at, task_id) {beyond} {key}")
    statement = (
        f"SELECT {', '.join(Finished._fields)} FROM workhorse.result t WHERE {where} "
        f"ORDER BY stored_at {order}, task_id {order} LIMIT {where.param(limit)}"
    )
    return [Finished._make(row) for row in read(database, statement, *where.params)]


def count_results(database: Database, where: Where) -> int:
    return int(read(database, f"SELECT count(*) FROM workhorse.result t WHERE {where}", *where.params)[0][0])


def result(runner: Runner, task_id: str) -> Result | None:
    rows = runner.run(
        "SELECT task, state, stored_at, content_type, meta, tags FROM workhorse.result "
        "WHERE task_id = $1 AND state IS NOT NULL AND (expires_at <= now()) IS NOT TRUE",
        task_id,
    )
    return Result._make(rows[0]) if rows else None
