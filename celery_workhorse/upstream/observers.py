"""The places where a worker shows a task's arguments or result, and takes no instruction about it."""

import logging
from collections.abc import Callable
from typing import Any

from celery._state import get_current_task
from celery.app import trace
from celery.app.task import Context
from celery.worker.consumer import consumer
from celery.worker.request import Request

from celery_workhorse.upstream.reprs import quick_repr


def reserve_request_fields(*names: str) -> None:
    """Any field of a request that ``Context`` lacks counts as a header, and a retry would send it as one."""
    for name in names:
        setattr(Context, name, None)


def set_reprs(request: Request, argsrepr: str, kwargsrepr: str) -> None:
    """What the log lines and events of a received task show."""
    request._argsrepr, request._kwargsrepr = argsrepr, kwargsrepr
    request.request_dict.update(argsrepr=argsrepr, kwargsrepr=kwargsrepr)


def filter_logged_result(redact: Callable[[Any, Any], Any]) -> None:
    """The tracer's one repr of a result feeds both its log line and the ``task-succeeded`` event."""

    def repr_of_result(result: Any, maxlen: int | None = None) -> str:
        task = get_current_task()
        return quick_repr(result if task is None else redact(task, result), maxlen)

    trace.saferepr = repr_of_result


def silence_message_dumps() -> None:
    """These records print a message whole, and its contract may be unknown here."""
    logging.getLogger("celery.pool").addFilter(_without_pool_arguments)
    consumer.logger.addFilter(_without_message)


def _without_pool_arguments(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith("TaskPool: Apply") and isinstance(record.args, tuple):
        # The repr of (name, id, request, body, ...), of which the request is the first dict.
        target, arguments = record.args[:2]
        record.msg, record.args = "TaskPool: Apply %s %s...)", (target, str(arguments).partition("{")[0])
    return True


def _without_message(record: logging.LogRecord) -> bool:
    args: Any = record.args
    if record.msg == consumer.UNKNOWN_TASK_ERROR:
        record.msg = "Received unregistered task of type %s, with id %s. It has been discarded."
        record.args = (args[0], args[2].get("id"))
    elif record.msg == consumer.INVALID_TASK_ERROR:
        record.msg = "Received invalid task message (%s). It has been discarded."
        record.args = (type(args[0]).__name__,)
    elif record.msg == consumer.MESSAGE_DECODE_ERROR:
        record.msg = "Can't decode message body (%s) [type:%r encoding:%r]. It has been discarded."
        record.args = (type(args[0]).__name__, *args[1:3])
    elif record.msg == consumer.UNKNOWN_FORMAT:
        record.msg, record.args = "Received and deleted unknown message. Wrong destination?", ()
    else:
        return True
    # A decoder's error quotes what it could not read.
    record.exc_info = None
    return True
