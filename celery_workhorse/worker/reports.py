"""Celery reports an outcome through its result backend. This mixin makes that a part of the task's ending."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

from celery import states
from celery.backends.base import Backend, DisabledBackend
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError

from celery_workhorse.broker.outcomes import Event
from celery_workhorse.db import endings
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.db.identity import is_same_database
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.results import propagation
from celery_workhorse.task import checkpoints
from celery_workhorse.task.call_secrets import cut_log_record
from celery_workhorse.upstream import tracing
from celery_workhorse.worker.ending import OpenEnding, current

logger = logging.getLogger(__name__)
# The traceback of an errback's error goes on to that of its task.
logger.addFilter(cut_log_record)


class EndingReports:
    """Our own backend is built on it. Any other gets it from ``attach``, in a worker on our broker."""

    @property
    def _base(self) -> Any:
        return super()

    def mark_as_done(
        self,
        task_id: Any,
        result: Any,
        request: Any = None,
        store_result: bool = True,
        *more: Any,
        **options: Any,
    ) -> None:
        write = functools.partial(
            self._base.mark_as_done, task_id, result, request, store_result, *more, **options
        )
        if (ending := _ending_of(task_id, request)) is None:
            write()
            return
        ending.sends_follow_ups = ending.has_follow_ups(request)
        if store_result or request.chord:
            _report(ending, self, write)
        ending.decide(Event.RETURNED)
        if not ending.must_drop_follow_ups:
            # It is the ending's own transaction that finds a cancel, so that no task pays for a look.
            ending.on_reported()
        if ending.must_drop_follow_ups:
            ending.drop_follow_ups()
            alone = copy.copy(request)
            alone.chord = None
            _report(ending, self, lambda: _revoke_follow_ups(ending, self, request, "was cancelled"))
            _report(
                ending,
                self,
                lambda: self._base.mark_as_done(task_id, result, alone, store_result, *more, **options),
            )
            ending.on_reported()

    def mark_as_failure(
        self, task_id: Any, exc: Any, traceback: Any = None, request: Any = None, *more: Any, **options: Any
    ) -> None:
        def write() -> None:
            propagation.end_follow_ups(self, request, exc, options.get("state", states.FAILURE), traceback)
            alone = propagation.without_follow_ups(request)
            if ending and request.errbacks and not more and options.get("call_errbacks", True):
                self._base.mark_as_failure(
                    task_id, exc, traceback, alone, **{**options, "call_errbacks": False}
                )
                _call_errbacks(self, alone, exc, traceback)
            else:
                self._base.mark_as_failure(task_id, exc, traceback, alone, *more, **options)

        if (ending := _ending_of(task_id, request)) is None:
            write()
        elif ending.ending.outcome != "succeeded":
            # Otherwise a hook has raised after the task's success, which Celery before 5.7 takes for a
            # failure.
            ending.before_failure(exc)
            ending.decide(ending.failure, exc, traceback)
            _report(ending, self, write, has_effects=bool(request.errbacks))
            ending.on_reported()

    def mark_as_revoked(
        self, task_id: Any, reason: str = "", request: Any = None, *more: Any, **options: Any
    ) -> None:
        def write() -> None:
            propagation.end_follow_ups(self, request, TaskRevokedError(reason), states.REVOKED)
            self._base.mark_as_revoked(
                task_id, reason, propagation.without_follow_ups(request), *more, **options
            )

        if (ending := _ending_of(task_id, request)) is None:
            write()
        else:
            ending.decide(Event.EXPIRED if reason == "expired" else Event.REVOKED)
            _report(ending, self, write)

    def mark_as_retry(
        self, task_id: Any, exc: Any, traceback: Any = None, request: Any = None, *more: Any, **options: Any
    ) -> None:
        write = functools.partial(
            self._base.mark_as_retry, task_id, exc, traceback, request, *more, **options
        )
        if (ending := _ending_of(task_id, request)) is None:
            write()
        else:
            ending.decide(Event.RETRIED, exc)
            _report(ending, self, write)
            ending.on_reported()

    def store_result(self, task_id: Any, result: Any, *more: Any, **options: Any) -> Any:
        """A worker that has lost its claim must not store progress.

        Our own backend checks the claim itself.
        """
        ending = current()
        if ending is not None and task_id == ending.task_id and not ending.ending.outcome:
            is_unchecked = not _joins(ending, self)
            if is_unchecked and (ending.is_over or not ending.check_claim()):
                return result
        return self._base.store_result(task_id, result, *more, **options)

    def on_chord_part_return(self, request: Any, *more: Any, **options: Any) -> Any:
        """A chord that is counted elsewhere ends there at once, so its body cannot wait for our ending."""
        ending = current()
        if ending is not None and request.id == ending.task_id:
            ending.has_returned_part = True
        is_elsewhere = ending is not None and not _joins(ending, self)
        with endings.collecting(None) if is_elsewhere else contextlib.nullcontext():
            return self._base.on_chord_part_return(request, *more, **options)

    def chord_error_from_stack(self, callback: Any, exc: Any = None) -> Any:
        return propagation.fail_chord_body(self._base.chord_error_from_stack, self, callback, exc)


def attach(backend: Any) -> Any:
    """Give a backend the mixin, and return it.

    Celery makes one for each thread, and a task may have its own.
    """
    if isinstance(backend, Backend) and not isinstance(backend, EndingReports):
        backend.__class__ = _with_reports(backend.__class__)
    return backend


@functools.cache
def _with_reports(base: Any) -> type:
    def __reduce__(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A pickled ``AsyncResult`` holds its backend, and another process has only the plain class."""
        restore, (_, *rest) = base.__reduce__(self, *args, **kwargs)
        return restore, (base, *rest)

    members = {"__module__": base.__module__, "__reduce__": __reduce__}
    return type(base.__name__, (EndingReports, base), members)


