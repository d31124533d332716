"""Ending a task for good: its result, its chord and its errbacks fail, and its message is kept."""

import logging
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.app.task import Context

from celery_workhorse.message import TaskMessage, accepted_by
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.store.claims import Cause
from celery_workhorse.store.errors import ConnectionLost
from celery_workhorse.transport.message import Message

logger = logging.getLogger(__name__)


def describe(message: Message) -> str:
    """All that a log line may say of a message whose arguments nobody has vetted."""
    if not message.is_task:
        return f"message {message.row.id} of queue {message.queue!r}"
    return f"{message.task}[{message.task_id}]"


def fail_and_dead_letter(consumer: Any, message: Message, reason: str, error: Exception) -> None:
    """For a message that does not reach, or must not again reach, its task."""
    logger.error("%s is now a dead letter: %r", describe(message), error)
    request = request_of(consumer.app, message)
    if request.id:
        task = consumer.app.tasks.get(str(request.task))
        try:
            (task or consumer.app).backend.mark_as_failure(request.id, error, request=request)
        except ConnectionLost:
            # Keeps the claim's fate open: it comes back, and its caller is told then.
            message.hand_back(lost=True)
            raise
        except Exception as failure:
            logger.error("Could not store the failure of %s: %s", describe(message), type(failure).__name__)
        if consumer.event_dispatcher:
            consumer.event_dispatcher.send("task-failed", uuid=request.id, exception=repr(error))
    message.dead_letter(Cause(reason, repr(error)))


def fail_poison_message(consumer: Any, message: Message, deliveries: int) -> None:
    error = WorkerLostError(f"The process that ran the task died on {deliveries} deliveries.")
    fail_and_dead_letter(consumer, message, "killed_worker", error)


def request_of(app: Any, message: Message) -> Any:
    message.accept = accepted_by(app)
    call = TaskMessage.received(message)
    # If it has outlived an attempt to make it a dead letter, decoding it may be what kills the worker.
    if message.row.losses > message.holder.database.options.max_deliveries + 1:
        call = TaskMessage.unsent(message.headers, None)
    fields = {"task": message.task, "id": message.task_id, **call.request_fields()}
    if "args" not in fields and fields.get("group") and is_our_backend(app.backend):
        # The body names the chord; our backend keeps a copy for this case.
        fields["chord"] = app.backend.chord_body(fields["group"])
    return Context(fields, delivery_info=message.delivery_info)
