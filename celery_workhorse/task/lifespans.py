"""``aio.lifespan``: opening and closing, on the event loop, the clients that tasks share."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from celery_workhorse.db.errors import ConfigurationError

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[[], AsyncIterator[object]])

_registered: list[Any] = []


def lifespan(function: F) -> F:
    """Run an async generator function around the ``async def`` tasks of each process, on their event loop.

    The part before its ``yield`` runs before the first such task, and the rest when the process shuts down.
    If the first part raises, the tasks that waited for it fail with that error, and the next tries again.
    """
    is_generator: bool = inspect.isasyncgenfunction(function)
    if not is_generator:
        raise ConfigurationError(
            f"aio.lifespan takes an `async def` function that has one `yield`, and not {function!r}."
        )
    _registered.append(function)
    return function


class Lifespans:
    """Those of one event loop."""

    def __init__(self) -> None:
        self._open: list[_Lifespan] = []
        self._opening: _Lifespan | None = None

    async def open(self) -> None:
        while len(self._open) < len(_registered):
            if self._opening is None:
                # It outlives the call that comes first, and must not see its request.
                self._opening = contextvars.Context().run(_Lifespan, _registered[len(self._open)])
            opening = self._opening
            await opening.has_started.wait()
            if self._opening is opening:
                self._opening = None
                if opening.error is None:
                    self._open.append(opening)
            if opening.error is not None:
                raise opening.error

    async def close(self, seconds: float) -> None:
        """The last one first."""

        async def close_each() -> None:
            for one in reversed([*self._open, *filter(None, [self._opening])]):
                one.must_end.set()
                await asyncio.wait([one.task])

        try:
            await asyncio.wait_for(close_each(), seconds)
        except asyncio.TimeoutError:
            logger.error("An aio.lifespan has not ended within %g s, and is cancelled.", seconds)


class _Lifespan:
    """One asyncio task runs both parts, as a task group or a cancel scope around the ``yield`` requires."""

    def __init__(self, function: Any) -> None:
        self.has_started, self.must_end = asyncio.Event(), asyncio.Event()
        self.error: BaseException | None = None
        self.task = asyncio.create_task(self._run(function), name=function.__qualname__)

    async def _run(self, function: Any) -> None:
        try:
            async with contextlib.asynccontextmanager(function)():
                self.has_started.set()
                await self.must_end.wait()
        except BaseException as error:
            if self.has_started.is_set():
                logger.exception("The aio.lifespan %s has failed.", function.__qualname__)
            else:
                self.error = error
                self.has_started.set()
