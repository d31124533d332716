"""``self.checkpoint`` and ``self.stopping``, as a task sees them. worker/checkpoints.py does their work."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal

from celery_workhorse.contracts.binding import Payload
from celery_workhorse.db.endings import current_ending
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task import checkpoint_calls
from celery_workhorse.upstream.opt_in import has_opted_in
from celery_workhorse.upstream.running import running_tasks

Stopping = Literal["shutdown", "cancelled"]


# Set in the coroutine of a direct call, which runs only after its function has returned.
_is_direct_call: ContextVar[bool] = ContextVar("is_direct_call", default=False)


class TaskInterrupted(BaseException):
    """Raised by ``checkpoint`` to stop the task. It is no ``Exception``, so no error handler takes it."""

    def __init__(self, reason: Stopping = "shutdown") -> None:
        super().__init__(reason)
        self.reason = reason


class RunningAttempt:
    """What a task may ask of the worker's attempt that runs it."""

    task: Any
    # How many calls of the task's function are under way. Any but the first is a direct call.
    depth: int

    @abc.abstractmethod
    def checkpoint(self, arguments: Payload) -> None: ...

    @abc.abstractmethod
    def stopping(self) -> Stopping | None: ...

    @abc.abstractmethod
    def use_last_checkpoint(self) -> None:
        """Put its arguments in the task's request, from which Celery makes a retry."""

    @abc.abstractmethod
    def awaiting(self, cancel: Callable[[BaseException], None]) -> contextlib.AbstractContextManager[None]:
        """Around the wait for its coroutine. ``cancel`` cancels that, and gets the error to raise."""


@contextlib.contextmanager
def direct_call() -> Iterator[None]:
    token = _is_direct_call.set(True)
    try:
        yield
    finally:
        _is_direct_call.reset(token)


def attempt_of(task: Any, feature: str) -> RunningAttempt | None:
    """None in eager mode and in a direct call. ``feature`` is what the task has called."""
    if _is_outside_worker(task):
        return None
    attempt = current_ending.get()
    if not isinstance(attempt, RunningAttempt):
        raise _needs_our_broker(task, feature)
    if any(one is not attempt.task for one in running_tasks()) or _is_nested(attempt):
        return None
    if not attempt.depth:
        raise ConfigurationError(f"Call {feature} in the function of {attempt.task.name}, and not in a hook.")
    return attempt


def _is_nested(attempt: RunningAttempt) -> bool:
    return attempt.depth > 1 or _is_direct_call.get()


def _is_outside_worker(task: Any) -> bool:
    request = task.request
    return bool(request.called_directly or request.is_eager)


def _needs_our_broker(task: Any, feature: str) -> ConfigurationError:
    return ConfigurationError(
        f"{feature} needs the workhorse:// broker, and {task.name} came from another one."
    )


def checkpoint(task: Any, /, **arguments: Any) -> None:
    """Replace these arguments of the running call, so that any later attempt starts from them.

    It then raises ``TaskInterrupted`` if the worker is shutting down or the task has been cancelled. Inside
    ``publish_on`` it commits with that transaction. In eager mode and in a direct call it only checks them.

    It raises what a new call would for arguments that do not fit, and ``ConfigurationError`` in a hook, on
    another broker or under task protocol 1. A plain task has this method only once its app has used the
    broker. A checkpoint that changes an argument clears the task's count of losses. A rollback and a key
    rotation leave a running call alone: its next checkpoint follows the pin, and uses its worker's first key.
    """
    if attempt := attempt_of(task, "checkpoint"):
        attempt.checkpoint(arguments)
    else:
        checkpoint_calls.check(task, arguments)


def before_retry(task: Any) -> None:
    attempt = current_ending.get()
    if isinstance(attempt, RunningAttempt) and attempt.task is task and not _is_outside_worker(task):
        attempt.use_last_checkpoint()


class StoppingAttribute:
    """Not a property, so that a task class may still use the name for an attribute of its own."""

    def __get__(self, task: Any, _owner: object = None) -> Stopping | None:
        attempt = current_ending.get()
        if isinstance(attempt, RunningAttempt):
            return attempt.stopping() if attempt.task is task and not _is_nested(attempt) else None
        if attempt is not None or task is None or _is_outside_worker(task):
            return None
        if not has_opted_in(task.app):
            raise AttributeError("stopping")
        raise _needs_our_broker(task, "stopping")
