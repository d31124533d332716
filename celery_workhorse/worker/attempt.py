"""One run of a task, in the process, thread or greenlet that the pool gives it."""

import contextlib
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery.app.task import Context
from celery.exceptions import Ignore, Retry

from celery_workhorse.broker.outcomes import Event
from celery_workhorse.contracts import signatures
from celery_workhorse.contracts.binding import Payload
from celery_workhorse.contracts.headers import CHECKPOINTED
from celery_workhorse.db import claims, endings, finish_records, limits, outages, pauses
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Claim, Collector, Writes
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost, StatementError
from celery_workhorse.db.outages import TaskClock
from celery_workhorse.encryption.finish_records import result_in
from celery_workhorse.encryption.keyring import Keyring
from celery_workhorse.message import TaskMessage, UndecodableError
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.task import tagging
from celery_workhorse.task.async_functions import refuse_coroutine
from celery_workhorse.task.checkpoints import RunningAttempt, Stopping, TaskInterrupted
from celery_workhorse.task.event_loop import EventLoop
from celery_workhorse.task.flow_control import FLOW_CONTROL
from celery_workhorse.upstream import tracing
from celery_workhorse.worker import cancel_watch, reports
from celery_workhorse.worker.checkpoints import Checkpoints
from celery_workhorse.worker.ending import OpenEnding

logger = logging.getLogger(__name__)

# What an attempt tells the worker's main process, unless that is the ending itself. With None, Celery's
# handling of the error there decides. An ending goes as a plain tuple, which is quicker to pickle.
# It may also be one of claims.PUT_BACK.
WRITTEN, STALE, ABANDONED, REVOKED = "written", "stale", "abandoned", "revoked"
Report = tuple[Any, ...] | str | None

# How the main process wants an attempt to be run, as bits, which are cheap to pickle.
FAST_TRACER, IS_WATCHED, HAS_RECORD = 1, 2, 4

# A child writes a report of up to 16 KiB at once. Celery loses its place in one that it has only half read
# when its connection drops.
_LARGEST_HANDED_OVER = 8 * 1024

# No thread may run a task while another one is still wrapping its function.
_surrounding = threading.Lock()


@dataclasses.dataclass(slots=True)
class _Prepared:
    """What a process has worked out for a task, for as long as the worker keeps its lease."""

    holder: str
    database: Database
    has_hooks: bool
    frees_key: bool
    rates: list[float]


def run_task(
    claim: tuple[Any, ...],
    flags: int,
    clock: TaskClock | None,
    name: str,
    task_id: str,
    request: Any,
    *message: Any,
) -> Any:
    """What the pool runs in place of Celery's tracer.

    ``clock`` is that of a task with time limits. Returns the tracer's answer, which is None if the task has
    not started or was interrupted, and a ``Report``.
    """
    trace, task = tracing.tracer_and_task(name, fast=bool(flags & FAST_TRACER))
    attempt = Attempt(Claim._make(claim), flags, task, request)
    if not attempt.start(message):
        return None, attempt.report()
    clock = clock or TaskClock([0.0, 0.0])
    clock.start()
    tokens = endings.current_ending.set(attempt), endings.collector.set(None), outages.task_clock.set(clock)
    try:
        answer = trace(name, task_id, request, *message)
        endings.collector.set(None)
        return answer, attempt.end(answer[1].exception if answer[0] else None, request)
    except TaskInterrupted as interruption:
        return None, attempt.end_interrupted(interruption.reason)
    finally:
        clock.stop()
        if attempt.collector is not None:
            attempt.collector.open = False
        endings.current_ending.reset(tokens[0])
        endings.collector.reset(tokens[1])
        outages.task_clock.reset(tokens[2])


def rates_of(task: Any) -> list[float]:
    """The periods of the task's rate limits."""
    flow = getattr(task, FLOW_CONTROL, None)
    return [one.limit.per for one in flow.limits if one.limit.per] if flow else []


