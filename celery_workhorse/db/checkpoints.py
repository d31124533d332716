"""The statements that read and replace the call of a running task."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.endings import Claim
from celery_workhorse.db.errors import StaleSelection

_WRITE = """
SELECT workhorse.checkpoint($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11), pg_current_xact_id()::text
"""

_HELD = "FROM workhorse.message WHERE id = $2 AND (consumer = $1) IS TRUE"


class StoredCall(NamedTuple):
    task: str
    contract_version: str | None
    envelope: str
    body: bytes


class Checkpoint(NamedTuple):
    call: StoredCall
    # The revision of the contract policy that its version was chosen from.
    selection: int | None
    # Whether any argument has changed.
    is_progress: bool


class Written(NamedTuple):
    verdict: Literal["saved", "cancelled", "lost"]
    transaction_id: str


class Losses(NamedTuple):
    deliveries: int
    has_checkpoint: bool


def write(runner: Runner, claim: Claim, checkpoint: Checkpoint, history: Sequence[object]) -> Written:
    """``history`` is that of ``claims.start``."""
    call, selection, is_progress = checkpoint
    (row,) = runner.run(
        _WRITE, claim.holder, claim.message_id, *call, selection, is_progress, *history, prepare=True
    )
    if row[0] == "stale":
        raise StaleSelection(f"The selected contract version of {call.task} has changed.")
    return Written._make(row)


def read(runner: Runner, claim: Claim) -> StoredCall | None:
    """None if the claim is gone."""
    rows = runner.run(
        f"SELECT task, contract_version, envelope, body {_HELD}", claim.holder, claim.message_id
    )
    return next(map(StoredCall._make, rows), None)


def losses(runner: Runner, claim: Claim) -> Losses | None:
    """As they are now, since each checkpoint clears them. None if the claim is gone."""
    rows = runner.run(f"SELECT losses, checkpointed_at IS NOT NULL {_HELD}", claim.holder, claim.message_id)
    return next(map(Losses._make, rows), None)
