"""Ending a message whose task is not run, or not again: its result and all that waits for it fail."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.app.task import Context
from celery.exceptions import ChordError, QueueNotFound

from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import claims, settings
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Claim
from celery_workhorse.db.publishing import Outgoing
from celery_workhorse.message import TaskMessage, UndecodableError, accepted_by
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.results.chords import TOO_LARGE
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.upstream.running import producing_apps
from celery_workhorse.worker import reports
from celery_workhorse.worker.ending import OpenEnding

logger = logging.getLogger(__name__)


def fail_and_dead_letter(consumer: Any, message: Message, event: Event, error: Exception) -> None:
    row = message.row
    # A log line may say no more than this of a message whose arguments nobody has checked.
    name = f"{row.task}[{row.task_id}]" if row.task else f"Message {row.id} of queue {message.queue!r}"
    logger.error("%s is now a dead letter: %r", name, error)
    ending = _end_message(consumer, message, event, error)
    if ending.is_written and ending.task_id and consumer.event_dispatcher:
        consumer.event_dispatcher.send("task-failed", uuid=ending.task_id, exception=repr(error))


def end_revoked(consumer: Any, message: Message) -> None:
    """For a revoked or expired task that this worker lacks, and so cannot make a request of."""
    _end_message(consumer, message, Event.REVOKED if message.is_revoked else Event.EXPIRED, None)


def fail_poison_message(consumer: Any, message: Message, deliveries: int) -> None:
    error = WorkerLostError(f"The process that ran the task died on {deliveries} deliveries.")
    fail_and_dead_letter(consumer, message, Event.PROCESS_DIED, error)


def end_blocked(consumer: Any, message: Message) -> None:
    """For a row that was blocked until a worker could write its ending."""
    fail_and_dead_letter(consumer, message, *_failure_of_blocked(message.row))


def _failure_of_blocked(row: Claimed) -> tuple[Event, Exception]:
    if row.blocked_on == "unroutable":
        fields: Any = {}
        with contextlib.suppress(UndecodableError):
            fields = TaskMessage.stored(row.envelope).envelope
        return Event.UNROUTABLE, QueueNotFound(
            f"No queue is bound to exchange {fields.get('exchange')!r} for key {fields.get('routing_key')!r}."
        )
    if row.blocked_on == "chord_too_large":
        return Event.CHORD_TOO_LARGE, ChordError(TOO_LARGE)
    return Event.WORKER_LOST, WorkerLostError(
        "The worker was lost after it had started the task, and with early ack that is not run again."
    )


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
            claim = Claim(row.id, holder, "", history, None)
            with _reported(apps[0], database, claim, row, *_failure_of_blocked(row)) as ending:
                ending.commit_or_abandon()
    except WorkhorseError as error:
        logger.warning("Could not end %s[%s], so a worker will: %s", task.task, task.task_id, error)


def _end_message(consumer: Any, message: Message, event: Event, error: Exception | None) -> OpenEnding:
    lease = message.lease
    assert lease is not None
    claim = Claim(message.row.id, lease.id, lease.hostname, consumer.history.mode != "off", None)
    with _reported(consumer.app, lease.database, claim, message.row, event, error) as ending:
        ending.settle(message)
    return ending


@contextlib.contextmanager
def _reported(
    app: Any, database: Database, claim: Claim, row: Claimed, event: Event, error: Exception | None
) -> Iterator[OpenEnding]:
    """The message's ending, once the result backend has been told of it. With no error, it is revoked."""
    request = _request_of(app, database, row)
    ending = OpenEnding(database, claim, app.tasks.get(str(request.task)), vars(request), event)
    ending.decide(event, error)
    with ending.as_current():
        try:
            backend = reports.attach((ending.task or app).backend)
            if request.id and error is None:
                backend.mark_as_revoked(request.id, ending.ending.outcome, request=request)
            elif request.id:
                backend.mark_as_failure(request.id, error, request=request)
        except Exception as failure:
            logger.error("Could not store the failure of task %s: %s", request.id, type(failure).__name__)
        yield ending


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
