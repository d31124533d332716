"""The statements that take and renew leases, and that claim, start and hand back messages."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from celery_workhorse.db import limits
from celery_workhorse.db.connection import Runner, id_array

# Sent without blocking by the consumer's event loop; schema.sql has the arguments and the rows.
CLAIM = f"SELECT * FROM workhorse.claim_v2({', '.join(f'${n}' for n in range(1, 20))})"
# For the same turn, if what it claims is blocked. Its first part then claims nothing.
CLAIM_NEEDING = (
    f"{CLAIM} UNION ALL SELECT * FROM workhorse.claim_needing_v2($20, $21, $22, $23, $24, $25, $26, $27)"
)
# For the same turn, if it is to sweep slots or to claim messages with limits.
CLAIM_LIMITED = (
    f"SELECT *, NULL::text[], NULL::bigint FROM ({CLAIM}) turn "
    "UNION ALL SELECT * FROM workhorse.claim_limited_v3($1, $2, $20, $21, $22, $23, $24, $7 IS NOT NULL)"
)
PEEK = "SELECT * FROM workhorse.peek_v4($1, $2)"
COUNT_CONSUMERS = """
SELECT queue, (SELECT count(*) FROM workhorse.consumer WHERE queue = ANY (queues) AND expires_at > now())
FROM unnest($1::text[]) queue
"""
LISTEN = "SELECT * FROM workhorse.listen($1)"

# A claim takes no further message once it has this many bytes: a sixth of a second on a gigabit link.
CLAIM_BYTES = 16 * 1024 * 1024

STARTED = "started"
# The verdicts of the rows that are claims.
CLAIMED = (None, STARTED)

_REGISTER = """
WITH ended AS (
    DELETE FROM workhorse.consumer_needs WHERE consumer = ANY (ARRAY(
        SELECT consumer FROM workhorse.consumer_needs n
        WHERE NOT EXISTS (SELECT FROM workhorse.consumer WHERE id = n.consumer) FOR UPDATE SKIP LOCKED))
), met AS (INSERT INTO workhorse.consumer_needs VALUES ($1, $7))
INSERT INTO workhorse.consumer (id, hostname, pid, queues, tasks, expires_at)
VALUES ($1, $2, $3, $4, $5, now() + $6::float8 * interval '1 s')
"""

_CLAIM_UNROUTABLE = """
UPDATE workhorse.message SET consumer = $1, claimed_at = now(), due_at = NULL
WHERE task_id = $2 AND blocked_on = 'unroutable' AND consumer IS NULL
RETURNING id, NULL, priority, false, 0, false, 0, 0, 0, false, NULL, blocked_on, task, task_id, envelope, body
"""


class Claimed(NamedTuple):
    """A row of ``workhorse.claim_v2``."""

    id: int
    # Unless it is one of CLAIMED, the row is no claim, and this says why an ending or a start had no effect.
    verdict: str | None
    priority: int
    redelivered: bool
    losses: int
    isolated: bool
    deferrals: int
    deferred_for: float
    age: float
    expired: bool
    # False if its id was revoked before it was sent, and None if that never was.
    revoked: bool | None
    # Set if it was blocked until a worker writes its ending.
    blocked_on: str | None
    task: str | None
    task_id: str | None
    envelope: str
    body: bytes
    # These two only from ``workhorse.claim_limited_v3``.
    slot_keys: Sequence[str] | None = None
    taken_in: int | None = None


class Wanted(NamedTuple):
    """The arguments of ``workhorse.claim_v2`` that say what to claim."""

    # None deletes the messages as they are read.
    claimant: str | None = None
    queue: str | None = None
    limit: int = 0
    max_bytes: int = CLAIM_BYTES
    low_first: bool = False
    skip_priority: int = 0
    skip_id: int = 0
    blocked: bool = False
    # Among the first ``start_count`` messages, those of these tasks are marked as started.
    start_tasks: list[str] | None = None
    start_count: int = 0

    @property
    def limited(self) -> tuple[Any, ...]:
        """The last arguments of ``CLAIM_LIMITED``."""
        return self.queue, self.limit, self.max_bytes, self.low_first, self.start_tasks


def claim(runner: Runner, wanted: Wanted) -> list[Claimed]:
    return [Claimed(*row) for row in runner.run(CLAIM, *[None] * 9, *wanted)]


def claim_limited(runner: Runner, wanted: Wanted, worker: str) -> list[Claimed]:
    """Also sweeps, until no free slot is left."""
    while True:
        turn = (wanted.claimant, worker, *[None] * 7, *Wanted(), *wanted.limited)
        rows = [Claimed(*row) for row in runner.run(CLAIM_LIMITED, *turn)]
        claimed = [row for row in rows if row.verdict in CLAIMED]
        if claimed or all(row.verdict != limits.SWEEP_AGAIN for row in rows):
            return claimed


def claim_unroutable(runner: Runner, holder: str, task_id: str | None) -> list[Claimed]:
    return [Claimed(*row) for row in runner.run(_CLAIM_UNROUTABLE, holder, task_id)]


def start(
    runner: Runner, holder: str, worker: str, ids: Sequence[int], *, early: bool, ago: float = 0
) -> bool:
    """Returns False if the holder has lost one of the claims."""
    statement = "SELECT workhorse.start_v2($1, $2, $3, $4, $5)"
    started = runner.run(statement, holder, worker, id_array(ids), early, ago, prepare=True)[0][0]
    return len(started) == len(ids)


def is_held(runner: Runner, holder: str, message_id: int) -> bool:
    return runner.run("SELECT consumer = $1 FROM workhorse.message WHERE id = $2", holder, message_id) == [
        (True,)
    ]


def register(
    runner: Runner,
    holder: str,
    hostname: str,
    queues: Sequence[str],
    tasks: Mapping[str, Any] | None,
    seconds: float,
    needs_met: Collection[str],
) -> None:
    runner.run(
        _REGISTER,
        holder,
        hostname,
        os.getpid(),
        list(queues),
        None if tasks is None else json.dumps(tasks),
        seconds,
        list(needs_met),
    )


def renew(
    runner: Runner, holder: str, seconds: float, queues: Sequence[str], *, reap: bool, wake: bool
) -> tuple[bool, float | None]:
    """Whether the lease still stood, and the seconds until the next lease of anyone runs out."""
    statement = "SELECT * FROM workhorse.renew($1, $2, $3, $4, $5)"
    held, next_expiry_in = runner.run(statement, holder, seconds, list(queues), reap, wake, prepare=True)[0]
    return held, next_expiry_in


def unregister(runner: Runner, holder: str, *, wake: bool) -> None:
    """End a lease and hand back whatever it still holds."""
    runner.run(
        "WITH ended AS (DELETE FROM workhorse.consumer WHERE id = $1) "
        "SELECT workhorse.release_v2($1, '{}', true, false, false, $2)",
        holder,
        wake,
    )


def release(
    runner: Runner, holder: str, ids: Sequence[int], *, lost: bool, unstarted: bool, wake: bool
) -> None:
    statement = "SELECT workhorse.release_v2($1, $2, false, $3, $4, $5)"
    runner.run(statement, holder, list(ids), lost, unstarted, wake)


def release_others(runner: Runner, holder: str, kept: Sequence[int], *, wake: bool) -> None:
    """None of the others has begun to run, even if it is marked as started."""
    runner.run("SELECT workhorse.release_v2($1, $2, true, false, true, $3)", holder, list(kept), wake)


def isolate(runner: Runner, holder: str, message_id: int) -> None:
    runner.run(
        "UPDATE workhorse.message SET isolated = true WHERE id = $2 AND (consumer = $1) IS TRUE",
        holder,
        message_id,
    )
