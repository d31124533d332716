"""The statements that claim, start and hand back messages."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from celery_workhorse.db.connection import Row, Runner, Statement
from celery_workhorse.db.endings import Claim
from celery_workhorse.db.needs import Need

# A claim takes no further message once it has this many bytes: a sixth of a second on a gigabit link.
CLAIM_BYTES = 16 * 1024 * 1024

_READY = f"SELECT * FROM workhorse.claim($1, $2, workhorse.pick_ready($2, $3, {CLAIM_BYTES}, $4, $5, $6))"

_NEEDING = f"""
SELECT * FROM workhorse.claim($1, $2, workhorse.pick_needing($2, $3, {CLAIM_BYTES}, $4, $5, $6, $7, $8))
"""

_AWAITING_ENDING = f"""
SELECT * FROM workhorse.claim($1, $2, workhorse.pick_awaiting_ending($2, $3, {CLAIM_BYTES}, $4))
"""

_LIMITED = f"""
SELECT sweep_again, claim_again, claimed.*
FROM workhorse.pick_limited($2, $3, {CLAIM_BYTES}, $4, $5)
    LEFT JOIN workhorse.claim($1, $2, all_picked) claimed ON true
"""

_UNROUTABLE = """
SELECT * FROM workhorse.claim($1, NULL, ARRAY(
    SELECT id FROM workhorse.message WHERE task_id = $2 AND blocked_on = 'unroutable' AND consumer IS NULL
    FOR UPDATE SKIP LOCKED))
"""

_LOOK = """
SELECT coalesce((
    SELECT CASE WHEN (SELECT revoked_at >= m.enqueued_at FROM workhorse.revocation WHERE task_id = m.task_id)
        THEN 'cancelled' ELSE 'held' END
    FROM workhorse.message m WHERE id = claim.message_id AND (consumer = claim.holder) IS TRUE
), workhorse.confirmed('lost'))
FROM unnest($1::uuid[], $2::bigint[]) WITH ORDINALITY claim (holder, message_id, place) ORDER BY place
"""

ClaimState = Literal["held", "cancelled", "lost"]

# For a transaction that only claims. A claim that a crash forgets only makes a message come again.
SKIP_DISK_WAIT = Statement("SELECT set_config('synchronous_commit', 'off', true)")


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
    # False if its id was revoked before it was sent, and None if that never was.
    revoked: bool | None
    # Set if it was blocked until a worker writes its ending, or if it has been set aside as paused.
    blocked_on: str | None
    task: str | None
    task_id: str | None
    envelope: str
    body: bytes
    # The keys of which the claim holds a slot. None for a message without limits.
    slot_keys: Sequence[str] | None
    # An operator has overruled its ETA.
    is_made_due: bool
    # It may have more than its header, from an earlier start or from an erasure.
    tags: Sequence[str] | None


class LimitedClaim(NamedTuple):
    """The reply to ``limited``."""

    claimed: list[Claimed]
    sweep_again: bool
    claim_again: bool

    @classmethod
    def read(cls, rows: list[Row]) -> "LimitedClaim":
        return cls([Claimed(*row[2:]) for row in rows if row[2] is not None], *rows[0][:2])


def ready(
    holder: str | None, queue: str, limit: int, *, low_first: bool = False, after: tuple[int, int] = (0, 0)
) -> Statement:
    """With no holder the messages are deleted as they are read. ``after`` is a priority and an id."""
    return Statement(_READY, (holder, queue, limit, low_first, *after))


def needing(
    holder: str | None, queue: str, limit: int, need: Need, priority: int, first_id: int, seconds: float
) -> Statement:
    """Only those that have been blocked for ``seconds``."""
    return Statement(
        _NEEDING, (holder, queue, limit, need.reason, list(need.value), priority, first_id, seconds)
    )


def awaiting_ending(holder: str | None, queue: str, limit: int, *, has_room: bool) -> Statement:
    return Statement(_AWAITING_ENDING, (holder, queue, limit, has_room))


def limited(
    holder: str | None, queue: str | None, limit: int, *, low_first: bool = False, wake: bool = False
) -> Statement:
    """It first sweeps the slots that have become free. With a limit of 0 it does only that."""
    return Statement(_LIMITED, (holder, queue, limit, low_first, wake))


def is_full(claimed: Sequence[Claimed], limit: int) -> bool:
    """Whether a claim has stopped at one of its limits, and so may have left more."""
    return len(claimed) == limit or sum(len(row.body) for row in claimed) >= CLAIM_BYTES


def claim(runner: Runner, statement: Statement) -> list[Claimed]:
    return [Claimed(*row) for row in runner.run(statement.sql, *statement.params)]


def claim_limited(runner: Runner, statement: Statement) -> list[Claimed]:
    """Repeats a statement from ``limited`` until it has claimed something or no free slot is left."""
    while True:
        reply = LimitedClaim.read(runner.run(statement.sql, *statement.params))
        if reply.claimed or not reply.sweep_again:
            return reply.claimed


def claim_unroutable(runner: Runner, holder: str, task_id: str | None) -> list[Claimed]:
    return claim(runner, Statement(_UNROUTABLE, (holder, task_id)))


# Why a start has not taken place, and the message is to be put back.
PUT_BACK = ("paused", "order", "unique key")

Verdict = Literal["started", "lost", "revoked", "paused", "order", "unique key"]

# The next try comes after a quarter of the time that it has waited, so a long wait costs few deliveries.
_POSTPONE = """
UPDATE workhorse.message
SET consumer = NULL, claimed_at = NULL, isolated = false, blocked_on = $3,
    deferrals = deferrals + 1, first_deferred_at = coalesce(first_deferred_at, now()),
    due_at = now() + least(interval '10 s', greatest(interval '50 ms', (now() - first_deferred_at) / 4))
