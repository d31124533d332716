"""Takes what Celery keeps for each thread to a coroutine or another thread: its app and its running tasks.

Coroutines share a thread, so there the state goes by a context variable. asyncio hands that on to the tasks
and threads that a coroutine starts.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from celery import _state
from celery.utils import threads

_applied: ContextVar["ThreadState | None"] = ContextVar("thread_state", default=None)


class ThreadState:
    """Without it, a signature that names no app would use Celery's default one, and lose its parent task."""

    def __init__(self) -> None:
        self.app = _state._tls.current_app
        stacks = [_state._task_stack, *(task.request_stack for task in _state._task_stack.stack)]
        self._items = {stack: tuple(stack.stack) for stack in stacks}
        self._storages: dict[tuple[Any, int], _Storage] = {}

    def apply(self) -> None:
        """For as long as the current context lasts."""
        _applied.set(self)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _applied.set(self)
        try:
            yield
        finally:
            _applied.reset(token)

    def storage_of(self, stack: Any) -> "_Storage":
        """Each thread has a copy. Celery pops what it has pushed before another coroutine can run."""
        key = stack, threading.get_ident()
        if (storage := self._storages.get(key)) is None:
            storage = self._storages[key] = _Storage(self._items.get(stack, ()))
        return storage


class _Storage:
    """What a ``LocalStack`` asks of its ``Local``."""

    def __init__(self, items: tuple[Any, ...]) -> None:
        if items:
            self.stack = list(items)

    def __release_local__(self) -> None:
        del self.stack


def _storage(stack: Any) -> Any:
    state = _applied.get()
    return stack.__dict__["_local"] if state is None else state.storage_of(stack)


def _set_storage(stack: Any, local: Any) -> None:
    stack.__dict__["_local"] = local


def _app(local: Any) -> Any:
    state = _applied.get()
    return local.__dict__.get("current_app") if state is None else state.app


def _set_app(local: Any, app: Any) -> None:
    if (state := _applied.get()) is None:
        local.__dict__["current_app"] = app
    else:
        state.app = app


# For ``LocalStack._local`` and ``_TLS.current_app``.
STACK_STORAGE = property(_storage, _set_storage)
CURRENT_APP = property(_app, _set_app)


def can_be_applied() -> bool:
    return not threads.USE_FAST_LOCALS
