"""The statements for concurrency and rate limits. The schema migration for limits explains their design."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db.connection import Runner, id_array

# What ``blocked_on`` begins with while a message waits for its slots.
PREFIX = "limit "

# A key begins with the id of its limit.
ID_LENGTH = 12

# The verdicts by which a claim says that there are more slots to sweep, and more messages to claim.
SWEEP_AGAIN, CLAIM_AGAIN = "sweep", "claim"

_DECLARE = """
INSERT INTO workhorse.declared_limit
SELECT $1, id, now() - $2::float8 * interval '1 s', name, slots, per * interval '1 s'
FROM unnest($3::text[], $4::text[], $5::bigint[], $6::float8[]) given (id, name, slots, per)
"""

# The message table's trigger then blocks it.
_BLOCK = """
UPDATE workhorse.message
SET limit_keys = $3, consumer = NULL, claimed_at = NULL,
    started_at = NULL, started_by = NULL, acked_early = NULL
WHERE id = $2 AND (consumer = $1) IS TRUE
RETURNING set_config('synchronous_commit', 'off', true),
    CASE WHEN $4 THEN pg_notify(workhorse.channel(queue), 'limited') END
"""

_SWEEP = "SELECT FROM workhorse.claim_limited_v3(NULL, NULL, NULL, 0, 0, false, NULL, $1)"


class Limit(NamedTuple):
    id: str
    name: str
    slots: int
    # In seconds, and None for a concurrency limit.
    per: float | None


class Start(NamedTuple):
    """When the task of a claim with rate slots began, by ``time.monotonic``. None if it never will."""

    message_id: int
    taken_in: int
    at: float | None


def declare(runner: Runner, holder: str, limits: Sequence[Limit], age: float, *, wake: bool) -> None:
    """Put in force the limits of a worker that has been running for ``age`` seconds."""
    runner.run(_DECLARE, holder, age, *map(list, zip(*limits, strict=True)))
    sync(runner, wake=wake)


def sync(runner: Runner, *, wake: bool) -> None:
    runner.run("SELECT FROM workhorse.sync_limits_v3($1)", wake)


def block(runner: Runner, holder: str, message_id: int, keys: str, *, wake: bool) -> None:
    """Hand back a message that was claimed without the slots that it needs."""
    runner.run(_BLOCK, holder, message_id, keys, wake, prepare=True)


def note_starts(runner: Runner, starts: Sequence[Start], now: float) -> bool:
    """Returns False if it must be repeated."""
    statement = "SELECT workhorse.note_starts_v3($1, $2, $3)"
    agos = ",".join("NULL" if start.at is None else f"{now - start.at:.6f}" for start in starts)
    ids, claims = id_array(start.message_id for start in starts), id_array(start.taken_in for start in starts)
    return bool(runner.run(statement, ids, claims, f"{{{agos}}}", prepare=True)[0][0])


def sweep(runner: Runner, *, wake: bool) -> None:
    """Pass freed slots on to whoever waits for them."""
    runner.run(f"{_SWEEP}, set_config('synchronous_commit', 'off', true)", wake)


def prune(runner: Runner, *, wake: bool) -> None:
    """For housekeeping. It is also what ends a limit, once the last worker that has it is gone."""
    sync(runner, wake=wake)
    runner.run("SELECT FROM workhorse.prune_backlogs_v3()")
