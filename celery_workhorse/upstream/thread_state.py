"""Takes what Celery keeps for each thread to another one: the current app and the running tasks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from celery import _state


class ThreadState:
    """Without it, a signature that names no app would use Celery's default one, and lose its parent task."""

    def __init__(self) -> None:
        self._app = _state._tls.current_app
        self._running: list[tuple[Any, Any]] = [(task, task.request) for task in _state._task_stack.stack]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(_state._set_current_app, _state._tls.current_app)
            _state._set_current_app(self._app)
            for task, request in self._running:
                _state.push_current_task(task)
                undo.callback(_state.pop_current_task)
                task.request_stack.push(request)
                undo.callback(task.request_stack.pop)
            yield
