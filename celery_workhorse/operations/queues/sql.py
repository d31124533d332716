"""Queues and the workers that consume them."""

from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Row, Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import transaction

# A queue can hold messages and have no row: a task may be sent to one that nobody has declared.
_EXISTS = """
SELECT EXISTS (SELECT FROM workhorse.queue WHERE name = $1)
    OR EXISTS (SELECT FROM workhorse.dead_letter WHERE queue = $1)
    OR EXISTS (SELECT FROM workhorse.message WHERE queue = $1)
"""

_SET_PAUSED = """
INSERT INTO workhorse.queue AS q (name, paused) VALUES ($1, $2)
ON CONFLICT (name) DO UPDATE SET paused = excluded.paused WHERE q.paused <> excluded.paused
RETURNING 1
"""

_BLOCKED = """
SELECT queue, workhorse.blocked_text(blocked_on, blocked_value), messages,
    greatest(0, date_part('epoch', now() - since)),
    NOT workhorse.is_need_met(blocked_on, blocked_value, queue)
FROM (
    SELECT queue, blocked_on, blocked_value, sum(n)::bigint AS messages, min(enqueued_at) AS since
    FROM (
        SELECT blocked_on, blocked_value, queue, count(*) AS n, min(id) AS id FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = ANY (workhorse.need_reasons())
        GROUP BY blocked_on, blocked_value, queue, priority
    ) level, LATERAL (SELECT enqueued_at FROM workhorse.message m WHERE m.id = level.id LIMIT 1) head
    GROUP BY queue, blocked_on, blocked_value
) need
ORDER BY since, queue, 2
"""

# Tasks whose first limit is the same share a row, whatever their keys. A key begins with its limit's id.
_LIMITED = """
SELECT queue, messages, greatest(0, date_part('epoch', now() - enqueued_at)), id, task_id FROM (
    SELECT queue, sum(n)::bigint AS messages, min(id) AS id FROM (
        SELECT blocked_value, queue, count(*) AS n, min(id) AS id FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = 'limit' GROUP BY blocked_value, queue
    ) backlog GROUP BY queue, left(blocked_value[1], 12)
) total, LATERAL (SELECT enqueued_at, task_id FROM workhorse.message m WHERE m.id = total.id LIMIT 1) head
ORDER BY enqueued_at, queue
"""

# A lease that has run out stays in `consumer` until another worker takes it back. A worker that reconnects
# leaves one without queues.
_LOST = """
SELECT hostname, pid, last_seen_at,
    ARRAY(SELECT q FROM unnest(queues) q WHERE q NOT LIKE '%.pidbox' AND q NOT LIKE 'celeryev.%' ORDER BY q),
    claimed, held, handed_back, count(*) OVER ()
FROM (
    SELECT hostname, pid, last_seen_at, queues, claimed, held, true AS handed_back
    FROM workhorse.lost_worker WHERE reaped_at > now() - interval '1 hour'
    UNION ALL
    SELECT hostname, pid, expires_at - lease_seconds * interval '1 s', queues, claimed, held, false
    FROM workhorse.consumer, workhorse.held_by(id)
    WHERE tasks IS NOT NULL AND expires_at <= now()
      AND (claimed > 0 OR expires_at > now() - interval '1 hour')
) lost
WHERE claimed > 0 OR queues <> '{}' ORDER BY last_seen_at DESC, hostname LIMIT $1
"""


class Blocked(NamedTuple):
    """The messages of a queue that wait for a worker with one task, version or key."""

    queue: str
    blocked_on: str
    messages: int
    wait_seconds: float
    # Whether no live worker of the queue has it.
    stuck: bool


class Queue(NamedTuple):
    queue: str
    paused: bool
    ready: int
    scheduled: int
    claimed: int
    dead: int
    wait_seconds: float
    consumers: int
    blocked: int
    runnable: int

    @property
    def depth(self) -> int:
        return self.ready + self.scheduled + self.blocked + self.claimed


class Worker(NamedTuple):
    hostname: str
    pid: int
    started_at: datetime
    queues: list[str]
    claimed: int
    # The versions that it can run of each task; None for a task without a contract.
    tasks: dict[str, list[int | str] | None]
    last_seen_at: datetime
    release: str | None


class Held(NamedTuple):
    id: str | None
    task: str
    started: bool


class LostWorker(NamedTuple):
    """A worker whose lease has run out: it was killed, or is frozen or cut off."""

    hostname: str
    pid: int
    last_seen_at: datetime
    queues: list[str]
    claimed: int
    # The first of the tasks that it had claimed.
    held: list[Held]
    # Whether another worker has taken its claims back.
    handed_back: bool


class LimitBacklog(NamedTuple):
    queue: str
    messages: int
    wait_seconds: float
    first_message_id: int
    first_id: str | None


def _read(database: Database, statement: str, *params: object) -> list[Row]:
    with transaction(database) as connection:
        # Behind a locked table, the scrapes that waited would soon take all of a dashboard's threads.
        connection.run("SET LOCAL lock_timeout = '3s'")
        return connection.run(statement, *params)


def queues(database: Database) -> list[Queue]:
    statement = f"SELECT {', '.join(Queue._fields)} FROM workhorse.queues_view ORDER BY queue"
    return [Queue._make(row) for row in _read(database, statement)]


def blocked(database: Database) -> list[Blocked]:
    """The longest wait first."""
    return [Blocked._make(row) for row in _read(database, _BLOCKED)]


def workers(database: Database) -> list[Worker]:
    statement = f"SELECT {', '.join(Worker._fields)} FROM workhorse.workers_view ORDER BY hostname, pid"
    return [Worker._make(row) for row in _read(database, statement)]


def limit_backlogs(database: Database) -> list[LimitBacklog]:
    """The longest wait first."""
    return [LimitBacklog._make(row) for row in _read(database, _LIMITED)]


def lost_workers(database: Database, limit: int) -> tuple[list[LostWorker], int]:
    """The latest ones, and how many there are."""
    rows = _read(database, _LOST, limit)
    workers = [LostWorker._make([*row[:5], [Held._make(one) for one in row[5]], row[6]]) for row in rows]
    return workers, rows[0][-1] if rows else 0


def exists(runner: Runner, queue: str) -> bool:
    return bool(runner.run(_EXISTS, queue)[0][0])


def set_paused(runner: Runner, queue: str, paused: bool) -> bool:
    """Returns False if the queue was already in that state."""
    return bool(runner.run(_SET_PAUSED, queue, paused))


def wake(runner: Runner, queue: str) -> None:
    runner.run("SELECT FROM pg_notify(workhorse.channel($1), 'ready')", queue)
