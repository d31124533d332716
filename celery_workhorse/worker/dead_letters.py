"""Ending a message whose task is not run, or not again: its result and all that waits for it fail."""

import contextlib
import logging
import uuid
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.app.task import Context
from celery.exceptions import ChordError, QueueNotFound, TaskRevokedError

from celery_workhorse.broker.message import Message
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import claims, settings
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.message import TaskMessage, UndecodableError, accepted_by
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.results.chords import TOO_LARGE
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.upstream.running import producing_apps
from celery_workhorse.worker.ending import Claim, OpenEnding, current_ending

logger = logging.getLogger(__name__)

# The outcome in the history, where it is not "failed".
_OUTCOMES = {"undecodable": "undecodable", "killed_worker": "worker_lost", "worker_lost": "worker_lost"}


def fail_and_dead_letter(consumer: Any, message: Message, reason: str, error: Exception) -> None:
    lease, row = message.lease, message.row
    assert lease is not None
    # A log line may say no more than this of a message whose arguments nobody has checked.
    name = f"{row.task}[{row.task_id}]" if row.task else f"Message {row.id} of queue {message.queue!r}"
    logger.error("%s is now a dead letter: %r", name, error)
    claim = Claim(row.id, lease.id, lease.hostname, consumer.history.mode != "off", None)
    ending = _end(consumer.app, lease.database, claim, row, reason, error)
    if ending.is_abandoned:
        message.hand_back(lost=True)
        return
    message.finish(None)
    if ending.is_written and ending.task_id and consumer.event_dispatcher:
        consumer.event_dispatcher.send("task-failed", uuid=ending.task_id, exception=repr(error))


def end_revoked(consumer: Any, message: Message) -> None:
    """For a revoked or expired task that this worker lacks, and so cannot make a request of."""
    lease, row = message.lease, message.row
    assert lease is not None
    reason = "revoked" if message.is_revoked else "expired"
    claim = Claim(row.id, lease.id, lease.hostname, consumer.history.mode != "off", None)
    if _end(consumer.app, lease.database, claim, row, reason, TaskRevokedError(reason)).is_abandoned:
        message.hand_back()
    else:
        message.finish(None)


def fail_poison_message(consumer: Any, message: Message, deliveries: int) -> None:
    error = WorkerLostError(f"The process that ran the task died on {deliveries} deliveries.")
    fail_and_dead_letter(consumer, message, "killed_worker", error)


def end_blocked(consumer: Any, message: Message) -> None:
    """For a row that was blocked until a worker could write its ending."""
    reason = str(message.row.blocked_on)
    fail_and_dead_letter(consumer, message, reason, _error_of_blocked(message.row))


def _error_of_blocked(row: Claimed) -> Exception:
    error: Exception
    if row.blocked_on == "unroutable":
        fields: Any = {}
        with contextlib.suppress(UndecodableError):
            fields = TaskMessage.stored(row.envelope).envelope
        error = QueueNotFound(
            f"No queue is bound to exchange {fields.get('exchange')!r} for key {fields.get('routing_key')!r}."
        )
    elif row.blocked_on == "chord_too_large":
        error = ChordError(TOO_LARGE)
    else:
        error = WorkerLostError(
            "The worker was lost after it had started the task, and with early ack that is not run again."
        )
    return error


def end_unroutable(database: Database, task: Outgoing) -> None:
    """In the producer, so that its caller hears at once. If that does not work, any worker does it."""
    apps = [app for app in producing_apps() if ContractRegistry.of(app).database is database]
    apps = [app for app in apps if task.task in app.tasks] or apps
    # Otherwise there is no telling where its caller waits for the result.
    if len({str(app.conf.result_backend) for app in apps}) != 1:
        return
    holder, history = str(uuid.uuid4()), settings.history(apps[0].conf).mode != "off"
    try:
        for row in claims.claim_unroutable(database, holder, task.task_id):
            _end(
                apps[0],
                database,
                Claim(row.id, holder, "", history, None),
                row,
                "unroutable",
                _error_of_blocked(row),
            )
    except WorkhorseError as error:
        logger.warning("Could not end %s[%s], so a worker will: %s", task.task, task.task_id, error)


def _end(
    app: Any, database: Database, claim: Claim, row: Claimed, reason: str, error: Exception
) -> OpenEnding:
    request = _request_of(app, database, row)
    ending = OpenEnding(database, claim, app.tasks.get(str(request.task)), vars(request))
    is_revoked = isinstance(error, TaskRevokedError)
    token = current_ending.set(ending)
    try:
        if request.id and is_revoked:
            app.backend.mark_as_revoked(request.id, reason, request=request)
        elif request.id:
            (ending.task or app).backend.mark_as_failure(request.id, error, request=request)
    except Exception as failure:
        logger.error("Could not store the failure of task %s: %s", request.id, type(failure).__name__)
    try:
        if is_revoked:
            ending.decide(reason)
        else:
            ending.fail(_OUTCOMES.get(reason, "failed"), reason, error, None)
        if not ending.is_over:
            ending.commit()
    except (ConnectionLost, StatementError) as failure:
        ending.abandon(failure)
    finally:
        current_ending.reset(token)
    return ending


def _request_of(app: Any, database: Database, row: Claimed) -> Any:
    fields = {"task": row.task, "id": row.task_id}
    # If it has outlived an attempt to make it a dead letter, decoding it may be what kills the worker.
    may_decode = row.losses <= database.options.max_deliveries + 1
    with contextlib.suppress(UndecodableError):
        fields.update(
            TaskMessage.stored(
                row.envelope, row.body, accepted_by(app) if may_decode else ()
            ).request_fields()
        )
    if "args" not in fields and fields.get("group") and is_our_backend(app.backend):
        # The body names the chord; our backend keeps a copy for this case.
        fields["chord"] = app.backend.chord_body(str(fields["group"]))
    return Context(fields, delivery_info={})
