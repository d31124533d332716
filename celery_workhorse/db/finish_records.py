"""What ``finish_on`` writes in a task's own transaction: that the task has succeeded, and its result."""

from typing import NamedTuple

from celery_workhorse.db.connection import Runner

# The lock lasts until the caller's commit. Whoever takes back a claim skips a row that has it.
_WRITE = """
WITH held AS (SELECT id FROM workhorse.message WHERE id = $2 AND (consumer = $1) IS TRUE FOR KEY SHARE)
INSERT INTO workhorse.finish_record SELECT id, $3, $4, $5 FROM held
ON CONFLICT (message_id) DO UPDATE
SET content_type = excluded.content_type, content_encoding = excluded.content_encoding,
    result = excluded.result
RETURNING pg_current_xact_id()::text, current_setting('transaction_isolation') = 'read committed'
"""


class FinishRecord(NamedTuple):
    content_type: str
    content_encoding: str
    result: bytes


class Written(NamedTuple):
    transaction_id: str
    # If not, the transaction's snapshot may still show a claim that has been taken back.
    is_read_committed: bool


def write(transaction: Runner, holder: str, message_id: int, record: FinishRecord) -> Written | None:
    """Returns None if the holder has lost its claim."""
    return next(map(Written._make, transaction.run(_WRITE, holder, message_id, *record)), None)


def read(runner: Runner, message_id: int) -> FinishRecord | None:
    statement = (
        "SELECT content_type, content_encoding, result FROM workhorse.finish_record WHERE message_id = $1"
    )
    return next(map(FinishRecord._make, runner.run(statement, message_id)), None)


def wait_for_writer(runner: Runner, message_id: int) -> None:
    runner.run("SELECT FROM workhorse.message WHERE id = $1 FOR UPDATE", message_id)


def is_in_progress(runner: Runner, transaction_id: str) -> bool:
    # Not pg_xact_status, which raises for an id that a crash has made the server forget.
    statement = "SELECT FROM pg_locks WHERE transactionid = $1::text::xid8::xid AND mode = 'ExclusiveLock'"
    return bool(runner.run(statement, transaction_id))
