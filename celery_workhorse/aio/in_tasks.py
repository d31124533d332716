"""``aio.checkpoint`` and ``aio.finish_on``: the usual calls, in a thread."""

import asyncio
import functools
import weakref
from typing import Any, TypeVar, overload

from celery_workhorse.aio.enqueueing import in_thread
from celery_workhorse.contrib import finishing
from celery_workhorse.contrib.transactions import publish_on
from celery_workhorse.db import caller_transaction
from celery_workhorse.task import checkpoint_calls
from celery_workhorse.task.checkpoints import RunningAttempt, attempt_of

T = TypeVar("T")

# Each checkpoint builds on the one before it, so those of one attempt take turns.
_turns: weakref.WeakKeyDictionary[RunningAttempt, asyncio.Lock] = weakref.WeakKeyDictionary()


async def checkpoint(task: Any, /, **arguments: Any) -> None:
    """``task.checkpoint``, without blocking the event loop.

    Inside ``async with publish_on(...)`` it commits with that transaction.
    """
    if (attempt := attempt_of(task, "checkpoint")) is None:
        checkpoint_calls.check(task, arguments)
        return
    async with _turns.setdefault(attempt, asyncio.Lock()):
        await in_thread(
            functools.partial(attempt.checkpoint, arguments), "aio.checkpoint", "self.checkpoint()"
        )


@overload
async def finish_on(connection: object) -> None: ...


@overload
async def finish_on(connection: object, result: T) -> T: ...


async def finish_on(connection: object, result: Any = None) -> Any:
    """``finish_on``, for the connections that ``async with publish_on`` takes."""
    if attempt := finishing.running_attempt():
        async with publish_on(connection):
            await in_thread(
                lambda: finishing.record(attempt, caller_transaction.caller_connection(), result),
                "aio.finish_on",
                "finish_on()",
            )
    return result
