"""``publish_on``: enqueueing in the application's own transaction."""

import asyncio
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from celery_workhorse.contrib.async_enqueue import AsyncEnqueue, Start, block_has_ended
from celery_workhorse.contrib.connections import (
    AsyncConnectionSource,
    async_connection_source,
    connection_source,
)
from celery_workhorse.contrib.late_enqueues import CommitWatch
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.caller_transaction import CallerConnection, ConnectionSource
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost
from celery_workhorse.db.uncommitted import Owner
from celery_workhorse.patches import transactions as transaction_patches
from celery_workhorse.upstream.anyio_threads import watch_current_call

F = TypeVar("F", bound=Callable[..., Any])


def publish_on(connection: object) -> "_PublishOn":
    """Write the tasks that are enqueued inside the block on ``connection``, so that they commit with it.

    ``with`` takes a psycopg or psycopg2 connection, a Django connection, or a SQLAlchemy session or
    connection. ``async with`` takes their asynchronous kinds, for ``aio.enqueue``. It neither begins nor
    commits a transaction. With ``None``, tasks are enqueued at once, even inside another block.

    For a SQLAlchemy session with several binds, pass ``session.connection(bind_arguments=...)``. A thread
    that has copied the context, as with ``asyncio.to_thread``, gets an error while the block is open, so
    enter the block there. Under REPEATABLE READ, a version that is pinned after the snapshot began may apply
    only from the next transaction.

    The block's end raises if it has seen a commit, and what is open since holds nothing but tasks. It sees
    every commit of SQLAlchemy. On a driver's own connection it sees the end of a transaction that was open
    when it began, and the commit of one that has a task.
    """
    return _PublishOn(connection)


class _PublishOn:
    def __init__(self, connection: object) -> None:
        self._connection = connection
        self._entered: list[_Entered] = []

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
        self._enter(_Block() if given is None else _SyncBlock(connection_source(given), given))

    def __exit__(self, error_type: object, *_: object) -> None:
        block = self._entered.pop().leave()
        if block.watch and block.watch.close() and error_type is None:
            block.watch.check()

    async def __aenter__(self) -> None:
        given = self._connection
        self._enter(_Block() if given is None else AsyncBlock(async_connection_source(given), given))

    async def __aexit__(self, error_type: object, *_: object) -> None:
        block = self._entered.pop().leave()
        if isinstance(block, AsyncBlock):
            await block.end(has_failed=error_type is not None)

    def _enter(self, block: "_Block") -> None:
        transaction_patches.install()
        self._entered.append(_Entered(block))


class _Entered:
    """A block from its start to its end. Only contexts hold a synchronous one, so it goes when they do."""

    def __init__(self, block: "_Block") -> None:
        self._block, self._watch = weakref.ref(block), block.watch
        self._has_call_returned = watch_current_call()
        caller_transaction.chosen_source.set(block)
        if isinstance(block, _SyncBlock):
            caller_transaction.open_blocks[self] = None

    @property
    def is_out_of_reach(self) -> bool:
        # AnyIO's thread may hold on to the context for a moment after the event loop has gone on.
        return self._block() is None or self._has_call_returned()

    def leave(self) -> "_Block":
        caller_transaction.open_blocks.pop(self, None)
        block = self._block()
        if block is not None:
            block.is_open = False
        if block is None or block not in _blocks_around():
            if self._watch:
                self._watch.close()
            raise ConfigurationError(caller_transaction.OUT_OF_REACH)
        if caller_transaction.chosen_source.get() is block:
            caller_transaction.chosen_source.set(block.outer)
        return block


def _blocks_around() -> Iterator["_Block"]:
    """The innermost first, whether open or not."""
    block = caller_transaction.chosen_source.get()
    while isinstance(block, _Block):
        yield block
        block = block.outer


class _Block:
    """One block, here of ``publish_on(None)``. Whatever copies the context sees it, also after its end."""

    def __init__(self, given: object = None) -> None:
        self.is_open = True
        self.outer = caller_transaction.chosen_source.get()
        self.owner = Owner.current()
        self.watch = None if given is None else CommitWatch(given)
        # The block's own, and those of the blocks around it that are on the same connection.
        self._watches = [
            block.watch
            for block in (self, *_blocks_around())
            if block.is_open and block.watch and block.watch.given is given
        ]

    def __call__(self) -> CallerConnection | None:
        if self.is_open:
            return self._connection()
        return (self.outer or caller_transaction.outside_blocks)()

    def _connection(self) -> CallerConnection | None:
        return None

    def _before_enqueue(self, connection: Any) -> None:
        for watch in self._watches:
            watch.before_enqueue(connection)


class _SyncBlock(_Block):
    def __init__(self, source: ConnectionSource, given: object) -> None:
        super().__init__(given)
        self._source = source

    def _connection(self) -> CallerConnection | None:
        if Owner.current().thread_or_greenlet is not self.owner.thread_or_greenlet:
            raise _copied_context("thread or greenlet")
        if caller := self._source():
            self._before_enqueue(caller.connection)
        return caller


class AsyncBlock(_Block):
    """Its enqueues take turns, because a connection runs one statement at a time."""

    def __init__(self, source: AsyncConnectionSource, given: object) -> None:
        super().__init__(given)
        self._source = source
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._running: AsyncEnqueue | None = None
        self._has_ended = False
        self._has_closed_connection = False

    @staticmethod
    def current() -> "AsyncBlock | None":
        """The innermost block that is open, if that is an asynchronous one."""
        block = next((block for block in _blocks_around() if block.is_open), None)
        return block if isinstance(block, AsyncBlock) else None

    def _connection(self) -> CallerConnection | None:
        raise ConfigurationError(
            "A synchronous call such as delay() cannot use the connection of `async with publish_on(...)`. "
            "Write `await aio.enqueue(task.s(...))` or `await aio.checkpoint(self, ...)`, or make the call "
            "outside the transaction with `publish_on(None)`."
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
            self._before_enqueue(caller.connection)
            running = self._running = AsyncEnqueue(caller, start, self.owner)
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
            assert self.watch is not None
            must_check = self.watch.close()
            if self._running is not None:
                await self._running.stop()
        if self._has_closed_connection and not has_failed:
            # psycopg's transaction block ends without an error on a closed connection.
            raise ConnectionLost(
                "An enqueue in this `publish_on` block was cancelled and could not be finished, so its "
                "connection was closed and its whole transaction rolled back."
            )
        if must_check and not has_failed:
            await asyncio.to_thread(self.watch.check)


def _copied_context(place: str) -> ConfigurationError:
    """Using the connection would race with the commit, and enqueueing without it would go unnoticed."""
    return ConfigurationError(
        f"This {place} has copied the context of another one's `publish_on` block. Open a block here: "
        "`publish_on(connection)` to join a transaction, `publish_on(None)` not to."
    )
