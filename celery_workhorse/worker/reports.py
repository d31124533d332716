"""Celery reports an outcome through its result backend's ``mark_as_*`` methods. These wrap them all."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import states
from celery.backends.base import DisabledBackend
from celery.exceptions import Reject, TaskRevokedError
from kombu.exceptions import OperationalError

from celery_workhorse.db import endings
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.results import propagation
from celery_workhorse.upstream import tracing
from celery_workhorse.worker.ending import OpenEnding, current_ending

logger = logging.getLogger(__name__)


def _ending_of(task_id: Any, request: Any) -> OpenEnding | None:
    ending = current_ending.get()
    is_its_report = ending is not None and request is not None and task_id == ending.task_id
    return ending if ending and is_its_report and not ending.ignores_reports else None


def _joins(ending: OpenEnding, backend: Any) -> bool:
    """Whether what the backend writes is a part of the ending's transaction."""
    return isinstance(backend, DisabledBackend) or (
        is_our_backend(backend) and is_same_database(ending.database, backend.database)
    )


def _report(ending: OpenEnding, write: Callable[[], object], *, check_claim: bool) -> None:
    if ending.is_over or (check_claim and not ending.check_claim()):
        return
    ending.ignores_reports = True
    try:
        with ending.collecting():
            write()
    except ConnectionLost as error:
        # Our backend in another database has given up. That is no failure of the task's.
        ending.abandon(error)
    finally:
        ending.ignores_reports = False


def mark_as_done(
    original: Any,
    backend: Any,
    task_id: Any,
    result: Any,
    request: Any = None,
    store_result: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    if (ending := _ending_of(task_id, request)) is None:
        original(backend, task_id, result, request, store_result, *args, **kwargs)
        return
    if store_result or request.chord:
        _report(
            ending,
            lambda: original(backend, task_id, result, request, store_result, *args, **kwargs),
            check_claim=not _joins(ending, backend),
        )
    ending.decide("succeeded")
    ending.on_reported()


def mark_as_failure(
    original: Any,
    backend: Any,
    task_id: Any,
    exc: Any,
    traceback: Any = None,
    request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    def write() -> None:
        propagation.end_follow_ups(backend, request, exc, kwargs.get("state", states.FAILURE), traceback)
        alone = propagation.without_follow_ups(request)
        if ending and request.errbacks and not args and kwargs.get("call_errbacks", True):
            original(backend, task_id, exc, traceback, alone, **{**kwargs, "call_errbacks": False})
            _call_errbacks(backend, alone, exc, traceback)
        else:
            original(backend, task_id, exc, traceback, alone, *args, **kwargs)

    if (ending := _ending_of(task_id, request)) is None:
        write()
    elif ending.ending.outcome != "succeeded":
        # Otherwise a hook has raised after the task's success, which Celery before 5.7 takes for a failure.
        ending.forget_follow_ups()
        ending.fail(*classify(exc), exc, traceback)
        _report(ending, write, check_claim=bool(request.errbacks) or not _joins(ending, backend))
        ending.on_reported()


def _call_errbacks(backend: Any, request: Any, error: BaseException, traceback: Any) -> None:
    """One that raises, or does not take its arguments, must not keep the ending from being written."""
    try:
        tracing.call_errbacks(backend, request, error, traceback)
    except (ConnectionLost, OperationalError):
        raise
    except Exception:
        logger.exception("An errback of task %s has failed.", request.id)


def classify(error: BaseException) -> tuple[str, str]:
    """The outcome of a task that has failed with this error, and the reason of its dead letter."""
    if isinstance(error, Reject):
        return "rejected", "rejected"
    return ("worker_lost", "killed_worker") if isinstance(error, WorkerLostError) else ("failed", "failed")


def mark_as_revoked(
    original: Any,
    backend: Any,
    task_id: Any,
    reason: str = "",
    request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    def write() -> None:
        propagation.end_follow_ups(backend, request, TaskRevokedError(reason), states.REVOKED)
        original(backend, task_id, reason, propagation.without_follow_ups(request), *args, **kwargs)

    if (ending := _ending_of(task_id, request)) is None:
        write()
    else:
        ending.decide("expired" if reason == "expired" else "revoked")
        _report(ending, write, check_claim=not _joins(ending, backend))


def mark_as_retry(
    original: Any,
    backend: Any,
    task_id: Any,
    exc: Any,
    traceback: Any = None,
    request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    def write() -> None:
        original(backend, task_id, exc, traceback, request, *args, **kwargs)

    if (ending := _ending_of(task_id, request)) is None:
        write()
    else:
        ending.decide("retried", exc)
        _report(ending, write, check_claim=not _joins(ending, backend))
        ending.on_reported()


def end_ignored(ending: OpenEnding, backend: Any, request: Any) -> None:
    """As Celery promises, the task's own state stays as it left it. What waits for it will never run."""
    error = TaskRevokedError(f"The task {request.id}, which it waited for, raised Ignore.")

    def write() -> None:
        propagation.end_follow_ups(backend, request, error, states.REVOKED)
        if request.chord and not ending.has_returned_part:
            backend.on_chord_part_return(request, states.REVOKED, error)

    ending.decide("ignored")
    if request.chain or request.callbacks or request.chord:
        _report(ending, write, check_claim=not _joins(ending, backend))


def store_progress(original: Any, backend: Any, task_id: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``store_result``, for ``update_state`` and STARTED. Our own backend checks the claim itself."""
    ending = current_ending.get()
    assert ending is not None
    is_progress = task_id == ending.task_id and not ending.ending.outcome
    if is_progress and not _joins(ending, backend) and (ending.is_over or not ending.check_claim()):
        return result
    return original(backend, task_id, result, *args, **kwargs)


def on_chord_part_return(original: Any, backend: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """A chord that is counted elsewhere ends there at once, so its body cannot wait for our transaction."""
    ending = current_ending.get()
    if ending is not None and request.id == ending.task_id:
        ending.has_returned_part = True
    is_elsewhere = ending is not None and not _joins(ending, backend)
    with endings.collecting(None) if is_elsewhere else contextlib.nullcontext():
        return original(backend, request, *args, **kwargs)


def send_with_ending(original: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Task.retry`` and ``Task.replace``. What they send is enqueued when this attempt ends."""
    ending = current_ending.get()
    if ending is None or ending.is_written or task.request.is_eager or task.request.id != ending.task_id:
        return original(task, *args, **kwargs)
    with ending.collecting():
        return original(task, *args, **kwargs)
