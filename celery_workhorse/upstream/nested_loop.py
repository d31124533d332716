"""Lets an event loop go on while one of its coroutines is inside a synchronous call that depends on it."""

import asyncio
from collections.abc import Callable
from typing import Any


def run_until(loop: Any, is_done: Callable[[], bool], *, hold_seconds: float) -> None:
    """On the loop's thread. Whatever makes ``is_done`` true must also wake the loop.

    What was ready to run is held back for ``hold_seconds``. If each of a thousand coroutines that were
    started together came here in turn, the stack would overflow.
    """
    caller, held = asyncio.current_task(loop), list(loop._ready)
    count = len(held)
    for _ in held:
        loop._ready.popleft()

    def release() -> None:
        loop._ready.extendleft(reversed(held))
        held.clear()

    timer = loop.call_later(hold_seconds, release)
    if caller is not None:
        asyncio._leave_task(loop, caller)
    try:
        while not is_done():
            loop._run_once()
    finally:
        if caller is not None:
            asyncio._enter_task(loop, caller)
        timer.cancel()
        # The turn that was interrupted has counted its callbacks, and takes that many.
        for _ in range(count - len(held)):
            loop.call_soon(int)
        release()
