"""The one event loop of a process, on which its ``async def`` tasks run. It has a thread of its own."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from celery import signals

from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task.blocked_loop import BlockedLoopWatch
from celery_workhorse.task.lifespans import Lifespans
from celery_workhorse.upstream import nested_loop

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long a coroutine gets for its ``finally`` blocks once it has to end.
CLEANUP_SECONDS = 5.0

# Each wait takes about a tenth of Python's stack.
_MOST_NESTED_WAITS = 5

# A call that has started on the loop waits this long before others that were ready may run meanwhile.
_FIRST_HOLD_SECONDS = 0.1

# By process id. A forked child leaves its parent's alone, since the two share its sockets.
_loops: dict[int, "EventLoop"] = {}


class EventLoop:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.lifespans = Lifespans()
        self._watch = BlockedLoopWatch(self.loop)
        self._is_closing = False
        self._nested_waits = 0
        self._thread = threading.Thread(target=self._run, name="workhorse-asyncio", daemon=True)

    @staticmethod
    def of_process() -> "EventLoop":
        """It is made at its first use, and so after the fork."""
        if (running := _loops.get(os.getpid())) is None:
            new = EventLoop()
            if (running := _loops.setdefault(os.getpid(), new)) is new:
                new._start()
            else:
                new.loop.close()
        return running

    def _start(self) -> None:
        # A prefork child runs no exit handlers, and in a worker they come too late to start a thread.
        signals.worker_process_shutdown.connect(close)
        signals.worker_shutdown.connect(close)
        # Where a thread inherits its context, that of the first call must not become the loop's.
        contextvars.Context().run(self._thread.start)
        contextvars.Context().run(self._watch.start)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._is_closing:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                # asyncio lets these end the loop, and with it every other call.
                logger.error("An asyncio task has raised %s. The event loop goes on.", type(error).__name__)
        self.loop.run_until_complete(self._clean_up())
        self._watch.stop()
        self.loop.close()

    async def _clean_up(self) -> None:
        await self.lifespans.close(CLEANUP_SECONDS)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=CLEANUP_SECONDS)
        await self.loop.shutdown_asyncgens()

    def _close(self) -> None:
        def stop() -> None:
            self._is_closing = True
            self.loop.stop()

        self.loop.call_soon_threadsafe(stop)
        self._thread.join(3 * CLEANUP_SECONDS)

    @property
    def is_this_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def run_inside(self, is_done: Callable[[], bool]) -> None:
        """For an eager call that a coroutine makes. On any other loop it could not use the shared clients."""
        self._nested_waits += 1
        try:
            seconds = _FIRST_HOLD_SECONDS * 4 ** (self._nested_waits - 1)
            nested_loop.run_until(self.loop, is_done, hold_seconds=seconds)
        finally:
            self._nested_waits -= 1

    def wait_for_transaction(self, action: Callable[[], T]) -> T:
        """The transaction that ``delay()`` waits for may be one that another coroutine has yet to commit."""
        if not self.is_this_thread:
            return action()
        if self._nested_waits >= _MOST_NESTED_WAITS:
            raise ConfigurationError(
                "Too many delay() calls on the event loop are waiting for open transactions that have their "
                "unique keys, so this task was not enqueued. Write `await aio.enqueue(task.s(...))`."
            )
        self._nested_waits += 1
        try:
            with concurrent.futures.ThreadPoolExecutor(1, "workhorse-enqueue") as thread:
                outcome = thread.submit(contextvars.copy_context().run, action)
                outcome.add_done_callback(lambda _: self.call_soon(int))
                nested_loop.run_until(self.loop, outcome.done, hold_seconds=0)
        finally:
            self._nested_waits -= 1
        return outcome.result()

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread or a signal's handler. It does nothing once the loop is closed."""
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(function, *args)


@atexit.register
def close(**_: Any) -> None:
    """Leave the lifespans, and cancel whatever tasks have left running. A later call gets a new loop."""
    if running := _loops.pop(os.getpid(), None):
        running._close()
