"""Leases, and what can become of a claimed message."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from celery_workhorse.store.connection import Runner
from celery_workhorse.store.publishing import Outgoing

# Sent without blocking by the consumer's event loop; see 0001_broker.sql for arguments and rows.
CLAIM = "SELECT * FROM workhorse.claim($1, $2, $3, $4, $5, $6, $7, $8)"
PEEK = "SELECT * FROM workhorse.peek($1)"
LISTEN = "SELECT * FROM workhorse.listen($1)"

# Enough for any traceback that a person would read.
_TEXT_LIMIT = 64 * 1024

_DEFER = """
UPDATE workhorse.message
SET consumer = NULL, claimed_at = NULL, isolated = false, due_at = now() + $3::float8 * interval '1 s',
    deferrals = deferrals + 1, first_deferred_at = coalesce(first_deferred_at, now())
WHERE id = $2 AND (consumer = $1) IS TRUE
RETURNING set_config('synchronous_commit', 'off', true),
    CASE WHEN $4 THEN pg_notify(workhorse.channel(queue), 'scheduled') END
"""

_DEAD_LETTER_COLUMNS = """workhorse.dead_letter
    (enqueued_at, priority, queue, task, task_id, contract_version, envelope, body,
     reason, error, traceback)"""

_DEAD_LETTER = f"""
WITH moved AS (DELETE FROM workhorse.message WHERE id = $2 AND (consumer = $1) IS TRUE RETURNING *)
INSERT INTO {_DEAD_LETTER_COLUMNS}
SELECT enqueued_at, priority, queue, task, task_id, contract_version, envelope, body, $3, $4, $5 FROM moved
"""

# Repeatable: a second try, after a lost reply, finds the first one's row.
_DEAD_LETTER_COPY = f"""
INSERT INTO {_DEAD_LETTER_COLUMNS}
SELECT now() - $1::float8 * interval '1 s', $2, $3, $4, $5, $6, $7, $8, $9, $10, $11
WHERE NOT EXISTS (SELECT FROM workhorse.dead_letter WHERE task_id = $5 AND envelope = $7 AND queue = $3)
"""


class Claimed(NamedTuple):
    """A row of ``workhorse.claim``."""

    id: int
    priority: int
    redelivered: bool
    losses: int
    isolated: bool
    deferrals: int
    deferred_for: float
    age: float
    expired: bool
    revoked: bool
    envelope: str
    body: bytes


class Cause(NamedTuple):
    """Why a message became a dead letter. Operators read this, so it must hold no sensitive value."""

    reason: str
    error: str | None = None
    traceback: str | None = None

    def storable(self) -> list[str | None]:
        return [
            text and text[:_TEXT_LIMIT].replace("\0", r"\x00").encode(errors="backslashreplace").decode()
            for text in self
        ]


def register(
    runner: Runner,
    holder: UUID,
    hostname: str,
    queues: Sequence[str],
    tasks: Mapping[str, Any] | None,
    seconds: float,
) -> None:
    runner.run(
        "INSERT INTO workhorse.consumer (id, hostname, pid, queues, tasks, expires_at) "
        "VALUES ($1, $2, $3, $4, $5, now() + $6::float8 * interval '1 s')",
        holder,
        hostname,
        os.getpid(),
        list(queues),
        None if tasks is None else json.dumps(tasks),
        seconds,
    )


def renew(
    runner: Runner, holder: UUID, seconds: float, queues: Sequence[str], *, reap: bool, wake: bool
) -> tuple[bool, float | None]:
    """Whether the lease still stood, and the seconds until the next lease of anyone runs out."""
    held, next_expiry_in = runner.run(
        "SELECT * FROM workhorse.renew($1, $2, $3, $4, $5)", holder, seconds, list(queues), reap, wake
    )[0]
    return held, next_expiry_in


def unregister(runner: Runner, holder: UUID, *, wake: bool) -> None:
    """End a lease and hand back whatever it still holds."""
    runner.run(
        "WITH ended AS (DELETE FROM workhorse.consumer WHERE id = $1) "
        "SELECT workhorse.release($1, '{}', true, false, $2)",
        holder,
        wake,
    )


def ack(runner: Runner, holder: UUID, ids: Sequence[int]) -> None:
    runner.run(CLAIM, holder, list(ids), None, None, 0, False, None, None, prepare=True)


def release(runner: Runner, holder: UUID, ids: Sequence[int], *, lost: bool, wake: bool) -> None:
    runner.run("SELECT workhorse.release($1, $2, false, $3, $4)", holder, list(ids), lost, wake)


def release_others(runner: Runner, holder: UUID, kept: Sequence[int], *, wake: bool) -> None:
    runner.run("SELECT workhorse.release($1, $2, true, false, $3)", holder, list(kept), wake)


def identify(runner: Runner, message_id: int) -> dict[str, str]:
    """The task's name and id, as headers, for a message whose envelope cannot be read."""
    rows = runner.run(
        "SELECT task, task_id FROM workhorse.message WHERE id = $1 AND task IS NOT NULL", message_id
    )
    return {"task": rows[0][0], "id": rows[0][1]} if rows else {}


def isolate(runner: Runner, holder: UUID, message_id: int) -> None:
    runner.run(
        "UPDATE workhorse.message SET isolated = true WHERE id = $2 AND (consumer = $1) IS TRUE",
        holder,
        message_id,
    )


def defer(runner: Runner, holder: UUID, message_id: int, seconds: float, *, wake: bool) -> None:
    runner.run(_DEFER, holder, message_id, seconds, wake)


def dead_letter(runner: Runner, holder: UUID, message_id: int, cause: Cause) -> None:
    runner.run(_DEAD_LETTER, holder, message_id, *cause.storable())


def dead_letter_copy(runner: Runner, message: Outgoing, age: float, cause: Cause) -> None:
    """For a task that was acked before it ran: its row is gone, and only the worker still has it."""
    runner.run(
        _DEAD_LETTER_COPY,
        age,
        message.priority,
        message.routing_key,
        message.task,
        message.task_id,
        message.contract_version,
        message.envelope,
        message.body,
        *cause.storable(),
    )
