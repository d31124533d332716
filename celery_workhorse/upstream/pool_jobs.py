"""A task in one of the two pools that have time limits, for a worker that keeps the time itself."""

import functools
import time
from collections.abc import Callable
from typing import Any, Protocol

from billiard.pool import Worker
from billiard.process import current_process
from celery.concurrency import prefork

from celery_workhorse.upstream import pools

# The gevent pool is given this limit, so that it still handles the Timeout which the worker throws.
_NEVER_SECONDS = 10**8

_READ_SECONDS = 0.1


class Job(Protocol):
    @property
    def has_ended(self) -> bool: ...

    def can_be_stopped(self) -> bool:
        """Whether the pool, once it has heard all that it can, knows that the task runs and where."""

    def signal_soft_limit(self) -> None: ...

    def end_at_hard_limit(self, limit: float) -> None: ...

    def note_elapsed(self, seconds: float) -> None: ...


def limits_of(pool: Any, soft: float | None, hard: float | None) -> tuple[float | None, float | None]:
    """The limits that the pool would apply to a task that has these."""
    hard = hard or pool.options.get("timeout")
    if isinstance(pool, prefork.TaskPool):
        return soft or pool.options.get("soft_timeout"), hard
    return None, hard if hasattr(pool, "timeout") and pool.is_green else None


def apply_without_timers(pool: Any, target: Any, **options: Any) -> tuple[Any, Job]:
    """``pool.apply_async``, for a task with limits. Returns what that does, and the job."""
    if isinstance(pool, prefork.TaskPool):
        result = pool.apply_async(target, **options)
        return result, _ChildJob(pool, result)
    job = _GreenletJob(options["timeout_callback"])
    job.greenlet = pool.apply_async(
        target, **{**options, "timeout": _NEVER_SECONDS, "timeout_callback": job.report}
    )
    return job.greenlet, job


class _ChildJob:
    def __init__(self, pool: Any, job: Any) -> None:
        self._pool, self._processes, self._job = pool, pool._pool, job
        job._on_timeout_set = None

    @property
    def has_ended(self) -> bool:
        # A job that no child had taken is dropped from the cache at a reconnect.
        return bool(self._job.ready() or self._job._job not in self._processes._cache)

    def can_be_stopped(self) -> bool:
        pools.read_reports(self._pool, _READ_SECONDS)
        return bool(self._job._accepted) and not self.has_ended

    def signal_soft_limit(self) -> None:
        self._processes.on_soft_timeout(self._job)

    def end_at_hard_limit(self, limit: float) -> None:
        # The pool would report first and kill afterwards, but the task may hold a lock that its ending needs.
        timeouts = self._processes._timeout_handler
        if child := timeouts._process_by_pid(self._job._worker_pid)[0]:
            timeouts._trywaitkill(child)
        self._processes.on_hard_timeout(self._job)

    def note_elapsed(self, seconds: float) -> None:
        """During a shutdown it is the pool that applies the limits, counted from this time."""
        if self._job._accepted:
            self._job._time_accepted = time.monotonic() - seconds


class _GreenletJob:
    greenlet: Any

    def __init__(self, on_timeout: Callable[[bool, float], Any]) -> None:
        self._on_timeout = on_timeout
        self._limit = 0.0

    @property
    def has_ended(self) -> bool:
        return bool(self.greenlet.dead)

    def can_be_stopped(self) -> bool:
        return True

    def signal_soft_limit(self) -> None:
        pass

    def end_at_hard_limit(self, limit: float) -> None:
        from gevent import Timeout

        self._limit = limit
        self.greenlet.kill(Timeout(), block=False)

    def note_elapsed(self, seconds: float) -> None:
        pass

    def report(self, soft: bool, _seconds: float) -> Any:
        return self._on_timeout(soft, self._limit)


def is_child() -> bool:
    return isinstance(getattr(current_process(), "_target", None), Worker)


def before_each_child(pool: Any, prepare: Callable[[], None]) -> None:
    """Have a prefork pool, before it starts, call this in each child. A spawned child gets it pickled."""

    def make(pool_class: Any, *, initializer: Any, **options: Any) -> Any:
        return pool_class(initializer=functools.partial(_initialize, prepare, initializer), **options)

    pool.Pool = functools.partial(make, pool.Pool)


def _initialize(prepare: Callable[[], None], initializer: Any, *arguments: Any) -> None:
    prepare()
    initializer(*arguments)
