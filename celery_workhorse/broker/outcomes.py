"""The one place that turns what has happened to a message into its ending."""

import enum
import sys
from traceback import format_exception
from typing import Any

from celery.exceptions import Retry
from celery.utils.serialization import UnpickleableExceptionWrapper
from kombu.utils.encoding import safe_repr

from celery_workhorse.contracts.errors import RedactedTaskError
from celery_workhorse.db.endings import DeadLetter, Ending


class Event(enum.Enum):
    RETURNED = enum.auto()
    RAISED = enum.auto()
    RETRIED = enum.auto()
    REPLACED = enum.auto()
    IGNORED = enum.auto()
    # It has stopped at a checkpoint, for a shutdown. This ending alone keeps the message.
    INTERRUPTED = enum.auto()
    REVOKED = enum.auto()
    EXPIRED = enum.auto()
    REJECTED = enum.auto()
    # Its own process has died.
    PROCESS_DIED = enum.auto()
    # It has early ack, and its whole worker has died or has stopped it.
    WORKER_LOST = enum.auto()
    UNDECODABLE = enum.auto()
    UNKNOWN_TASK = enum.auto()
    UNROUTABLE = enum.auto()
    CHORD_TOO_LARGE = enum.auto()


# The outcome in the history, and the reason of the dead letter if there is one. docs/delivery.md lists both.
_ENDINGS = {
    Event.RETURNED: ("succeeded", None),
    Event.RAISED: ("failed", "failed"),
    Event.RETRIED: ("retried", None),
    Event.REPLACED: ("replaced", None),
    Event.IGNORED: ("ignored", None),
    Event.INTERRUPTED: ("interrupted", None),
    Event.REVOKED: ("revoked", None),
    Event.EXPIRED: ("expired", None),
    Event.REJECTED: ("rejected", "rejected"),
    Event.PROCESS_DIED: ("worker_lost", "killed_worker"),
    Event.WORKER_LOST: ("worker_lost", "worker_lost"),
    Event.UNDECODABLE: ("undecodable", "undecodable"),
    Event.UNKNOWN_TASK: ("failed", "unknown_task"),
    Event.UNROUTABLE: ("failed", "unroutable"),
    Event.CHORD_TOO_LARGE: ("failed", "chord_too_large"),
}


def decide(
    ending: Ending,
    event: Event,
    error: BaseException | None = None,
    traceback: str | None = None,
    task: Any = None,
) -> Ending:
    """Sets the outcome and the dead letter. There is none if the task wants none, or expects the error."""
    ending.outcome, reason = _ENDINGS[event]
    ending.dead_letter = None
    if error is not None:
        if (raised := _as_raised(error)) is not error:
            error, traceback = raised, traceback and "".join(format_exception(raised))
        ending.error_type = error.error_type if isinstance(error, RedactedTaskError) else type(error).__name__
    is_expected = event is Event.RAISED and task is not None and isinstance(error, _throws(task))
    if reason and getattr(task, "dead_letter", True) and not is_expected:
        ending.dead_letter = DeadLetter(reason, None if error is None else _described(error), traceback)
    return ending


def _as_raised(error: BaseException) -> BaseException:
    """Celery reports an error that pickle cannot restore as one of its base classes, or in a wrapper.

    It does so while it handles the real one.
    """
    handled = sys.exc_info()[1]
    if isinstance(handled, Retry):
        handled = next((cause for cause in handled.args[1:2] if isinstance(cause, BaseException)), None)
    if isinstance(error, UnpickleableExceptionWrapper):
        stands_in = error.exc_cls_name == type(handled).__name__
    else:
        stands_in = type(error) in type(handled).__mro__[1:]
    return handled if handled is not None and stands_in else error


def _described(error: BaseException) -> str:
    """Operators group dead letters by the type that this begins with, which a custom repr may leave out."""
    name, text = type(error).__name__, safe_repr(error)
    return text if text.startswith(f"{name}(") else f"{name}({text})"


def _throws(task: Any) -> tuple[type, ...]:
    throws = task.throws or ()
    return tuple(throws) if isinstance(throws, list | tuple) else (throws,)
