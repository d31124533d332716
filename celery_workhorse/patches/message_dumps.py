"""Keeps whole messages out of a worker's log.

Celery prints one in the pool's debug line, and when a message is unknown or invalid. The record has only
truncated text and no app. So the methods that log are wrapped, and tell the filter which records to rewrite.
"""

import logging
from contextvars import ContextVar
from typing import Any

from celery.worker.consumer import consumer

_POOL_LINE = "TaskPool: Apply"
_CONSUMER_LINES = (
    consumer.UNKNOWN_TASK_ERROR,
    consumer.INVALID_TASK_ERROR,
    consumer.MESSAGE_DECODE_ERROR,
    consumer.UNKNOWN_FORMAT,
)

_hiding: ContextVar[bool] = ContextVar("hiding_message_dumps", default=False)


def hide_during(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _hiding.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _hiding.reset(token)


def is_to_hide(record: logging.LogRecord) -> bool:
    return _hiding.get() and (record.msg in _CONSUMER_LINES or str(record.msg).startswith(_POOL_LINE))


def remove(record: logging.LogRecord) -> bool:
    """Rewrite a record that prints a message in full. This process may not know the message's contract."""
    args: Any = record.args
    if record.msg.startswith(_POOL_LINE):
        # The repr of (name, id, request, body, ...), in which the request is the first dict.
        record.msg, record.args = "TaskPool: Apply %s %s...)", (args[0], str(args[1]).partition("{")[0])
    elif record.msg == consumer.UNKNOWN_TASK_ERROR:
        record.msg = "Received unregistered task of type %s, with id %s. It has been discarded."
        record.args = (args[0], args[2].get("id"))
    elif record.msg == consumer.INVALID_TASK_ERROR:
        record.msg = "Received invalid task message (%s). It has been discarded."
        record.args = (type(args[0]).__name__,)
    elif record.msg == consumer.MESSAGE_DECODE_ERROR:
        record.msg = "Can't decode message body (%s) [type:%r encoding:%r]. It has been discarded."
        record.args = (type(args[0]).__name__, *args[1:3])
    else:
        record.msg, record.args = "Received and deleted unknown message. Wrong destination?", ()
    # A decoder's error quotes what it could not read.
    record.exc_info = None
    return True