WHERE id = $2 AND (consumer = $1) IS TRUE
RETURNING set_config('synchronous_commit', 'off', true),
    CASE WHEN $4 THEN pg_notify(workhorse.channel(queue), 'scheduled') END
"""


def start(
    runner: Runner,
    holder: str,
    worker: str,
    message_id: int,
    *,
    early: bool,
    durable: bool,
    history: tuple[int | None, str | None, str | None] = (None, None, None),
    frees_key: bool = False,
    parent_id: str | None = None,
    release: str | None = None,
) -> Verdict:
    """``history`` has the number of the attempt, and the ids of its parent and its root."""
    statement = "SELECT workhorse.start($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
    rows = runner.run(
        statement,
        holder,
        worker,
        message_id,
        early,
        durable,
        *history,
        frees_key,
        parent_id,
        release,
        prepare=True,
    )
    verdict: Verdict = rows[0][0]
    return verdict


def postpone(runner: Runner, holder: str, message_id: int, reason: str, *, wake: bool) -> None:
    """Hand back a message that must wait for another task before it may start."""
    runner.run(_POSTPONE, holder, message_id, reason, wake, prepare=True)


def look(runner: Runner, claim: Claim) -> ClaimState:
    """What has become of the claim of a running task."""
    return look_at_all(runner, [claim])[0]


def look_at_all(runner: Runner, claims: Sequence[Claim]) -> list[ClaimState]:
    holders, ids = [claim.holder for claim in claims], [claim.message_id for claim in claims]
    return [row[0] for row in runner.run(_LOOK, holders, ids, prepare=True)]


def release(
    runner: Runner, holder: str, ids: Sequence[int], *, lost: bool, unstarted: bool, wake: bool
) -> None:
    runner.run(
        "SELECT workhorse.release($1, $2, false, $3, $4, $5)", holder, list(ids), lost, unstarted, wake
    )


def release_others(runner: Runner, holder: str, kept: Sequence[int], *, lost: bool, wake: bool) -> None:
    runner.run("SELECT workhorse.release($1, $2, true, $3, false, $4)", holder, list(kept), lost, wake)


def isolate(runner: Runner, holder: str, message_id: int) -> None:
    """It names the worker at once, since the message may kill that even before its task starts."""
    runner.run(
        "UPDATE workhorse.message SET isolated = true, "
        "(started_by, started_release) = (SELECT hostname, release FROM workhorse.consumer WHERE id = $1) "
        "WHERE id = $2 AND (consumer = $1) IS TRUE",
        holder,
        message_id,
    )