def _ending_of(task_id: Any, request: Any) -> OpenEnding | None:
    ending = current()
    is_its_report = ending is not None and request is not None and task_id == ending.task_id
    return ending if ending and is_its_report and not ending.ignores_reports else None


def _joins(ending: OpenEnding, backend: Any) -> bool:
    """Whether what the backend writes is a part of the ending's transaction."""
    return isinstance(backend, DisabledBackend) or (
        is_our_backend(backend) and is_same_database(ending.database, backend.database)
    )


def _report(
    ending: OpenEnding, backend: Any, write: Callable[[], object], *, has_effects: bool = False
) -> None:
    """``has_effects`` says that the write does what no transaction can take back."""
    if ending.is_over or ((has_effects or not _joins(ending, backend)) and not ending.check_claim()):
        return
    if ending.must_drop_follow_ups:
        # Another backend would count it in its chord at once.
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


def _call_errbacks(backend: Any, request: Any, error: BaseException, traceback: Any) -> None:
    """One that raises, or does not take its arguments, must not keep the ending from being written."""
    try:
        tracing.call_errbacks(backend, request, error, traceback)
    except (ConnectionLost, OperationalError):
        raise
    except Exception:
        logger.exception("An errback of task %s has failed.", request.id)


def end_ignored(ending: OpenEnding, backend: Any, request: Any) -> None:
    """As Celery promises, the task's own state stays as it left it. What waits for it will never run."""
    ending.decide(Event.IGNORED)
    if ending.has_follow_ups(request):
        _report(ending, backend, lambda: _revoke_follow_ups(ending, backend, request, "raised Ignore"))


def _revoke_follow_ups(ending: OpenEnding, backend: Any, request: Any, why: str) -> None:
    error = TaskRevokedError(f"The task {request.id}, which it waited for, {why}.")
    propagation.end_follow_ups(backend, request, error, states.REVOKED)
    if request.chord and not ending.has_returned_part:
        backend.on_chord_part_return(request, states.REVOKED, error)


def retry_from_checkpoint(original: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Task.retry``."""
    checkpoints.before_retry(task)
    return original(task, *args, **kwargs)


def send_with_ending(original: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Task.retry`` and ``Task.replace``. What they send is enqueued when this attempt ends."""
    ending = current()
    if ending is None or ending.is_written or task.request.is_eager or task.request.id != ending.task_id:
        return original(task, *args, **kwargs)
    with ending.collecting():
        return original(task, *args, **kwargs)
