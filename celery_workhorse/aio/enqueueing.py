"""``aio.enqueue``: the usual ``apply_async``, in a thread."""

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from celery.canvas import Signature

from celery_workhorse.contrib.transactions import AsyncBlock
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.caller_transaction import CallerConnection
from celery_workhorse.db.database import POOL_SIZE
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.upstream.thread_state import ThreadState

T = TypeVar("T")

# More than a process has connections. A thread is started only when it is needed.
_MOST_WAITING_ENQUEUES = 1000


async def enqueue(signature: Any, **options: Any) -> Any:
    """Enqueue a signature or a canvas with the options of ``apply_async``, and return its result.

    Inside ``async with publish_on(...)`` it is a part of that transaction. If it is cancelled, either all of
    it is enqueued or none.

    A process's enqueues share four threads, so four that wait for a unique key hold up the rest. One in a
    transaction has its own.
    """
    if not isinstance(signature, Signature):
        raise TypeError(
            "aio.enqueue takes a signature or a canvas, such as task.s(1, 2), "
            f"and not a {type(signature).__name__}."
        )
    send = functools.partial(signature.apply_async, **options)
    is_eager = signature.app.conf.task_always_eager
    return await in_thread(send, "aio.enqueue", "delay() or apply_async()", runs_tasks=is_eager)


async def in_thread(action: Callable[[], T], name: str, synchronous: str, *, runs_tasks: bool = False) -> T:
    """Its statements go to the connection of the ``async with publish_on`` around it, if there is one.

    ``name`` is what the app has called, and ``synchronous`` the call for a synchronous connection.
    """
    state, context = ThreadState(), contextvars.copy_context()

    def send(caller: CallerConnection | None) -> Any:
        # Also None is fixed here: after a cancellation, this thread can outlast the blocks around it.
        caller_transaction.chosen_source.set(lambda: caller)
        state.apply()
        return action()

    def start(caller: CallerConnection | None) -> "asyncio.Future[Any]":
        threads = _threads(os.getpid(), must_not_wait=runs_tasks or caller is not None)
        return asyncio.wrap_future(threads.submit(context.run, send, caller))

    if block := AsyncBlock.current():
        return cast(T, await block.enqueue(start))
    if caller_transaction.caller_connection():
        raise ConfigurationError(
            f"{name} cannot join a transaction on a synchronous connection. Call {synchronous} here, "
            "or give an asynchronous connection to `async with publish_on(...)`."
        )
    return cast(T, await start(None))


@functools.cache
def _threads(_process: int, *, must_not_wait: bool) -> ThreadPoolExecutor:
    """Not the loop's own executor, which a stalled database would fill, and which also resolves host names.

    An enqueue in a transaction never waits for a thread: the enqueues ahead of it could be waiting for its
    transaction's locks. The application's connections limit their number. Nor does an eager one, whose caller
    may be a task that has a thread itself.
    """
    return ThreadPoolExecutor(_MOST_WAITING_ENQUEUES if must_not_wait else POOL_SIZE, "workhorse-enqueue")
