"""What becomes of a message once its task has failed."""

import os
import pickle
from collections.abc import Callable
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.exceptions import Ignore, InvalidTaskError, Reject, Retry, TaskRevokedError
from celery.utils.serialization import get_pickled_exception
from celery.worker.request import Request
from kombu.utils.encoding import safe_repr

from celery_workhorse.store.claims import Cause
from celery_workhorse.store.errors import ConnectionLost
from celery_workhorse.transport import dead_letters
from celery_workhorse.upstream import pools
from celery_workhorse.upstream.wrapping import wrap


class DeadLetterRequest(Request):
    """Lets Celery store the outcome and reach its verdict first, and only then settles the message."""

    consumer: Any
    _failed = False
    _failure_announced = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Celery derives the class that it uses from this one, and gives it these two methods of its own.
        if "execute_using_pool" in vars(cls):
            if cls.consumer.forks:
                wrap(cls, "execute_using_pool", _hand_to_child)
            else:
                wrap(cls, "on_success", _take_outcome)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.message.runs_here = not self.consumer.forks
        super().on_accepted(pid, time_accepted)
        lease = self.message.lease
        if self.acknowledged and lease and pid == os.getpid() and self.consumer.runs_on_loop:
            # The loop, which would send this early ack, is about to run the task.
            lease.write(lease.flush_acks)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        handle = super().on_failure
        error = exc_info.exception
        error = get_pickled_exception(error.exc if isinstance(error, ExceptionWithTraceback) else error)
        if isinstance(error, SystemExit | KeyboardInterrupt):
            # Before 5.7, Celery fails to store these. Nor should they be raised in a caller of get().
            kind = Terminated if pools.was_revoked_or_cancelled(self) else WorkerLostError
            error = kind(f"The task ended its process with {type(error).__name__}.")
            exc_info = _info_of(error)
        if isinstance(error, Retry | Ignore | Terminated):
            return handle(exc_info, *args, **kwargs)
        if exc_info.internal and isinstance(error, ConnectionLost):
            # The outcome could not be stored, so the task is not over.
            self.message.hand_back()
        return self._judge(lambda: handle(exc_info, *args, **kwargs), error, exc_info.traceback)

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        handle = super().on_timeout
        if soft:
            return handle(soft, timeout)
        return self._judge(lambda: handle(soft, timeout), TimeLimitExceeded(timeout), None)

    def send_event(self, type: str, **fields: Any) -> None:
        # Celery's only sign that what began as a failure has ended otherwise.
        if type in ("task-succeeded", "task-retried", "task-revoked", "task-cancelled"):
            self._failed = False
        if type == "task-failed":
            self._failure_announced = True
        if type == "task-cancelled":
            self.message.hand_back()
        super().send_event(type, **fields)

    def _judge(self, handle: Callable[[], Any], error: BaseException, traceback: str | None) -> Any:
        self._failed = not pools.was_revoked_or_cancelled(self)
        verdicts: list[str] = []
        try:
            with self.message.withholding(verdicts):
                handle()
            if isinstance(error, Reject) and "requeue" not in verdicts and not self._failure_announced:
                self._fail_rejected(error, traceback)
        except ConnectionLost:
            # The failure could not be stored, so its caller still waits.
            self.message.hand_back()
            raise
        finally:
            self._settle(verdicts, error, traceback)

    def _fail_rejected(self, error: Reject, traceback: str | None) -> None:
        """Celery leaves it pending: 5.5 always, 5.7 when it asks to be requeued but was acked early."""
        if self._failed and (self.acknowledged or not error.requeue):
            request = dead_letters.request_of(self.app, self.message)
            self.task.backend.mark_as_failure(self.id, error, request=request, store_result=self.store_errors)
            self.send_event("task-failed", exception=safe_repr(error), traceback=traceback)

    def _settle(self, verdicts: list[str], error: BaseException, traceback: str | None) -> None:
        message = self.message
        died = isinstance(error, WorkerLostError)
        # Celery acks a task whose process died after storing its result, maybe before telling its chord.
        chord_in_doubt = died and not self._failed and self.chord and "ack" in verdicts
        if "requeue" in verdicts or chord_in_doubt:
            self._requeue(lost=died or isinstance(error, TimeLimitExceeded))
        elif self._failed:
            reason = "killed_worker" if died else "rejected" if isinstance(error, Reject) else "failed"
            message.dead_letter(Cause(reason, safe_repr(error), traceback))
        elif verdicts and not message.acknowledged:
            message.ack()

    def _requeue(self, *, lost: bool) -> None:
        message = self.message
        deliveries = message.row.losses + 1
        if lost and message.lease and deliveries >= message.lease.database.options.max_deliveries:
            dead_letters.fail_poison_message(self.consumer, message, deliveries)
        else:
            message.hand_back(lost=lost)


def _info_of(error: BaseException) -> ExceptionInfo:
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def _take_outcome(original: Any, request: DeadLetterRequest, outcome: Any, **options: Any) -> Any:
    """Pools other than prefork report a BaseException here, in a form that Celery cannot read."""
    if isinstance(outcome, ExceptionInfo):
        return request.on_failure(outcome)
    return original(request, outcome, **options)


def _hand_to_child(original: Any, request: DeadLetterRequest, pool: Any, **options: Any) -> Any:
    """Arguments can decode and still be too deep, or too odd, to pickle. Celery would end the worker."""
    try:
        return original(request, pool, **options)
    except (RecursionError, pickle.PicklingError, TypeError, AttributeError) as cause:
        error = InvalidTaskError(f"The message cannot be passed to a child process ({type(cause).__name__}).")
    pools.withdraw(pool, request)
    dead_letters.fail_and_dead_letter(request.consumer, request.message, "undecodable", error)
    # The one error at which the worker frees the task's place in the pool.
    raise TaskRevokedError(request.id)
