"""``aio.get``: awaiting a result."""

import asyncio
import collections
import copy
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from celery import exceptions, states
from celery.result import AsyncResult, ResultSet, assert_will_not_block

from celery_workhorse.db import uncommitted
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.results.shared_watch import SharedWatch
from celery_workhorse.results.waiting import ids_awaited
from celery_workhorse.upstream.results import fulfil, known_meta
from celery_workhorse.upstream.running import running_task

# However short the timeout, the first read gets this long, so that a stored result is returned.
_FIRST_READ_SECONDS = 1.0


async def get(result: Any, *, timeout: float | None = None, propagate: bool = True) -> Any:
    """Wait for a task's result or a group's, and return or raise what ``result.get()`` would.

    Cancelling the wait does not affect the task.

    It waits through an outage, and raises ``ConnectionLost`` if its timeout comes during one, or after four
    leases and at least a minute. ``timeout=0`` returns a result that is stored already. Afterwards,
    ``result.state`` does not block.
    """
    if not isinstance(result, AsyncResult | ResultSet):
        raise TypeError(
            "aio.get takes an AsyncResult or a GroupResult, such as `await aio.enqueue(...)` returns, "
            f"and not a {type(result).__name__}."
        )
    # Celery's flag is for the whole process, and an eager task in another thread also sets it.
    if running_task() is not None:
        assert_will_not_block()
    if transactions := uncommitted.of_caller(whole_thread=False):
        await asyncio.to_thread(uncommitted.refuse_wait, transactions, ids_awaited(result))
    own = list(_tasks_in([result]))
    # As in Celery, the error of an earlier step or of a chord's member is raised ahead of its echo.
    earlier = list(_tasks_in(reversed(list(_parents(result))))) if propagate and own else []
    await _wait(own, earlier, timeout, stop_at_failure=propagate)
    if propagate:
        for task in (*earlier, *own):
            if _has_failed(task):
                _value(task, propagate=True)
    return _value(result, propagate=propagate)


def _tasks_in(results: Iterable[Any]) -> Iterator[Any]:
    for result in results:
        if isinstance(result, ResultSet):
            yield from _tasks_in(result.results)
        elif not result.ignored:
            yield result


def _parents(result: Any) -> Iterator[Any]:
    while (result := result.parent) is not None:
        yield result


def _has_failed(task: Any) -> bool:
    meta = known_meta(task)
    return bool(meta) and meta["status"] in states.PROPAGATE_STATES


def _value(result: Any, *, propagate: bool) -> Any:
    """The outcomes are cached on the results by now, so Celery does not block."""
    if isinstance(result, ResultSet):
        return [_value(member, propagate=propagate) for member in result.results]
    return result.get(propagate=propagate, follow_parents=False, disable_sync_subtasks=False)


async def _wait(own: list[Any], earlier: list[Any], timeout: float | None, *, stop_at_failure: bool) -> None:
    """Returns when each of ``own`` has its outcome, or when a failure has ended the wait."""
    missing = {str(task.id) for task in own if not known_meta(task)}
    if not missing or (stop_at_failure and any(map(_has_failed, (*earlier, *own)))):
        return
    now = asyncio.get_running_loop().time
    give_up_at = math.inf if timeout is None else now() + timeout
    with _Waiter([*earlier, *own]) as waiter:
        while missing:
            task = await waiter.next(give_up_at)
            if task is None:
                raise copy.copy(waiter.watch.outage) or exceptions.TimeoutError("The operation timed out.")
            missing.discard(str(task.id))
            if stop_at_failure and _has_failed(task):
                break
        else:
            return
    if not all(map(known_meta, earlier)):
        # The cause of a failure is stored no later than its echo, but it can be reported after it.
        with _Waiter(earlier) as waiter:
            while await waiter.next(now()) is not None:
                pass


class _Waiter:
    """Brings the outcomes of some tasks from the thread of the shared watch to this event loop."""

    def __init__(self, tasks: Iterable[Any]) -> None:
        self._tasks: dict[str, list[Any]] = {}
        for task in tasks:
            if not known_meta(task):
                self._tasks.setdefault(str(task.id), []).append(task)
        self.task_ids: Collection[str] = self._tasks.keys()
        self.watch = _watch_for([task for same in self._tasks.values() for task in same])
        self._loop = asyncio.get_running_loop()
        self._first_read_by = self._loop.time() + _FIRST_READ_SECONDS
        self._outcomes: collections.deque[tuple[str, dict[str, Any]]] = collections.deque()
        self._error: Exception | None = None
        self._is_read = False
        self._news = asyncio.Event()

    def __enter__(self) -> "_Waiter":
        self.watch.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.watch.remove(self)

    async def next(self, give_up_at: float) -> Any:
        """The next task that has ended, with its outcome cached on it. None if the time is up."""
        while True:
            self._news.clear()
            # Read before the outcomes, because the other thread sets it after them.
            deadline = give_up_at if self._is_read else max(give_up_at, self._first_read_by)
            if self._outcomes:
                task_id, meta = self._outcomes.popleft()
                for task in self._tasks[task_id]:
                    fulfil(task, dict(meta))
                return task
            if self._error is not None:
                raise self._error
            if self._loop.time() >= deadline:
                return None
            timer = None if math.isinf(deadline) else self._loop.call_at(deadline, self._news.set)
            try:
                await self._news.wait()
            finally:
                if timer is not None:
                    timer.cancel()

    def on_stored(self, task_id: str, meta: bytes) -> bool:
        try:
            decoded = self._tasks[task_id][0].backend.decode_result(meta)
        except Exception as error:
            self.on_error(error)
            return True
        if decoded["status"] not in states.READY_STATES:
            return False
        self._outcomes.append((task_id, decoded))
        self._wake()
        return True

    def on_read(self) -> None:
        self._is_read = True
        self._wake()

    def on_error(self, error: Exception) -> None:
        self._error = error
        self._wake()

    def _wake(self) -> None:
        try:
            self._loop.call_soon_threadsafe(self._news.set)
        except RuntimeError:
            # The loop was closed with this wait still pending.
            self.watch.remove(self)


def _watch_for(tasks: list[Any]) -> SharedWatch:
    for task in tasks:
        if not is_our_backend(task.backend):
            raise ConfigurationError(
                f"aio.get needs the workhorse:// result backend, and this result's is "
                f"{type(task.backend).__name__}. Set result_backend, or wait in a thread with "
                "`await asyncio.to_thread(result.get, timeout=...)`."
            )
    databases = {task.backend.database for task in tasks}
    if len(databases) > 1:
        raise ConfigurationError(
            "These results are stored in different databases. Await each of them with its own aio.get."
        )
    return SharedWatch.of(databases.pop())
