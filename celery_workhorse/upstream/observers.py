"""The places where Celery shows a task's arguments, and has no option to hide them."""

import logging
import sys
from typing import Any, NamedTuple

from celery import _state
from celery.worker.consumer import consumer
from celery.worker.request import Request

_POOL_LINE = "TaskPool: Apply"
_CONSUMER_LINES = (
    consumer.UNKNOWN_TASK_ERROR,
    consumer.INVALID_TASK_ERROR,
    consumer.MESSAGE_DECODE_ERROR,
    consumer.UNKNOWN_FORMAT,
)


class DumpedMessage(NamedTuple):
    # None if the app cannot be told.
    app: Any
    parts: object


def set_reprs(request: Request, argsrepr: str, kwargsrepr: str) -> None:
    """Set the text that the log lines and events of a received task show for its arguments."""
    request._argsrepr, request._kwargsrepr = argsrepr, kwargsrepr
    request.request_dict.update(argsrepr=argsrepr, kwargsrepr=kwargsrepr)


def app_of_settings(settings: Any) -> Any:
    """A ``Settings`` has no reference to its app. A copy of one counts as the current app's."""
    return next((app for app in list(_state._apps) if app._conf is settings), _state.get_current_app())


def dumped_message(record: logging.LogRecord) -> DumpedMessage | None:
    """The message that a log record prints in full, and its app. None for any other record."""
    is_from_pool = str(record.msg).startswith(_POOL_LINE) and isinstance(record.args, tuple)
    if not is_from_pool and record.msg not in _CONSUMER_LINES:
        return None
    # The record holds only truncated text. A filter runs inside the logging call, so the method that made
    # the call is on the stack. Wrapping that method instead would slow every task.
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_filename, frame.f_code.co_name) != (record.pathname, record.funcName):
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    app = getattr(variables.get("self"), "app", None)
    if message := variables.get("message"):
        return DumpedMessage(app, (message.headers, message.properties, message.body))
    return DumpedMessage(app, variables["args"]) if "args" in variables else DumpedMessage(None, None)


def remove_message_dump(record: logging.LogRecord) -> bool:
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
