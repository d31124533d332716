"""``finish_on``: recording a task's success in the task's own transaction."""

from typing import Any, TypeVar, overload

from celery_workhorse.contracts.sensitive import NOTHING
from celery_workhorse.contrib.connections import connection_source
from celery_workhorse.db import caller_transaction, finish_records
from celery_workhorse.db.caller_transaction import CallerConnection
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.encryption.finish_records import record_of
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.task import execution
from celery_workhorse.task.checkpoints import attempt_of
from celery_workhorse.task.requests import sensitive_of
from celery_workhorse.upstream.running import running_tasks
from celery_workhorse.worker.attempt import Attempt

T = TypeVar("T")


@overload
def finish_on(connection: object) -> None: ...


@overload
def finish_on(connection: object, result: T) -> T: ...


def finish_on(connection: object, result: Any = None) -> Any:
    """Record in the transaction on ``connection`` that the running task has succeeded, and return ``result``.

    If that transaction commits, the task's function is never run again for this message. It raises
    ``LeaseLostError`` if another worker has taken the task over, so that the transaction rolls back. It
    takes what ``publish_on`` takes. In eager mode and in a direct call it only returns ``result``.
    """
    if attempt := running_attempt():
        record(attempt, connection_source(connection)(), result)
    return result


def running_attempt() -> Attempt | None:
    running = running_tasks()
    attempt = attempt_of(running[-1], "finish_on") if running else None
    return attempt if isinstance(attempt, Attempt) else None


def record(attempt: Attempt, caller: CallerConnection | None, result: Any) -> None:
    task, claim = attempt.task, attempt.claim
    result = execution.checked_result(task, result)
    keys = (sensitive_of(task.app, task.request) or NOTHING).result
    serializer = task.app.conf.result_serializer
    stored = record_of(Keyring.of(task.app), keys, result, str(attempt.task_id), serializer)
    if caller is None or not caller.is_in_transaction:
        raise ConfigurationError(
            f"{task.name} called finish_on outside a transaction, so its writes would not commit together "
            "with its success. Call it inside the transaction's block."
        )
    transaction = caller_transaction.join(caller, attempt.database)
    assert transaction is not None
    try:
        written = finish_records.write(transaction, claim.holder, claim.message_id, stored)
    except Exception:
        # Under REPEATABLE READ, a claim that was taken back shows as a serialization failure.
        if attempt.check_claim() or not attempt.is_stale:
            raise
        written = None
    if written is not None:
        attempt.transaction = transaction, written.transaction_id
    if written is None or not (written.is_read_committed or attempt.check_claim()):
        raise attempt.lease_lost()