def _prepared(task: Any, claim: Claim) -> _Prepared:
    prepared: _Prepared | None = vars(task).get("_workhorse_prepared")
    if prepared is None or prepared.holder != claim.holder:
        with _surrounding:
            if "_workhorse_is_surrounded" not in vars(task):
                tracing.surround_function(task, _around_function, claim.worker)
                task._workhorse_is_surrounded = True
        database = task.app.connection_for_read().transport.database
        flow = getattr(task, FLOW_CONTROL, None)
        prepared = task._workhorse_prepared = _Prepared(
            claim.holder,
            database,
            tracing.has_hooks(task),
            bool(flow and flow.frees_key_at_start),
            rates_of(task),
        )
    return prepared


def _around_function(task: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    attempt = endings.current_ending.get()
    if not isinstance(attempt, Attempt) or attempt.task is not task:
        return function(*args, **kwargs)
    attempt.depth += 1
    try:
        return function(*args, **kwargs) if attempt.has_called else attempt.call(function, args, kwargs)
    finally:
        attempt.depth -= 1


class Attempt(OpenEnding, RunningAttempt):
    def __init__(self, claim: Claim, flags: int, task: Any, request: Mapping[str, Any]) -> None:
        prepared = self._prepared = _prepared(task, claim)
        # This process is alive, so a WorkerLostError too is one that the task has raised itself.
        super().__init__(prepared.database, claim, task, request, Event.RAISED)
        reports.attach(task.backend)
        self.flags = flags
        self._is_revoked = False
        self._put_back_for: str | None = None
        self.has_called = False
        self.depth = 0
        self.collector: Collector | None = None
        # The transaction in which the task has called finish_on, and its id.
        self.transaction: tuple[CallerTransaction, str] | None = None
        self._checkpoints: Checkpoints | None = None
        self._is_awaited = False
        self._sent_by_function: Writes | None = None
        # The request's own list of the later steps, and what that held when the function returned.
        self._chain: tuple[list[Any], list[Any]] | None = None
        self._began_at = time.monotonic()
        self.ending.acked_early = not task.acks_late

    def start(self, content: tuple[Any, ...]) -> bool:
        """Mark the task as started. Its function must not be called unless this returns True."""
        if outages.is_stopping():
            # Threads and greenlets would work off their whole backlog first.
            self.is_abandoned = True
        elif not self.flags & HAS_RECORD:
            try:
                tagging.complete(self.task, self, self._fields, content)
                if self.task.name in signatures.MAPS:
                    self._note_mapped_task(content)
                self._mark_as_started()
            except ConnectionLost as error:
                self.abandon(error)
        self._began_at = time.monotonic()
        return not (self.is_over or self._is_revoked or self._put_back_for)

    def _note_mapped_task(self, content: tuple[Any, ...]) -> None:
        try:
            target = signatures.map_target(TaskMessage.traced(*content).parts[1])
            name = self.task.app.tasks[target["task"]].name
        except (UndecodableError, LookupError, TypeError):
            # It fails in its turn, where its caller is told.
            return
        self.wait_for(
            lambda: pauses.note_mapped_task(self.database, self.claim.holder, self.claim.message_id, name)
        )

    def _mark_as_started(self) -> None:
        database, (message_id, holder, worker, *_) = self.database, self.claim
        early = self.ending.acked_early and not self._fields.get(CHECKPOINTED)
        rates = self._prepared.rates
        # If a crash forgot the mark, an early-ack task would start twice, and a rate would be passed.
        durable = early or bool(rates)
        parent = self.ending.parent_id
        parent_id = (
            parent if self._prepared.frees_key and isinstance(parent, str) and parent.isprintable() else None
        )
        # With early ack it always gets to an ending, which says all this.
        history = (None, None, None) if early else self.ending.history_at_start(database.encoding)
        # After a refused login the message goes back at once, since other workers may be able to run it.
        verdict = outages.retry_through_outage(
            lambda: claims.start(
                database,
                holder,
                worker,
                message_id,
                early=early,
                durable=durable,
                history=history,
                frees_key=self._prepared.frees_key,
                parent_id=parent_id,
                release=self.claim.release,
            ),
            database.outage_seconds,
            through_refusals=False,
        )
        self.is_stale, self._is_revoked = verdict == "lost", verdict == "revoked"
        self._put_back_for = verdict if verdict in claims.PUT_BACK else None
        if verdict == "started" and rates:
            self.wait_for(lambda: limits.start_rates(database, holder, message_id, rates))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the task's function. Once it has returned, what Celery sends is a part of the ending."""
        self.has_called = self.ignores_reports = True
        try:
            result = (
                self._recorded_result()[0] if self.flags & HAS_RECORD else self._run(function, args, kwargs)
            )
            refuse_coroutine(self.task.name, result)
        except (Exception, TaskInterrupted) as error:
            if not (self.transaction and (recorded := self._recorded_result(has_raised=True))):
                raise
            logger.error(
                "Task %s[%s] raised %s after its finish_on had committed, so it has succeeded all the same.",
                self.task.name,
                self.task_id,
                type(error).__name__,
            )
            result = recorded[0]
        else:
            if self.transaction and (recorded := self._recorded_result()):
                result = recorded[0]
        finally:
            self.ignores_reports = False
            self._note_run_time()
        if (chain := self.task.request.chain) and isinstance(chain, list):
            self._chain = chain, list(chain)
        writes = self.ending.writes
        self._sent_by_function = writes.copy() if writes.messages else None
        self.collector = Collector(self.database, writes)
        endings.collector.set(self.collector)
        return result

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
        finally:
            was_open = self._checkpoints is not None and self._roll_back_if_open(
                self._checkpoints.transaction
            )
        if was_open:
            raise self._left_open("of its last checkpoint")
        return result

    def checkpoint(self, arguments: Payload) -> None:
        self._checkpoints = self._checkpoints or Checkpoints(self)
        self._checkpoints.save(arguments)

    def stopping(self) -> Stopping | None:
        self._checkpoints = self._checkpoints or Checkpoints(self)
        # The cancel watch looks for it, so that it does not block the event loop.
        return self._checkpoints.known_reason() if self._is_awaited else self._checkpoints.stopping()

    @contextlib.contextmanager
    def awaiting(self, cancel: Callable[[BaseException], None]) -> Iterator[None]:
        def on_cancel() -> None:
            # If a checkpoint has told it, the coroutine is in its ``finally`` blocks.
            if not (self._checkpoints and self._checkpoints.has_interrupted):
                cancel(TaskInterrupted("cancelled"))

        self._is_awaited = True
        if not is_our_backend(self.task.backend):
            # Celery makes another one for the loop's thread.
            EventLoop.of_process().call_soon(lambda: reports.attach(self.task.backend))
        with cancel_watch.watching(self, on_cancel):
            yield

    def use_last_checkpoint(self) -> None:
        if self._checkpoints is not None:
            self._checkpoints.put_in_request()

    def _note_run_time(self) -> None:
        if self.ending.run_seconds is None:
            self.ending.ended_at = time.monotonic()
            self.ending.run_seconds = round(self.ending.ended_at - self._began_at, 6)

    def _recorded_result(self, *, has_raised: bool = False) -> tuple[Any, ...]:
        """The result that ``finish_on`` has committed, in a tuple, or an empty tuple."""
        read = functools.partial(finish_records.read, self.database, self.claim.message_id)
        record = self.wait_for(read)
        if record is None:
            if self._roll_back_if_open(self.transaction) and not has_raised:
                raise self._left_open("that it gave to finish_on")
            # If the task's connection broke, the server may still be carrying out its commit.
            self.wait_for(lambda: finish_records.wait_for_writer(self.database, self.claim.message_id))
            record = self.wait_for(read)
        if record is None:
            return ()
        # A retry or a replacement that it sent afterwards would run the function again.
        self.ending.recorded, self.ending.writes = True, Writes()
        return (result_in(Keyring.of(self.task.app), record, str(self.task_id)),)

    def _roll_back_if_open(self, transaction: tuple[CallerTransaction, str] | None) -> bool:
        """The transaction holds the message's row, so no ending could ever be written."""
        if transaction is None or not self.is_open(*transaction):
            return False
        transaction[0].roll_back()
        return True

    def _left_open(self, which: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.task.name} returned with the transaction {which} still open, "
            "so that has been rolled back. Commit it before the task returns."
        )

    def has_follow_ups(self, request: Any) -> bool:
        return bool(self._chain) or super().has_follow_ups(request)

    def drop_follow_ups(self) -> None:
        super().drop_follow_ups()
        if self.collector is not None:
            self.collector.open = False
            # A chord that is counted elsewhere has been told for good.
            self.has_returned_part &= not self.ending.writes.parts
            self.ending.writes = self._sent_by_function or Writes()
        if self._chain:
            # Before 5.7, Celery has taken the next step off it by now.
            steps, before = self._chain
            steps[:] = before

    def before_failure(self, error: BaseException) -> None:
        self.drop_follow_ups()
        if isinstance(error, ConnectionLost) and outages.is_stopping():
            # The task did not fail: its worker stopped waiting for the database.
            self.abandon(error)

    def on_reported(self) -> None:
        if self.collector is not None:
            self.collector.open = False
        self._note_run_time()
        if not (self.is_over or self._can_hand_over()):
            try:
                self._commit()
            except StatementError:
                # Celery then reports this error as the task's failure.
                self.ending.outcome = ""
                raise

    def _can_hand_over(self) -> bool:
        """The main process writes several endings with its next claim, if nothing here could tell."""
        # A main process that is shutting down may never read the report.
        if not self.ending.is_simple or outages.is_stopping():
            return False
        results = self.ending.writes.results
        if not results:
            return True
        is_watched = self.flags & IS_WATCHED or self._prepared.has_hooks or tracing.has_receivers()
        return not is_watched and sum(len(result.meta) for result in results.values()) <= _LARGEST_HANDED_OVER

    def _commit(self) -> None:
        try:
            self.commit()
        except ConnectionLost as error:
            # Any other ending goes to the main process, which may still have a connection.
            if self.ending.writes.parts:
                self.abandon(error)

    def end(self, error: Any, request: Mapping[str, Any]) -> Report:
        """Once the tracer has returned. It reports no outcome for an error that is no failure."""
        if not self.is_over and not self.ending.outcome:
            error = error.exc if isinstance(error, ExceptionWithTraceback) else error
            if error is None:
                # worker_deduplicate_successful_tasks has skipped it.
                self.decide(Event.RETURNED)
            elif isinstance(error, Retry):
                self.decide(Event.RETRIED, error.exc)
            elif isinstance(error, Ignore) and (self.ending.writes.messages or self.continued):
                self.decide(Event.REPLACED)
            elif isinstance(error, Ignore):
                reports.end_ignored(self, self.task.backend, Context(request))
            else:
                return None
            self.on_reported()
        elif not self.is_over and self.ending.writes.parts:
            # A soft time limit has interrupted the commit, and the main process cannot join a chord.
            self.on_reported()
        return self.report()

    def end_interrupted(self, reason: Stopping) -> Report:
        """The worker's main process ends a cancelled task, as it does any that is revoked."""
        logger.info("Task %s[%s] has been stopped: %s", self.task.name, self.task_id, reason)
        self._is_revoked = reason == "cancelled" and not self.is_over
        if not (self._is_revoked or self.is_over):
            # A retry that it has sent would run beside its own next attempt.
            self.ending.writes = Writes()
            self.decide(Event.INTERRUPTED)
            self.commit_or_abandon()
        return self.report()

    def report(self) -> Report:
        if self._is_revoked:
            return REVOKED
        if self._put_back_for:
            return self._put_back_for
        if self.is_stale:
            logger.warning(
                "This worker has lost its claim on %s[%s], so its attempt does not count.",
                self.task.name,
                self.task_id,
            )
            return STALE
        return WRITTEN if self.is_written else ABANDONED if self.is_abandoned else tuple(self.ending.encode())
