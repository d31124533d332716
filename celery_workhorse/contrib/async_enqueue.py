"""One enqueue in an asynchronous transaction.

The enqueue is the usual synchronous one. It runs in a thread, and hands each of its statements to the event
loop, which runs it on the application's connection.
"""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from celery_workhorse.contrib.async_drivers import CANCEL_SECONDS, AsyncCallerConnection
from celery_workhorse.db.caller_transaction import CallerConnection
from celery_workhorse.db.connection import Row
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.uncommitted import Owner

T = TypeVar("T")

# Starts the enqueue in a thread: in the transaction on this connection, or with None outside of any.
Start = Callable[[CallerConnection | None], "asyncio.Future[Any]"]

# How long an enqueue that is cancelled halfway may go on. Finishing it keeps the transaction usable.
_FINISH_SECONDS = 1.0

# How often a waiting thread looks whether its loop still runs. If it did not, the process could never exit.
_LOOP_CHECK_SECONDS = 1.0


def block_has_ended() -> ConfigurationError:
    return ConfigurationError(
        "The `publish_on` block ended before this enqueue did, so the task was not enqueued. "
        "Await each `aio.enqueue` inside its block."
    )


class AsyncEnqueue:
    """To its thread, it is a ``CallerConnection``."""

    is_in_transaction = True

    def __init__(self, caller: AsyncCallerConnection, start: Start, owner: Owner) -> None:
        self.owner = owner
        self.connection = caller.connection
        self.has_closed_connection = False
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._statement: asyncio.Task[Any] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._is_stopped = False
        self._outcome = start(self)
        # Nobody reads the error of an enqueue that was cancelled, and asyncio would log it.
        self._outcome.add_done_callback(_has_succeeded)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AsyncEnqueue) and other.connection is self.connection

    def __hash__(self) -> int:
        return id(self.connection)

    @property
    def is_closed(self) -> bool:
        return self._caller.is_closed

    def roll_back(self) -> None:
        self._on_loop(self._caller.roll_back())

    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        if self._is_stopped:
            raise block_has_ended()
        return self._on_loop(self._execute(statement, params))

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """From another thread."""
        reply = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        while concurrent.futures.wait([reply], _LOOP_CHECK_SECONDS).not_done:
            if not self._loop.is_running():
                reply.cancel()
                raise block_has_ended()
        return reply.result()

    async def _execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        if self._is_stopped:
            raise block_has_ended()
        self._statement = asyncio.current_task()
        try:
            return await self._caller.execute(statement, params)
        except asyncio.CancelledError:
            raise block_has_ended() from None

    async def result(self) -> Any:
        try:
            # Unlike a plain await, this does not pass a cancellation on.
            await asyncio.wait([self._outcome])
        except asyncio.CancelledError:
            await self.stop()
            raise
        return self._outcome.result()

    async def stop(self) -> None:
        """Returns once the enqueue is whole or can never commit, and has let go of the connection."""
        if self._statement is None:
            self._is_stopped = True
            return
        self._stopping = self._stopping or self._loop.create_task(self._finish_or_close())
        while not self._stopping.done():
            # AnyIO repeats a cancellation at every await. The caller raises the first one afterwards.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([self._stopping])
        self._stopping.result()

    async def _finish_or_close(self) -> None:
        await asyncio.wait([self._outcome], timeout=_FINISH_SECONDS)
        self._is_stopped = True
        if _has_succeeded(self._outcome):
            return
        # A part of the enqueue may have been written, and the application could still commit it.
        self.has_closed_connection = True
        assert self._statement is not None
        # The first cancellation makes psycopg ask the server to cancel, and the next makes it give up.
        while self._statement.cancel():
            await asyncio.wait([self._statement], timeout=CANCEL_SECONDS)
        await self._caller.close()


def _has_succeeded(outcome: "asyncio.Future[Any]") -> bool:
    return outcome.done() and not outcome.cancelled() and outcome.exception() is None
