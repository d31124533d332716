"""Ending a task for good: its result, its chord and its errbacks fail, and its message is kept."""

import logging
from typing import Any

from billiard.exceptions import WorkerLostError
from celery.app.task import Context
from kombu.serialization import prepare_accept_content

from celery_workhorse.store.claims import Cause
from celery_workhorse.store.errors import ConnectionLost
from celery_workhorse.transport.message import Message

logger = logging.getLogger(__name__)


def label(message: Message) -> str:
    """All that a log line may say of a message whose arguments nobody has vetted."""
    if not message.is_task:
        return f"message {message.row.id} of queue {message.queue!r}"
    return f"{message.headers['task']}[{message.headers.get('id')}]"


def fail_and_dead_letter(consumer: Any, message: Message, reason: str, error: Exception) -> None:
    """For a message that does not reach, or must not again reach, its task."""
    logger.error("%s is now a dead letter: %r", label(message), error)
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
            logger.error("Could not store the failure of %s: %s", label(message), type(failure).__name__)
        if consumer.event_dispatcher:
            consumer.event_dispatcher.send("task-failed", uuid=request.id, exception=repr(error))
    message.dead_letter(Cause(reason, repr(error)))


def fail_poison_message(consumer: Any, message: Message, deliveries: int) -> None:
    error = WorkerLostError(f"The process that ran the task died on {deliveries} deliveries.")
    fail_and_dead_letter(consumer, message, "killed_worker", error)


def request_of(app: Any, message: Message) -> Any:
    fields = {**message.headers, **message.properties, "delivery_info": message.delivery_info}
    if (call := _call_in(app, message)) is not None:
        fields.update(call)
    elif fields.get("group") and hasattr(app.backend, "chord_body"):
        # The body names the chord; our backend keeps a copy for this case.
        fields["chord"] = app.backend.chord_body(fields["group"])
    return Context(fields)


def _call_in(app: Any, message: Message) -> dict[str, Any] | None:
    # It has outlived its own condemnation, so decoding it may be what kills.
    if message.row.losses > message.channel.connection.database.options.max_deliveries + 1:
        return None
    message.accept = prepare_accept_content(app.conf.accept_content)
    try:
        payload = message.decode()
        if isinstance(payload, dict):
            return payload if "task" in payload else None
        args, kwargs, embedded = payload
        return {**(embedded or {}), "args": args, "kwargs": kwargs}
    except Exception:
        return None
