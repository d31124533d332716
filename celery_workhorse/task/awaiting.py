"""Makes a task await its ``async def`` function, which Celery would only call.

The wait is inside all that Celery, contracts and other libraries put around the function, so they see a plain
one. A direct call gets the coroutine.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.signatures import MAPS
from celery_workhorse.db.endings import current_ending
from celery_workhorse.task import async_functions, checkpoints, event_loop, previous_names
from celery_workhorse.task.coroutine_calls import Control, CoroutineCall, HardLimitPassed
from celery_workhorse.upstream import models, running, thread_state, threads
from celery_workhorse.upstream.thread_state import ThreadState
from celery_workhorse.upstream.wrapping import around_function, own_call, surround_inside

_AWAITS = "_workhorse_awaits"


@dataclasses.dataclass
class _OwnCall:
    """A call through a base class's own ``__call__``, which may await the function itself, as many do."""

    task: Any
    # That in which it has called the function, as with Flask's app context.
    context: contextvars.Context | None = None
    # The coroutine that it has returned.
    returned: Coroutine[Any, Any, Any] | None = None


_own_call: ContextVar[_OwnCall | None] = ContextVar("own_call", default=None)

# The ``delivery_info`` of each request whose coroutine this code is a part of. Celery copies a request for a
# direct call, and the copy has the same dict.
_awaited: ContextVar[tuple[Any, ...]] = ContextVar("awaited", default=())

# The names of the errbacks that Celery is calling, which it does directly.
_errbacks: ContextVar[frozenset[str]] = ContextVar("errbacks", default=frozenset())


def prepare_class(cls: Any) -> None:
    """Before a contract wraps ``__call__``, since that is to check the awaited result."""
    if async_functions.is_async(cls) and own_call(cls) and _AWAITS not in vars(cls):
        setattr(cls, _AWAITS, True)
        surround_inside(cls, "__call__", _call)


def prepare(task: Any) -> None:
    """Before Celery builds the task's tracer."""
    if not async_functions.is_async(type(task)) or getattr(task.run, _AWAITS, None) is True:
        return
    prepare_class(type(task))
    inner = functools.partial(_run_for_own_call if own_call(type(task)) else _run, task)
    # autoretry_for keeps the function under this name.
    name = "_orig_run" if hasattr(task, "_orig_run") else "run"
    if not models.wrap_inside_pydantic(getattr(task, name), functools.partial(around_function, inner)):
        setattr(task, name, around_function(inner, getattr(task, name)))
    task.run = around_function(_raise_hard_limit, task.run)
    setattr(task.run, _AWAITS, True)


def prepare_all(app: Any) -> None:
    """Celery also runs the task of a ``map`` and an errback, and builds no tracer for those."""
    for task in list(app.tasks.values()):
        prepare(task)


def on_worker_init(sender: Any, **_: Any) -> None:
    # A cold shutdown sends no signal at its end.
    sender.on_stopped = functools.partial(_close_loop_after, sender.on_stopped)
    # Ahead of Sentry, which wraps the function as its tracer is built, and has to see its errors.
    for task in list(sender.app.tasks.values()):
        # Celery swallows what a receiver raises. The consumer raises it again.
        with contextlib.suppress(ContractDefinitionError):
            prepare(task)


def _close_loop_after(on_stopped: Callable[[], None]) -> None:
    try:
        on_stopped()
    finally:
        event_loop.close()


def call_errbacks(original: Any, backend: Any, request: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Backend._call_task_errbacks``."""
    prepare_all(backend.app)
    token = _errbacks.set(frozenset(errback["task"] for errback in request.errbacks))
    try:
        return original(backend, request, *args, **kwargs)
    finally:
        _errbacks.reset(token)


def _raise_hard_limit(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except HardLimitPassed as passed:
        error = passed.error
    raise error


def _run(task: Any, function: Any, args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if not inspect.iscoroutine(result):
        return result
    return _wait_for(task, result, contextvars.copy_context()) if _is_due(task) else _directly(result)


def _call(call: Any, task: Any, args: Any, kwargs: Any) -> Any:
    own = _OwnCall(task) if _is_due(task) else None
    token = _own_call.set(own)
    try:
        result = call(*args, **kwargs)
        if not inspect.iscoroutine(result):
            return result
        if own is None:
            return _directly(result)
        # The wait has to be inside autoretry_for and pydantic=True, which are inside ``__call__``.
        own.returned = result
        with contextlib.closing(result):
            return task.run(*args, **kwargs)
    finally:
        _own_call.reset(token)


def _run_for_own_call(task: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if (own := _own_call.get()) is not None and own.task is task:
        if own.returned is not None:
            return _wait_for(task, own.returned, own.context or contextvars.copy_context())
        own.context = contextvars.copy_context()
    return function(*args, **kwargs)


def _is_due(task: Any) -> bool:
    """Whether it is Celery that calls the function, and not the app."""
    if (errbacks := _errbacks.get()) and errbacks & {task.name, *previous_names.names_of(task)}:
        return True
    caller = running.traced_task()
    if caller is None or not (caller is task or caller.name in MAPS):
        return False
    delivery = caller.request.delivery_info
    return delivery is not None and all(delivery is not one for one in _awaited.get())


def _directly(coroutine: Coroutine[Any, Any, Any]) -> Coroutine[Any, Any, Any]:
    """Celery ends a direct call's request as the function returns, which is before its coroutine starts."""
    if not _awaited.get():
        return coroutine
    state = ThreadState()

    async def call() -> Any:
        with state.applied(), checkpoints.direct_call():
            return await coroutine

    return call()


def _wait_for(task: Any, coroutine: Coroutine[Any, Any, Any], context: contextvars.Context) -> Any:
    if obstacle := _obstacle():
        coroutine.close()
        raise async_functions.refusal(task, obstacle)
    caller = running.traced_task()
    request = (caller or task).request
    context.run(_enter, request.delivery_info)
    call = CoroutineCall(f"{task.name}[{request.id}]", coroutine, context)
    attempt, control = current_ending.get(), request.workhorse_control if caller is task else None
    if isinstance(attempt, checkpoints.RunningAttempt) and control and attempt.task is task and attempt.depth:
        with attempt.awaiting(call.cancel):
            return call.run(control)
    return call.run(control or Control())


def _enter(delivery: Any) -> None:
    _awaited.set((*_awaited.get(), delivery))
    _own_call.set(None)
    _errbacks.set(frozenset())


def _obstacle() -> str | None:
    if threads.is_green():
        return async_functions.GREEN_POOL
    return None if thread_state.can_be_applied() else "with USE_FAST_LOCALS. Unset that variable"
