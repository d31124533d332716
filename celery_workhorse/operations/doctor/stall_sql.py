"""Whether a queue's messages are being claimed, started and ended."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import read

# The messages that should move next: the first of each kind that a live consumer could take or start.
_HEADS = """
SELECT queue, id, m.xmin::text,
    date_part('epoch', now() - coalesce(claimed_at, nullif(due_at, 'infinity'), enqueued_at))
FROM (
    SELECT min(id) FROM workhorse.message WHERE consumer IS NULL AND due_at IS NULL GROUP BY queue, priority
    UNION ALL
    SELECT (array_agg(id ORDER BY due_at))[1] FROM workhorse.message WHERE due_at <= now() GROUP BY queue
    UNION ALL
    SELECT id FROM (
        SELECT min(id) AS id, blocked_on, blocked_value, queue FROM workhorse.message
        WHERE due_at = 'infinity' AND blocked_on = ANY (workhorse.need_reasons())
        GROUP BY blocked_on, blocked_value, queue, priority OFFSET 0
    ) need WHERE workhorse.is_need_met(blocked_on, blocked_value, queue)
    UNION ALL
    -- Those that a limit would let through.
    SELECT min(first_id) FROM workhorse.limit_backlog b
    WHERE (woken_at > now()) IS NOT TRUE AND EXISTS (SELECT FROM workhorse.message WHERE id = b.first_id)
      AND (waits_on IS NULL OR waits_on IN (SELECT key FROM workhorse.limit_slot WHERE free_at <= now()))
    GROUP BY queue
    UNION ALL
    SELECT min(id) FROM workhorse.message
    WHERE consumer IS NOT NULL AND started_at IS NULL AND task IS NOT NULL
    GROUP BY queue
) head (id) JOIN workhorse.message m USING (id)
"""

_UNCHANGED = "SELECT id, xmin::text FROM workhorse.message WHERE id = ANY ($1)"

_LAST_MOVED = """
SELECT queue, max(at), date_part('epoch', now() - max(at)) FROM (
    SELECT queue, greatest(claimed_at, started_at) FROM workhorse.message WHERE consumer IS NOT NULL
    UNION ALL
    SELECT queue, finished_at FROM workhorse.uncounted_attempt
    UNION ALL
    SELECT queue, last_finished_at FROM workhorse.attempt_counter
) moved (queue, at) GROUP BY queue
"""

_HELD = """
SELECT q.queue, count(*), count(m.started_at), max(date_part('epoch', now() - m.started_at)),
    (array_agg(m.task ORDER BY m.started_at))[1]
FROM workhorse.consumer c JOIN workhorse.message m ON m.consumer = c.id, unnest(c.queues) q (queue)
WHERE c.expires_at > now() AND m.consumer IS NOT NULL GROUP BY 1
"""

# For each queue, the concurrency limit that has kept its messages waiting the longest with no slot freed.
_FULL_LIMITS = """
SELECT DISTINCT ON (b.queue) b.queue, l.name, held.task, held.task_id,
    date_part('epoch', now() - greatest(held.last_taken_at, b.since)) AS seconds
FROM (
    SELECT queue, waits_on, min(turn_at) AS since FROM workhorse.limit_backlog b
    WHERE waits_on IS NOT NULL AND EXISTS (SELECT FROM workhorse.message WHERE id = b.first_id) GROUP BY 1, 2
) b JOIN workhorse.task_limit l ON l.id = left(b.waits_on, 12) AND l.per IS NULL JOIN (
    SELECT s.key, max(m.claimed_at) AS last_taken_at, (array_agg(m.task ORDER BY m.claimed_at))[1] AS task,
        (array_agg(m.task_id ORDER BY m.claimed_at))[1] AS task_id
    FROM workhorse.limit_slot s JOIN workhorse.message m ON m.id = s.message_id
    WHERE s.free_at IS NULL AND s.per IS NULL GROUP BY s.key
) held ON held.key = b.waits_on
ORDER BY b.queue, seconds DESC
"""

_ABANDONED = """
SELECT queue, count(*) FROM workhorse.message m
WHERE consumer IS NOT NULL
  AND NOT EXISTS (SELECT FROM workhorse.consumer c WHERE c.id = m.consumer AND c.expires_at > now())
GROUP BY queue
"""


class Head(NamedTuple):
    queue: str
    id: int
    # Any update of the row changes it.
    row_version: str
    wait_seconds: float


class Move(NamedTuple):
    at: datetime
    seconds_ago: float


class Held(NamedTuple):
    """What the consumers of a queue have claimed, from any of their queues."""

    claimed: int
    running: int
    longest_seconds: float | None
    longest_task: str | None


class FullLimit(NamedTuple):
    name: str
    # The task that has held a slot for the longest.
    task: str
    task_id: str
    seconds: float


def full_limits(database: Database) -> dict[str, FullLimit]:
    return {queue: FullLimit(*rest) for queue, *rest in read(database, _FULL_LIMITS)}


def heads(database: Database) -> list[Head]:
    return [Head._make(row) for row in read(database, _HEADS)]


def changed(database: Database, earlier: Sequence[Head]) -> list[Head]:
    rows = set(read(database, _UNCHANGED, [head.id for head in earlier]))
    return [head for head in earlier if (head.id, head.row_version) not in rows]


def last_moves(database: Database) -> dict[str, Move]:
    """Each queue's latest claim, start or ending."""
    return {queue: Move(*rest) for queue, *rest in read(database, _LAST_MOVED)}


def held(database: Database) -> dict[str, Held]:
    return {queue: Held(*rest) for queue, *rest in read(database, _HELD)}


def abandoned(database: Database) -> dict[str, int]:
    """For each queue, the claims whose lease has run out."""
    return {row[0]: row[1] for row in read(database, _ABANDONED)}
