"""Names, in the log, a task that keeps the event loop from running any other."""

import asyncio
import logging
import threading
import time
import weakref
from contextvars import ContextVar
from typing import Any

logger = logging.getLogger(__name__)

_BLOCKED_SECONDS = 1.0
_LOOK_SECONDS = 0.1

# The call that a coroutine belongs to, as the log names it.
call_name: ContextVar[str | None] = ContextVar("call_name", default=None)

# Before Python 3.12, an asyncio task does not show its context.
_names: "weakref.WeakKeyDictionary[asyncio.Future[Any], str]" = weakref.WeakKeyDictionary()


def _named_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    task = asyncio.Task(coroutine, loop=loop, **options)
    if name := call_name.get():
        _names[task] = name
    return task


class BlockedLoopWatch(threading.Thread):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(name="workhorse-asyncio-watch", daemon=True)
        loop.set_task_factory(_named_task)
        self._loop = loop
        self._is_stopped = threading.Event()
        self._has_turned = True

    def stop(self) -> None:
        self._is_stopped.set()
        self.join()

    def run(self) -> None:
        suspect, since, is_named = None, 0.0, False
        while not self._is_stopped.wait(_LOOK_SECONDS):
            running = asyncio.current_task(self._loop)
            # A loop that is only busy turns slowly too, but runs one task after another.
            if self._has_turned or running is not suspect:
                suspect, since, is_named = running, time.monotonic(), False
            elif running and not is_named and time.monotonic() - since >= _BLOCKED_SECONDS:
                is_named = True
                logger.warning(
                    "Task %s has blocked the event loop for over a second, and no other `async def` task "
                    "of this process can run meanwhile. Move its blocking call to asyncio.to_thread.",
                    _names.get(running) or running.get_name(),
                )
            if running and self._has_turned:
                self._has_turned = False
                self._loop.call_soon_threadsafe(setattr, self, "_has_turned", True)
