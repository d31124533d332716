"""Celery's tracer, which runs a task and reports its outcome. It has no hook around the task's function."""

import functools
from collections.abc import Callable
from typing import Any

from celery import _state, signals
from celery.app import trace

# Gets the task, the function, and that function's args and kwargs.
Around = Callable[[Any, Callable[..., Any], Any, Any], Any]

_HOOKS = ("on_success", "after_return")


def tracer_and_task(name: str, *, fast: bool) -> tuple[Callable[..., Any], Any]:
    """What Celery would hand to its pool, and the task that it will find there."""
    if fast:
        return trace.fast_trace_task, trace._localized[0][name]
    return trace.trace_task_ret, _state.get_current_app().tasks[name]


def surround_function(task: Any, around: Around, hostname: str) -> None:
    """Wrap what the tracer calls: ``__call__`` if the task has its own, or else ``run``."""
    cls = type(task)
    if not trace.task_has_custom(task, "__call__"):
        run = task.run
        task.run = functools.wraps(run)(lambda *args, **kwargs: around(task, run, args, kwargs))
    elif "_workhorse_surrounded" not in vars(cls):
        call, own = cls.__call__, vars(cls).get("__call__")
        cls._workhorse_surrounded = True
        cls.__call__ = lambda self, /, *args, **kwargs: around(self, call.__get__(self, cls), args, kwargs)
        vars(cls)["__call__"].replaces = own
    # A tracer keeps the function that it was built with.
    task.__trace__ = trace.build_tracer(task.name, task, task.app.loader, hostname, app=task.app)


def call_errbacks(backend: Any, request: Any, error: BaseException, traceback: Any) -> None:
    backend._call_task_errbacks(request, error, traceback)


def has_hooks(task: Any) -> bool:
    return any(trace.task_has_custom(task, hook) for hook in _HOOKS)


def has_receivers() -> bool:
    """Whether a signal's receiver runs after a task has succeeded."""
    return bool(signals.task_success.receivers or signals.task_postrun.receivers)
