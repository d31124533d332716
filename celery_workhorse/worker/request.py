"""A task in the worker's main process: handing it to the pool, and ending it when no attempt has."""

import contextlib
import logging
import pickle
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from billiard.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.exceptions import InvalidTaskError, Reject, TaskRevokedError
from celery.utils.serialization import get_pickled_exception
from celery.worker import state
from celery.worker.request import Request
from kombu.utils.encoding import safe_repr

from celery_workhorse.broker.fields import fault_in_body, fault_in_headers
from celery_workhorse.broker.message import Message
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts.headers import CHECKPOINTED
from celery_workhorse.db import checkpoints, claims, outages, revocations
from celery_workhorse.db.endings import Claim, EncodedEnding
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.task import tagging
from celery_workhorse.upstream import pool_jobs, pools
from celery_workhorse.upstream.wrapping import wrap
from celery_workhorse.worker import attempt, dead_letters, history, reports, signalled_tasks
from celery_workhorse.worker.ending import OpenEnding

logger = logging.getLogger(__name__)

# Celery's only sign that what began as a failure has ended otherwise.
_OTHER_ENDINGS = {"task-succeeded": "succeeded", "task-retried": "retried", "task-cancelled": "cancelled"}


class TrackedRequest(Request):
    """Celery's ack and reject end nothing here. They are noted, and one ending is written for all of it."""

    consumer: Any
    message: Message

    _claim: Claim | None = None
    # Set while one of Celery's handlers runs.
    _ending: OpenEnding | None = None
    _wants_requeue = False
    _announced: str | None = None
    _is_stale = False
    _has_returned = False
    # Only for a task that was ended while its function ran.
    _returned: threading.Event | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Celery derives the class that it uses from this one, and gives it these two methods of its own.
        if "execute_using_pool" in vars(cls):
            cls.execute_using_pool = TrackedRequest._execute
            wrap(cls, "on_success", _take_report)

    def __init__(self, message: Message, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        if fault := fault_in_headers(self.request_dict) or fault_in_body(*self._payload):
            raise InvalidTaskError(fault)
        if message.row.is_made_due:
            self._eta = None

    @property
    def claim(self) -> Claim:
        if self._claim is None:
            message, mode = self.message, self.consumer.history.mode
            assert message.lease is not None
            message.tracked = True
            arguments = history.arguments_of(self, mode)
            self._claim = Claim(
                message.row.id,
                message.lease.id,
                self.hostname,
                mode != "off",
                arguments,
                self.consumer.release,
            )
        return self._claim

    def _execute(self, pool: Any, **_: Any) -> Any:
        if self.revoked():
            raise TaskRevokedError(self.id)
        task, eventer = self.task, self.eventer
        flags = attempt.HAS_RECORD if self.message.row.blocked_on else 0
        flags |= attempt.FAST_TRACER if self.app.use_fast_trace_task else 0
        # Whoever hears the event task-succeeded must find the result.
        if eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups):
            flags |= attempt.IS_WATCHED
        hard, soft = self.time_limits
        soft, hard = pool_jobs.limits_of(pool, soft or task.soft_time_limit, hard or task.time_limit)
        clock = self.consumer.time_limits.new_clock() if soft or hard else None
        message = (self.body, self.content_type, self.content_encoding)
        # The tracer reads these two from the body again, so they need not be pickled too.
        fields = (
            {**self.request_dict, "args": None, "kwargs": None} if self.consumer.forks else self.request_dict
        )
        target = attempt.run_task if self.consumer.forks else self._run_here
        options = {
            "args": (tuple(self.claim), flags, clock, self.type, self.id, fields, *message),
            "accept_callback": self.on_accepted,
            "timeout_callback": self.on_timeout,
            "callback": self.on_success,
            "error_callback": self.on_failure,
            "soft_timeout": soft,
            "timeout": hard,
            "correlation_id": self.id,
        }
        try:
            if clock is None:
                result = pool.apply_async(target, **options)
            else:
                result, job = pool_jobs.apply_without_timers(pool, target, **options)
                self.consumer.time_limits.watch(job, clock, soft, hard)
        except (RecursionError, pickle.PicklingError, TypeError, AttributeError) as cause:
            if not self.consumer.forks:
                raise
            # Arguments can decode and still be too deep, or too odd, to pickle. Celery would end the worker.
            error = InvalidTaskError(
                f"The message cannot be passed to a child process ({type(cause).__name__})."
            )
        else:
            self._apply_result = None if result is None else weakref.ref(result)
            return result
        pools.withdraw(pool, self)
        self.consumer.time_limits.free(clock)
        dead_letters.fail_and_dead_letter(self.consumer, self.message, Event.UNDECODABLE, error)
        # The one error at which the worker frees the task's place in the pool.
        raise TaskRevokedError(self.id)

    def _run_here(self, *arguments: Any) -> Any:
        """A pool without child processes drops an error, and has a backlog that no revoke reaches."""
        try:
            if self.id in state.revoked and self.revoked():
                return None, attempt.WRITTEN
            return attempt.run_task(*arguments)
        except Exception:
            return ExceptionInfo()

    def terminate(self, pool: Any, signal: Any = None) -> None:
        # Otherwise Celery would try that as the task begins, and a thread would then drop it.
        if self.time_start or self.consumer.forks:
            super().terminate(pool, signal)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        message = self.message
        message.runs_here = not self.consumer.forks
        if message.row.slot_keys and message.lease:
            message.lease.sweeps.add_for_rates(attempt.rates_of(self.task))
        super().on_accepted(pid, time_accepted)

    def revoked(self) -> bool:
        message = self.message
        if message.row.blocked_on:
            # Its finish_on has committed, so it has succeeded.
            return False
        if self.id in state.revoked and not (
            message.row.expired or message.is_revoked or self._was_revoked_since()
        ):
            state.revoked.discard(self.id)
        return bool(super().revoked())

    def _was_revoked_since(self) -> bool:
        """Celery remembers a revoked id for hours, also against a new task under that id."""
        message = self.message
        with contextlib.suppress(ConnectionLost):
            if (recorded := revocations.is_revoked(message.holder.database, message.row.id)) is not None:
                return recorded
        # A revoke for chosen workers is not recorded.
        return pools.revoked_at(self.id) >= message.received_at - message.row.age

    def end_as_revoked(self) -> None:
        """For a task whose start or checkpoint has found a revoke that this worker had not heard of."""
        if not self.message.acknowledged:
            self._announce_revoked("revoked", False, None, False)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if self.message.row.expired and not (terminated or self.message.is_revoked):
            reason, expired = "expired", True
        with self._handling(TaskRevokedError(reason)):
            super()._announce_revoked(reason, terminated, signum, expired)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        with self._handling(
            WorkerLostError("The worker stopped the task, and with early ack it is not run again.")
        ):
            super()._announce_cancelled(*args, **kwargs)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = exc_info.exception
        error = get_pickled_exception(error.exc if isinstance(error, ExceptionWithTraceback) else error)
        # The pool reports a hard time limit before it ends the process.
        if not isinstance(error, TimeLimitExceeded):
            self.note_return()
        if isinstance(error, SystemExit | KeyboardInterrupt):
            # Before 5.7, Celery fails to store these. Nor should they be raised in a caller of get().
            kind = Terminated if pools.was_revoked_or_cancelled(self) else WorkerLostError
            error = kind(f"The task ended its process with {type(error).__name__}.")
            exc_info = _info_of(error)
        if isinstance(error, WorkerLostError) and self._outlives_its_process():
            logger.warning("%s[%s] has lost its process, and is handed back: %s", self.type, self.id, error)
            state.task_ready(self)
            return self._requeue(lost=True)
        with self._handling(error, exc_info.traceback):
            return super().on_failure(exc_info, *args, **kwargs)

    def _outlives_its_process(self) -> bool:
        """Whatever ``task_reject_on_worker_lost`` says."""
        if self.message.acknowledged or pools.was_revoked_or_cancelled(self):
            return False
        return (self.task.acks_late and outages.is_stopping()) or self._losses().has_checkpoint

    def _losses(self) -> checkpoints.Losses:
        """Only the task's own process and the database know of a checkpoint since the claim."""
        database, now = self.message.holder.database, None
        with contextlib.suppress(ConnectionLost):
            now = outages.retry_through_outage(
                lambda: checkpoints.losses(database, self.claim), database.outage_seconds
            )
        if now is None:
            return checkpoints.Losses(self.message.row.losses, has_checkpoint=False)
        return now._replace(has_checkpoint=now.has_checkpoint or bool(self.request_dict.get(CHECKPOINTED)))

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        if not (soft or self.consumer.forks):
            # A greenlet has unwound by now, and its pool says no more of it.
            self.note_return()
        with contextlib.nullcontext() if soft else self._handling(TimeLimitExceeded(timeout)):
            return super().on_timeout(soft, timeout)

    def reject(self, requeue: bool = False) -> None:
        self._wants_requeue |= requeue and not self.acknowledged
        super().reject(requeue)

    def send_event(self, type: str, **fields: Any) -> None:
        self._announced = _OTHER_ENDINGS.get(type, "failed" if type == "task-failed" else self._announced)
        if not self._is_stale:
            super().send_event(type, **fields)

    @contextlib.contextmanager
    def _handling(self, error: BaseException, traceback: str | None = None) -> Iterator[None]:
        """Collect what one of Celery's handlers reports, and end the task by that unless it has ended."""
        if self._ending is not None:
            yield
            return
        reports.attach(self.task.backend)
        database = self.message.holder.database
        ending = self._ending = OpenEnding(
            database, self.claim, self.task, self.request_dict, _failure(error)
        )
        # Celery reports some outcomes twice, such as a hard time limit.
        ending.is_stale = has_ended = self.message.acknowledged
        if self.time_start:
            ending.ending.run_seconds = max(0.0, time.time() - self.time_start)
        with (
            dead_letters.if_it_cannot_end(self.consumer, self.message, ending.failure, error),
            ending.as_current(),
            contextlib.ExitStack() as afterwards,
        ):
            afterwards.callback(setattr, self, "_ending", None)
            if not has_ended:
                afterwards.callback(self._end, ending, error, traceback)
                afterwards.enter_context(ending.collecting(for_hooks=True))
                self._keep_slots_while_it_runs()
                # It may never have started. In an outage that outlasts this, its ending is abandoned too.
                with contextlib.suppress(ConnectionLost):
                    content = (self.body, self.content_type, self.content_encoding)
                    tagging.complete(self.task, ending, self.request_dict, content)
            yield

    def _keep_slots_while_it_runs(self) -> None:
        if self.message.row.slot_keys and self.time_start and not self._has_returned:
            self._returned = threading.Event()
            signalled_tasks.keep_slots(
                self.message, self.worker_pid if self.consumer.forks else None, self._returned
            )

    def note_return(self) -> None:
        """The pool has said that the task's function no longer runs."""
        self._has_returned = True
        if self._returned is not None:
            self._returned.set()

    def _end(self, ending: OpenEnding, error: BaseException, traceback: str | None) -> None:
        message, acks_late = self.message, self.task.acks_late
        died = isinstance(error, WorkerLostError)
        # Another backend has its success, but its process died before the follow-ups were enqueued.
        is_half_done = self._announced == "succeeded" and pools.has_follow_ups(self)
        if self._announced == "cancelled" and (acks_late or self._losses().has_checkpoint):
            message.hand_back()
        elif acks_late and (self._wants_requeue or is_half_done):
            self._requeue(lost=died or isinstance(error, TimeLimitExceeded))
        else:
            if self._announced in ("succeeded", "retried") and not is_half_done:
                has_succeeded = self._announced == "succeeded"
                ending.decide(
                    Event.RETURNED if has_succeeded else Event.RETRIED, None if has_succeeded else error
                )
            elif ending.ending.outcome in ("", "retried"):
                self._fail(ending, error, traceback)
            ending.settle(message)

    def _fail(self, ending: OpenEnding, error: BaseException, traceback: str | None) -> None:
        """Celery leaves these pending: a cancelled task, and a rejected one that it cannot requeue."""
        if self._announced == "cancelled":
            ending.failure = Event.WORKER_LOST
        self.task.backend.mark_as_failure(
            self.id, error, request=self._context, store_result=self.store_errors
        )
        if self._announced != "failed":
            self.send_event("task-failed", exception=safe_repr(error), traceback=traceback)

    def _requeue(self, *, lost: bool) -> None:
        # In a shutdown it has most likely been killed for taking too long.
        message, lost = self.message, lost and not outages.is_stopping()
        most = message.holder.database.options.max_deliveries
        if lost and (deliveries := self._losses().deliveries + 1) >= most:
            dead_letters.fail_poison_message(self.consumer, message, deliveries)
        else:
            message.hand_back(lost=lost)


