"""Why a message waits for its limits, and whether it holds a unique key. Nothing here returns a key."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Runner

# Of a limit of a thousand, nobody reads every holder.
MOST_HOLDERS = 20

# The holders of concurrency slots are among the claimed messages, which are few.
_LIMITS = f"""
WITH wanted AS MATERIALIZED (
    SELECT id, unnest(string_to_array(limit_keys, ' ')) COLLATE "C" AS key
    FROM workhorse.message WHERE id = ANY ($1)
), held AS MATERIALIZED (
    SELECT s.key, json_agg(json_build_array(m.task_id, m.task, c.hostname) ORDER BY m.id) AS holders
    FROM workhorse.consumer c,
        LATERAL (SELECT id, task_id, task FROM workhorse.message
                 WHERE consumer = c.id AND limit_keys IS NOT NULL OFFSET 0) m,
        LATERAL (SELECT key FROM workhorse.limit_slot
                 WHERE message_id = m.id AND free_at IS NULL AND per IS NULL OFFSET 0) s
    WHERE s.key IN (SELECT key FROM wanted) GROUP BY s.key
)
SELECT DISTINCT ON (w.id, l.id) w.id, l.name, l.slots, date_part('epoch', l.per), coalesce(u.used, 0),
    CASE WHEN l.per IS NOT NULL AND u.used >= l.slots THEN (
        SELECT free_at FROM workhorse.limit_slot s WHERE s.key = w.key AND free_at IS NOT NULL
        ORDER BY free_at LIMIT 1) END,
    jsonb_path_query_array(held.holders::jsonb, '$[0 to {MOST_HOLDERS - 1}]')::text,
    earlier.task_id, earlier.is_dead
FROM wanted w JOIN workhorse.task_limit l ON l.id = left(w.key, 12)
    LEFT JOIN LATERAL (SELECT used FROM workhorse.limit_use WHERE key = w.key LIMIT 1) u ON true
    LEFT JOIN held USING (key)
    LEFT JOIN LATERAL (
        SELECT letter_id IS NOT NULL AS is_dead, coalesce(
            (SELECT task_id FROM workhorse.dead_letter WHERE id = letter_id),
            (SELECT task_id FROM workhorse.message WHERE id = message_id)) AS task_id
        FROM (SELECT * FROM workhorse.ordered_call WHERE key = w.key ORDER BY place LIMIT 1) first_call
        WHERE message_id <> w.id) earlier ON true
ORDER BY w.id, l.id, earlier.task_id, u.used DESC NULLS LAST
"""

_UNIQUE = """
SELECT m.id, bool_or(k.debounced) FROM workhorse.message m,
    LATERAL (SELECT * FROM workhorse.unique_key WHERE key = ANY (m.unique_keys COLLATE "C") OFFSET 0) k
WHERE m.id = ANY ($1) AND k.task_id = m.task_id AND workhorse.holds_key(k) GROUP BY m.id
"""


class Holder(NamedTuple):
    task_id: str
    task: str
    worker: str


class LimitStatus(NamedTuple):
    """One limit of a message, for the key that the message has under it."""

    # The limit's name, or else its task's.
    name: str
    limit: int
    # In seconds, and None for a concurrency limit.
    per: float | None
    used: int
    # For a rate that is full, when its next slot is free.
    free_at: datetime | None
    # For a concurrency limit, the tasks that hold its slots, up to MOST_HOLDERS.
    holders: list[Holder]
    # Under an Ordered key, the id of the call whose turn it is, unless that is the message's own.
    earlier_call: str | None
    earlier_call_is_dead: bool

    @property
    def is_full(self) -> bool:
        return self.used >= self.limit or self.earlier_call is not None

    def __str__(self) -> str:
        if self.earlier_call_is_dead:
            return f"the dead letter {self.earlier_call}, which holds its key in the order {self.name}"
        if self.earlier_call is not None:
            return f"the earlier call {self.earlier_call} of its key in the order {self.name}"
        if self.per is None:
            return f"the concurrency limit {self.name} ({self.used:,} of {self.limit:,} slots in use)"
        return f"the rate limit {self.name} ({self.used:,} of {self.limit:,} starts in {self.per:g} s used)"


def limits_of(runner: Runner, message_ids: Sequence[int]) -> dict[int, list[LimitStatus]]:
    """For each message, those of its limits that a live worker has. One query serves a page of a list."""
    found: dict[int, list[LimitStatus]] = {message_id: [] for message_id in message_ids}
    for row in runner.run(_LIMITS, list(message_ids)):
        message_id, name, limit, per, used, free_at, holders, earlier, is_dead = row
        holding = [Holder._make(holder) for holder in json.loads(holders or "[]")]
        found[message_id].append(
            LimitStatus(name, limit, per, used, free_at, holding, earlier, bool(is_dead))
        )
    return found


def reason(limits: Sequence[LimitStatus]) -> str:
    """For a message that is blocked on its limits, the end of a sentence that begins "It waits for"."""
    full = [str(limit) for limit in limits if limit.is_full]
    return " and ".join(full) or "a worker with a free process; none of its limits is full"


def unique_keys_held(runner: Runner, message_ids: Sequence[int]) -> dict[int, str]:
    """For each message that holds a key, so that another such call is a repeat: "unique" or "debounced"."""
    rows = runner.run(_UNIQUE, list(message_ids))
    return {message_id: "debounced" if debounced else "unique" for message_id, debounced in rows}


def postponed(runner: Runner, message_ids: Sequence[int]) -> dict[int, str]:
    """Those that a worker has put back because of another task, each with the reason."""
    statement = (
        "SELECT id, blocked_on FROM workhorse.message WHERE id = ANY ($1) "
        "AND blocked_on IN ('unique key', 'order')"
    )
    return {row[0]: row[1] for row in runner.run(statement, list(message_ids))}
