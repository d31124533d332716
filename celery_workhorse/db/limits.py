"""The statements for limits. functions/pick_limited.sql explains their design."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.connection import Runner

# A key begins with the id of its limit.
ID_LENGTH = 12

# The way from a task's mark to its function counts as this share of a rate's period, within these bounds.
_MARGIN_SHARE, _SHORTEST_MARGIN, _LONGEST_MARGIN = 0.02, 0.005, 1.0

_DECLARE = """
INSERT INTO workhorse.declared_limit
SELECT $1, id, now() - $2::float8 * interval '1 s', name, slots, per * interval '1 s'
FROM unnest($3::text[], $4::text[], $5::bigint[], $6::float8[]) given (id, name, slots, per)
"""

# The message table's trigger then blocks it.
_BLOCK = """
UPDATE workhorse.message
SET limit_keys = $3, consumer = NULL, claimed_at = NULL
WHERE id = $2 AND (consumer = $1) IS TRUE
RETURNING set_config('synchronous_commit', 'off', true),
    CASE WHEN $4 THEN pg_notify(workhorse.channel(queue), 'limited') END
"""

# The end of the claim frees only the slots that have no time yet.
_KEEP = """
UPDATE workhorse.limit_slot SET free_at = now() + $3::float8 * interval '1 s'
WHERE message_id = $2 AND per IS NULL AND free_at IS NULL
  AND (SELECT consumer = $1 FROM workhorse.message WHERE id = $2)
RETURNING 1
"""

_FREE_KEPT = """
UPDATE workhorse.limit_slot SET free_at = now() + $2::float8 * interval '1 s'
WHERE message_id = $1 AND per IS NULL AND free_at > now()
"""

_SWEEP = "SELECT FROM workhorse.pick_limited(NULL, 0, 0, false, $1)"


class Limit(NamedTuple):
    id: str
    name: str
    slots: int
    # In seconds, and None for a concurrency limit.
    per: float | None


def declare(runner: Runner, holder: str, limits: Sequence[Limit], age: float, *, wake: bool) -> None:
    """Put in force the limits of a worker that has been running for ``age`` seconds."""
    runner.run(_DECLARE, holder, age, *map(list, zip(*limits, strict=True)))
    sync(runner, wake=wake)


def sync(runner: Runner, *, wake: bool) -> None:
    runner.run("SELECT FROM workhorse.sync_limits($1)", wake)


def block(runner: Runner, holder: str, message_id: int, keys: str, *, wake: bool) -> None:
    """Hand back a message that was claimed without the slots that it needs."""
    runner.run(_BLOCK, holder, message_id, keys, wake, prepare=True)


def rate_margin(periods: Sequence[float]) -> float:
    return min(max(min(periods) * _MARGIN_SHARE, _SHORTEST_MARGIN), _LONGEST_MARGIN)


def start_rates(runner: Runner, holder: str, message_id: int, periods: Sequence[float]) -> None:
    statement = "SELECT workhorse.start_rates($1, $2, $3)"
    runner.run(statement, holder, message_id, rate_margin(periods), prepare=True)


def keep_slots(runner: Runner, holder: str, message_id: int, seconds: float) -> bool:
    """Hold a claim's concurrency slots for so long, also past its end. False if it has none."""
    return bool(runner.run(_KEEP, holder, message_id, seconds))


def free_kept_slots(runner: Runner, message_id: int, after_seconds: float) -> None:
    runner.run(_FREE_KEPT, message_id, after_seconds)


def sweep(runner: Runner, *, wake: bool) -> None:
    """Pass freed slots on to whoever waits for them."""
    runner.run(f"{_SWEEP}, set_config('synchronous_commit', 'off', true)", wake)


def prune(runner: Runner, *, wake: bool) -> None:
    """For housekeeping. It is also what ends a limit, once the last worker that has it is gone."""
    sync(runner, wake=wake)
    runner.run("SELECT FROM workhorse.prune_backlogs()")
