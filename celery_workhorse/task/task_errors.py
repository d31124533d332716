"""Failed attempts, and errors that must not be seen as they were raised."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from celery.exceptions import Ignore, Reject, Retry, TimeLimitExceeded
from celery.utils.time import get_exponential_backoff_interval

from celery_workhorse.contracts.errors import (
    MigrationError,
    RedactedTaskError,
    WorkhorseError,
    redact_error,
    with_original,
)

T = TypeVar("T")

# Celery's own default.
_BACKOFF_MAX_SECONDS = 600


class _ExpectedType(type):
    def __instancecheck__(cls, error: object) -> bool:
        return isinstance(error, RedactedTaskError) and error.expected


class RedactedAndExpected(Exception, metaclass=_ExpectedType):
    """Among a task's ``throws``, matches the replacement of any error that the others match."""


def retry_attempt(task: Any, error: Exception) -> NoReturn:
    """Retry as ``autoretry_for`` would, or raise the error once no retry is left."""
    options = {**(getattr(task, "retry_kwargs", None) or {}), "exc": error, "throw": True}
    if backoff := float(getattr(task, "retry_backoff", 0)):
        options["countdown"] = get_exponential_backoff_interval(
            factor=int(max(1.0, backoff)),
            retries=task.request.retries,
            maximum=int(getattr(task, "retry_backoff_max", _BACKOFF_MAX_SECONDS)),
            full_jitter=getattr(task, "retry_jitter", True),
        )
    raise task.retry(**options)


def with_redacted_errors(task: Any, action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        replacement = replace_error(error, task.throws)
    except BaseException as interruption:
        replacement = _without_text(interruption)
    # Outside the except block, where the original would become its context.
    raise replacement


def _without_text(interruption: BaseException) -> BaseException:
    """An exit or a cancellation stays the same object, since the pool that waits for it goes by that."""
    if hasattr(interruption, "exceptions"):
        # A group's members cannot be taken out of it.
        return redact_error(interruption)
    interruption.args = tuple(arg for arg in interruption.args if isinstance(arg, int))
    if isinstance(interruption, SystemExit) and not isinstance(interruption.code, int | None):
        # The status with which Python exits after it has printed such a code.
        interruption.code = 1
    interruption.__cause__ = interruption.__context__ = None
    vars(interruption).pop("__notes__", None)
    return interruption.with_traceback(None)


def replace_error(error: BaseException, throws: Any = ()) -> BaseException:
    if isinstance(error, Retry | Reject | Ignore):
        return _replace_signal(error, throws)
    if type(error) is TimeLimitExceeded and all(isinstance(arg, int | float) for arg in error.args):
        # The hard limit of an ``async def`` task, whose callers get what those of any other would.
        return TimeLimitExceeded(*error.args)
    if isinstance(error, WorkhorseError) and type(error).__module__.startswith("celery_workhorse."):
        # A copy has the fields, but no traceback, cause or context.
        bare = copy.copy(error)
        vars(bare).pop("__notes__", None)
        if isinstance(error, MigrationError) and error.__cause__:
            bare.__cause__ = replace_error(error.__cause__)
        if isinstance(error, RedactedTaskError) and isinstance(bare, RedactedTaskError):
            return with_original(bare, error.original())
        return bare
    redacted = redact_error(error)
    redacted.expected = bool(throws) and isinstance(error, throws)
    return redacted


def _replace_signal(signal: Any, throws: Any) -> BaseException:
    # A subclass's own constructor may take anything.
    bare: BaseException = Exception.__new__(type(signal))
    if isinstance(signal, Retry):
        # Retry keeps the nearest picklable class of its error in ``exc``, and the error itself in ``args``.
        cause = next((arg for arg in signal.args[1:2] if isinstance(arg, BaseException)), signal.exc)
        cause = None if cause is None else replace_error(cause, throws)
        Retry.__init__(bare, exc=cause, when=signal.when, is_eager=signal.is_eager, sig=signal.sig)
    elif isinstance(signal, Reject):
        reason = signal.reason
        Reject.__init__(
            bare, replace_error(reason) if isinstance(reason, BaseException) else None, signal.requeue
        )
    return bare
