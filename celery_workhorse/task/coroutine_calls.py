"""One call of an ``async def`` task. Its coroutine runs on the event loop, and the pool's thread waits.

So Celery's tracer, the attempt and the ending are those of any other task.
"""

import asyncio
import contextvars
import dataclasses
import math
import threading
from collections.abc import Coroutine
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded

from celery_workhorse.db import outages
from celery_workhorse.db.outages import TaskClock
from celery_workhorse.task import blocked_loop
from celery_workhorse.task.checkpoints import TaskInterrupted
from celery_workhorse.task.event_loop import CLEANUP_SECONDS, EventLoop
from celery_workhorse.upstream.thread_state import ThreadState

# The clock stands still in an outage, so a wait for the rest of a limit can be for no time at all.
_SHORTEST_WAIT_SECONDS = 0.02

_CANCEL_AGAIN_SECONDS = 1.0


class HardLimitPassed(BaseException):
    """Takes the error past ``autoretry_for``, which the hard limit of a plain task does not meet either."""

    def __init__(self, error: TimeLimitExceeded) -> None:
        super().__init__()
        self.error = error


@dataclasses.dataclass
class Control:
    """What the worker's main process wants of a call. Without child processes, the two share this object."""

    soft_limit: float | None = None
    hard_limit: float | None = None
    is_ended: bool = False
    call: "CoroutineCall | None" = None

    def end(self) -> None:
        self.is_ended = True
        if self.call is not None:
            self.call.cancel(TaskInterrupted("cancelled"), must_end=True)


class CoroutineCall:
    def __init__(self, name: str, coroutine: Coroutine[Any, Any, Any], context: contextvars.Context) -> None:
        self.event_loop = EventLoop.of_process()
        self._name, self._coroutine, self._context = name, coroutine, context
        self._state = ThreadState()
        self._has_ended = False
        # Not an Event, which a time limit's signal could interrupt halfway.
        self._running = threading.Lock()
        self._running.acquire()
        # The rest belongs to the loop's thread until the call has ended.
        self._task: asyncio.Task[None] | None = None
        self._result: Any = None
        self._error: BaseException | None = None
        self._reason: BaseException | None = None
        self._must_end = False

    def run(self, control: Control) -> Any:
        """Returns or raises what the coroutine does, once that has ended."""
        control.call = self
        try:
            if control.is_ended:
                control.end()
            if self.event_loop.is_this_thread:
                self.event_loop.run_inside(self._started_and_ended)
            else:
                self._wait(control.soft_limit or math.inf, control.hard_limit or math.inf)
        finally:
            control.call = None
        return self._outcome()

    def cancel(self, reason: BaseException, *, must_end: bool = False) -> None:
        """From any thread. The call raises ``reason`` if the coroutine lets the cancellation end it.

        With ``must_end``, one that goes on all the same is cancelled again and again.
        """
        self.event_loop.call_soon(self._cancel, reason, must_end)

    def _started_and_ended(self) -> bool:
        if self._task is None:
            self._context.run(self._start)
        return self._has_ended

    def _wait(self, soft: float, hard: float) -> None:
        if (clock := outages.task_clock.get()) is None:
            clock = TaskClock([0.0, 0.0])
            clock.start()
        is_sent = False
        while not self._has_ended:
            try:
                if not is_sent:
                    self.event_loop.loop.call_soon_threadsafe(self._start, context=self._context)
                    is_sent = True
                left = min(soft, hard) - clock.elapsed()
                if left > 0 or not clock.is_running:
                    self._running.acquire(
                        timeout=-1 if left == math.inf else max(left, _SHORTEST_WAIT_SECONDS)
                    )
                elif hard <= soft:
                    self.cancel(HardLimitPassed(TimeLimitExceeded(hard)), must_end=True)
                    soft = hard = math.inf
                else:
                    self.cancel(SoftTimeLimitExceeded())
                    soft = math.inf
            except SoftTimeLimitExceeded as signalled:
                self.cancel(signalled.with_traceback(None))
            except BaseException:
                # A signal's handler is ending this process.
                self.cancel(TaskInterrupted("cancelled"), must_end=True)
                if not self._has_ended:
                    self._running.acquire(timeout=CLEANUP_SECONDS)
                raise

    def _start(self) -> None:
        if self._task is None:
            self._state.apply()
            blocked_loop.call_name.set(self._name)
            outages.wait_for_transaction.set(self.event_loop.wait_for_transaction)
            self._task = self.event_loop.loop.create_task(self._await(), name=self._name)
            self._task.add_done_callback(self._end)
            if self._reason is not None:
                self._task.cancel()

    async def _await(self) -> None:
        try:
            await self.event_loop.lifespans.open()
            self._result = await self._coroutine
        except BaseException as error:
            self._error = error

    def _end(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self._error = asyncio.CancelledError()
        # It may never have started.
        self._coroutine.close()
        self._has_ended = True
        self._running.release()

    def _cancel(self, reason: BaseException, must_end: bool) -> None:
        if self._must_end or (self._task is not None and self._task.done()):
            return
        # One that has been told of a cancel may be in its ``finally`` blocks already.
        if not isinstance(self._reason, TaskInterrupted):
            self._reason = reason
            if self._task is not None:
                self._task.cancel()
        if must_end:
            self._must_end = True
            self.event_loop.loop.call_later(CLEANUP_SECONDS, self._cancel_again)

    def _cancel_again(self) -> None:
        if self._task is not None and self._task.cancel():
            self.event_loop.loop.call_later(_CANCEL_AGAIN_SECONDS, self._cancel_again)

    def _outcome(self) -> Any:
        error, reason, self._error = self._error, self._reason, None
        if isinstance(reason, HardLimitPassed):
            reason.error.__cause__ = error
            raise reason
        if reason is not None and (self._must_end or isinstance(error, asyncio.CancelledError)):
            raise reason from error
        if isinstance(error, asyncio.CancelledError):
            # Celery would take it for the death of its process.
            raise RuntimeError(f"{self._name} has been cancelled by its own code or a library's.") from error
        if error is not None:
            raise _interruption_in(error) or error
        return self._result


def _interruption_in(error: BaseException) -> TaskInterrupted | None:
    """A ``TaskGroup`` puts what a checkpoint has raised in a group of exceptions."""
    if isinstance(error, TaskInterrupted):
        return error
    members = () if isinstance(error, Exception) else getattr(error, "exceptions", ())
    return next(filter(None, map(_interruption_in, members)), None)
