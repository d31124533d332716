"""Ending a message whose task is not run, or not again: its result and all that waits for it fail."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.app.task import Context
from celery.exceptions import ChordError, QueueNotFound, TaskRevokedError
from kombu.exceptions import OperationalError

from celery_workhorse.broker import envelope
from celery_workhorse.broker.fields import sound_fields
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.contracts.tags import TAGS, from_column
from celery_workhorse.db import claims, settings
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Claim
from celery_workhorse.db.errors import ConnectionLost, StatementError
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


@contextlib.contextmanager
def if_it_cannot_end(consumer: Any, message: Message, event: Event, error: BaseException) -> Iterator[None]:
    """Around Celery's handling of a failure or a revoke, which a damaged message can make fail in turn."""
    try:
        yield
    except (ConnectionLost, OperationalError):
        raise
    except Exception as failure:
        logger.error(
            "Celery could not handle the end of task %s: %s", message.row.task_id, type(failure).__name__
        )
        if message.acknowledged:
            return
        if isinstance(error, TaskRevokedError):
            _end_message(consumer, message, Event.REVOKED, None)
        else:
            _end_message(consumer, message, event, error if isinstance(error, Exception) else failure)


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
            end(apps[0], database, Claim(row.id, holder, "", history, None), row, *_failure_of_blocked(row))
    except WorkhorseError as error:
        logger.warning("Could not end %s[%s], so a worker will: %s", task.task, task.task_id, error)


def _end_message(consumer: Any, message: Message, event: Event, error: Exception | None) -> OpenEnding:
    lease = message.lease
    assert lease is not None
    claim = Claim(
        message.row.id, lease.id, lease.hostname, consumer.history.mode != "off", None, consumer.release
    )
    ending = end(consumer.app, lease.database, claim, message.row, event, error)
    ending.settle(message)
    return ending


def end(
    app: Any,
    database: Database,
    claim: Claim,
    row: Claimed,
    event: Event,
    error: Exception | None,
    edit: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> OpenEnding:
    """Write the ending with as much of the message as works, since any part of it may be damaged."""
    for fields in map(edit, _less_and_less_of(app, database, row)):
        ending = OpenEnding(
            database, claim, app.tasks.get(str(row.task or fields.get("task"))), fields, event
        )
        try:
            report(app, ending, fields, error)
            if not ending.is_over:
                ending.commit()
        except ConnectionLost as outage:
            ending.abandon(outage)
        except Exception as failure:
            if not (isinstance(failure, StatementError) and failure.is_transient):
                logger.error(
                    "Could not store all of the end of task %s: %s", row.task_id, type(failure).__name__
                )
                continue
            ending.abandon(failure)
        break
    return ending


def report(app: Any, ending: OpenEnding, fields: Mapping[str, Any], error: Exception | None) -> None:
    """Decide the ending, and tell the result backend. With no error, the task is revoked or has expired."""
    ending.decide(ending.failure, error)
    if not ending.task_id:
        return
    request = Context(fields, delivery_info={})
    with ending.as_current():
        backend = reports.attach((ending.task or app).backend)
        if error is None:
            backend.mark_as_revoked(request.id, ending.ending.outcome, request=request)
        else:
            backend.mark_as_failure(request.id, error, request=request)


def _less_and_less_of(app: Any, database: Database, row: Claimed) -> Iterator[dict[str, Any]]:
    """The fields of its request: all, then those that its chord needs, then its id, and at last none."""
    fields, identity = fields_of(app, database, row), {"task": row.task, "id": row.task_id}
    identity[TAGS] = fields.get(TAGS)
    if "args" in fields:
        yield fields
    if fields.get("group") and is_our_backend(app.backend):
        # The body names the chord; our backend keeps a copy for this case.
        with contextlib.suppress(StatementError):
            chord = app.backend.chord_body(str(fields["group"]))
            yield {
                **identity,
                "group": fields["group"],
                "group_index": fields.get("group_index"),
                "chord": chord,
            }
    yield {**identity, **{name: fields.get(name) for name in ("retries", "parent_id", "root_id")}}
    yield {}


def fields_of(app: Any, database: Database, row: Claimed) -> dict[str, Any]:
    """Those fields of the message's request that can be read, and are sound."""
    fields: dict[str, Any] = {}
    # If it has outlived an attempt to make it a dead letter, decoding it may be what kills the worker.
    may_decode = row.losses <= database.options.max_deliveries + 1
    with contextlib.suppress(UndecodableError):
        text = envelope.text_to_read(row, database.options.max_deliveries)
        stored = TaskMessage.stored(text, row.body, accepted_by(app) if may_decode else ())
        fields = sound_fields(stored.request_fields())
    if row.tags:
        fields[TAGS] = from_column(row.tags)
    # The row has the id that the caller waits for, whatever has become of the header.
    return {**fields, "task": row.task or fields.get("task"), "id": row.task_id or fields.get("id")}