def _failure(error: BaseException) -> Event:
    if isinstance(error, Reject):
        return Event.REJECTED
    return Event.PROCESS_DIED if isinstance(error, WorkerLostError) else Event.RAISED


def _info_of(error: BaseException) -> ExceptionInfo:
    try:
        raise error
    except BaseException:
        return ExceptionInfo()


def _take_report(original: Any, request: TrackedRequest, outcome: Any, **options: Any) -> Any:
    """Wraps ``on_success``, which gets whatever ``attempt.run_task`` has returned."""
    request.note_return()
    if isinstance(outcome, ExceptionInfo):
        # Pools other than prefork report a BaseException here, in a form that Celery cannot read.
        return request.on_failure(outcome)
    message = request.message
    if len(outcome) != 2:
        # The gevent pool's answer for a greenlet that was killed. If Celery did that, it also ends the task.
        if request._ending is not None or message.acknowledged:
            return None
        return request.on_failure(_info_of(WorkerLostError("The task's greenlet was killed.")))
    answer, report = outcome
    if report == attempt.REVOKED:
        request.end_as_revoked()
    elif report in claims.PUT_BACK:
        message.put_back(report)
    elif report == attempt.ABANDONED:
        message.hand_back(unstarted=answer is None)
        if answer is None and not outages.is_stopping():
            request.consumer.on_refused_login()
    elif report is not None and not message.acknowledged:
        message.end(None if isinstance(report, str) else EncodedEnding._make(report))
    request._is_stale = report in (attempt.STALE, attempt.ABANDONED)
    if answer is None:
        return state.task_ready(request)
    return original(request, answer, **options)
