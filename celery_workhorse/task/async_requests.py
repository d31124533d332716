"""An ``async def`` task in the worker's main process, on any broker: its time limits, and ending it."""

import contextlib
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.concurrency import prefork

from celery_workhorse.task import async_functions
from celery_workhorse.task.coroutine_calls import Control
from celery_workhorse.task.event_loop import CLEANUP_SECONDS
from celery_workhorse.upstream.wrapping import wrap


def request_class(base: Any, task: Any, pool: Any) -> Any:
    """The ``Request`` class for a task, given its own."""
    is_awaited = async_functions.is_surely_awaited(type(task))
    if pool.is_green:
        if is_awaited and _is_consumed(task):
            raise async_functions.refusal(task, async_functions.GREEN_POOL)
        return base
    if async_functions.is_async(type(task)):
        mixin: type = _InChild if isinstance(pool, prefork.TaskPool) else _InThisProcess
    elif not isinstance(pool, prefork.TaskPool) and _has_async_tasks(task.app):
        mixin = _BesideCoroutines
    else:
        return base
    return type(base.__name__, (mixin, base), {"_pool_options": pool.options, "_is_awaited": is_awaited})


def _has_async_tasks(app: Any) -> bool:
    return any(async_functions.is_async(type(task)) for task in app.tasks.values())


def _is_consumed(task: Any) -> bool:
    """A green worker may serve an app whose ``async def`` tasks go to other workers."""
    amqp = task.app.amqp
    try:
        queue = amqp.router.route({"queue": getattr(task, "queue", None)}, task.name, (), {}, task)["queue"]
    except Exception:
        # The app's router needs a call's arguments. A call that does come here is refused then.
        return False
    return queue.name in amqp.queues.consume_from


class _Request:
    request_dict: dict[str, Any]
    task: Any
    time_limits: tuple[Any, Any]
    time_start: float | None
    _pool_options: dict[str, Any]
    # False if the app's own code may run the coroutine, which nothing could then cancel.
    _is_awaited: bool

    @property
    def _base(self) -> Any:
        return super()

    def _limits(self) -> tuple[Any, Any]:
        (hard, soft), task, pool = self.time_limits, self.task, self._pool_options
        return (
            soft or task.soft_time_limit or pool.get("soft_timeout"),
            hard or task.time_limit or pool.get("timeout"),
        )


class _InChild(_Request):
    """The pool signals the soft limit. It kills the child only if the coroutine outlasts its cancellation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hard = self._limits()[1] if self._is_awaited else None
        self.request_dict["workhorse_control"] = Control(hard_limit=hard)
        if hard:
            self.time_limits = hard + CLEANUP_SECONDS, self.time_limits[1]


class _NoProcess:
    """Stands for a pool that has no process to signal."""

    def terminate_job(self, pid: int, signal: Any = None) -> None:
        pass


class _InThisProcess(_Request):
    """Celery reports the end of a task that it terminates or cancels, and then its coroutine is cancelled."""

    def __init_subclass__(cls, **options: Any) -> None:
        # Celery derives the class that it uses from this one, and gives it this method of its own.
        if "on_success" in vars(cls):
            wrap(cls, "on_success", _unless_ended)
        super().__init_subclass__(**options)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.control = self.request_dict["workhorse_control"] = Control(*self._limits())

    def terminate(self, pool: Any, *args: Any, **kwargs: Any) -> None:
        self._report_and_cancel(self._base.terminate, pool, args, kwargs)

    def cancel(self, pool: Any, *args: Any, **kwargs: Any) -> None:
        self._report_and_cancel(self._base.cancel, pool, args, kwargs)

    def _report_and_cancel(self, report: Any, pool: Any, args: Any, kwargs: Any) -> None:
        if not (self.control.call or self._is_awaited):
            report(pool, *args, **kwargs)
            return
        has_started = bool(self.time_start)
        try:
            report(_NoProcess(), *args, **kwargs)
        finally:
            if has_started:
                self.control.end()


def _unless_ended(on_success: Any, request: _InThisProcess, outcome: Any, **options: Any) -> Any:
    if isinstance(outcome, ExceptionInfo) and request.control.is_ended:
        return None
    return on_success(request, outcome, **options)


class _BesideCoroutines(_Request):
    def cancel(self, *args: Any, **kwargs: Any) -> None:
        """A thread cannot be stopped. That error would keep a cold shutdown from the coroutines after it."""
        with contextlib.suppress(NotImplementedError):
            self._base.cancel(*args, **kwargs)
