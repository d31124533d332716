"""``publish_on``: enqueueing in the application's own transaction."""

import asyncio
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import Token
from typing import Any, TypeVar, cast

from celery_workhorse.contrib.async_enqueue import AsyncEnqueue, Start, block_has_ended
from celery_workhorse.contrib.connections import (
    AsyncConnectionSource,
    async_connection_source,
    connection_source,
)
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.caller_transaction import CallerConnection, ConnectionSource
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost
from celery_workhorse.patches import transactions as transaction_patches

F = TypeVar("F", bound=Callable[..., Any])


def publish_on(connection: object) -> "_PublishOn":
    """Write the tasks that are enqueued inside the block on ``connection``, so that they commit with it.

    ``with`` takes a psycopg or psycopg2 connection, a Django connection, or a SQLAlchemy session or
    connection. ``async with`` takes their asynchronous kinds, for ``aio.enqueue``. It neither begins nor
    commits a transaction. With ``None``, tasks are enqueued at once, even inside another block.
    """
    return _PublishOn(connection)


class _PublishOn:
    def __init__(self, connection: object) -> None:
        self._connection = connection
        self._entered: list[tuple[_Block, Token[ConnectionSource | None]]] = []

    def __call__(self, function: F) -> F:
        """As a decorator, it opens a new block for each call."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with _PublishOn(self._connection):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def await_call(*args: Any, **kwargs: Any) -> Any:
            async with _PublishOn(self._connection):
                return await function(*args, **kwargs)

        return cast(F, await_call if inspect.iscoroutinefunction(function) else call)

    def __enter__(self) -> None:
        given = self._connection
        self._enter(_Block() if given is None else _SyncBlock(connection_source(given)))

    def __exit__(self, *_: object) -> None:
        self._leave()

    async def __aenter__(self) -> None:
        given = self._connection
        self._enter(_Block() if given is None else AsyncBlock(async_connection_source(given)))

    async def __aexit__(self, error_type: object, *_: object) -> None:
        block = self._leave()
        if isinstance(block, AsyncBlock):
            await block.end(has_failed=error_type is not None)

    def _enter(self, block: "_Block") -> None:
        transaction_patches.install()
        self._entered.append((block, caller_transaction.chosen_source.set(block)))

    def _leave(self) -> "_Block":
        block, token = self._entered.pop()
        block.is_open = False
        try:
            caller_transaction.chosen_source.reset(token)
        except ValueError:
            raise ConfigurationError(
                "This `publish_on` block ended in another context than it began in, so the enqueues in "
                "between may not have joined its transaction. That happens in a FastAPI dependency that is "
                "a plain `def` with `yield`. Open the block in the endpoint."
            ) from None
        return block


class _Block:
    """One block, here of ``publish_on(None)``. Whatever copies the context sees it, also after its end."""

    def __init__(self) -> None:
        self.is_open = True
        self.outer = caller_transaction.chosen_source.get()

    def __call__(self) -> CallerConnection | None:
        if self.is_open:
            return self._connection()
        outer = self.outer or caller_transaction.default_source
        return outer() if outer else None

    def _connection(self) -> CallerConnection | None:
        return None


class _SyncBlock(_Block):
    def __init__(self, source: ConnectionSource) -> None:
        super().__init__()
        self._source = source
        self._owner = _current_thread_or_greenlet()

    def _connection(self) -> CallerConnection | None:
        if _current_thread_or_greenlet() != self._owner:
            raise _copied_context("thread or greenlet")
        return self._source()


class AsyncBlock(_Block):
    """Its enqueues take turns, because a connection runs one statement at a time."""

    def __init__(self, source: AsyncConnectionSource) -> None:
        super().__init__()
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._running: AsyncEnqueue | None = None
        self._has_ended = False
        self._has_closed_connection = False

    @staticmethod
    def current() -> "AsyncBlock | None":
        """The innermost block that is open, if that is an asynchronous one."""
        block = caller_transaction.chosen_source.get()
        while isinstance(block, _Block) and not block.is_open:
            block = block.outer
        return block if isinstance(block, AsyncBlock) else None

    def _connection(self) -> CallerConnection | None:
        raise ConfigurationError(
            "A synchronous call such as delay() cannot use the connection of `async with publish_on(...)`. "
            "Write `await aio.enqueue(task.s(...))`, or enqueue outside the transaction with "
            "`publish_on(None)`."
        )

    async def enqueue(self, start: Start) -> Any:
        if asyncio.get_running_loop() is not self._loop:
            raise _copied_context("event loop")
        async with self._turn:
            caller = None if self._has_ended else await self._source()
            if caller is None or self._has_ended:
                raise block_has_ended()
            if not caller.is_in_transaction:
                # Each statement would commit by itself, and a cancellation could leave a part of a group.
                return await start(None)
            running = self._running = AsyncEnqueue(caller, start)
            try:
                return await running.result()
            finally:
                self._running = None
                self._has_closed_connection |= running.has_closed_connection

    async def end(self, *, has_failed: bool) -> None:
        """No enqueue may still be using the connection when the application commits or rolls back."""
        try:
            if not has_failed:
                # This waits for the enqueues that other asyncio tasks have begun.
                await self._turn.acquire()
        finally:
            self._has_ended = True
            if self._running is not None:
                await self._running.stop()
        if self._has_closed_connection and not has_failed:
            # psycopg's transaction block ends without an error on a closed connection.
            raise ConnectionLost(
                "An enqueue in this `publish_on` block was cancelled and could not be finished, so its "
                "connection was closed and its whole transaction rolled back."
            )


def _copied_context(place: str) -> ConfigurationError:
    """Using the connection would race with the commit, and enqueueing without it would go unnoticed."""
    return ConfigurationError(
        f"This {place} has copied the context of another one's `publish_on` block. Open a block here: "
        "`publish_on(connection)` to join a transaction, `publish_on(None)` not to."
    )


def _current_thread_or_greenlet() -> object:
    greenlet = sys.modules.get("greenlet")
    current = greenlet.getcurrent() if greenlet else None
    # A thread's main greenlet counts as the thread, since greenlet may be imported in the middle of a block.
    return threading.current_thread() if current is None or current.parent is None else current
