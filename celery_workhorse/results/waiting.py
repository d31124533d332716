"""The backend's side of ``get``, ``join`` and ``then``."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from celery import exceptions, states
from celery.backends import base
from celery.result import AsyncResult, ResultSet
from kombu.utils.compat import detect_environment

from celery_workhorse.db import endings, results, uncommitted
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused
from celery_workhorse.results.result_watch import RETRY_SECONDS, ResultWatch
from celery_workhorse.upstream.results import fulfil, known_meta

logger = logging.getLogger(__name__)

Meta = dict[str, Any]

# Celery's on_interval reads every unfinished parent, one by one. It gets this share of a wait at most,
# or the waiter of a large chord would keep the server busier than the chord does.
_INTERVAL_SHARE = 0.1

# How soon the greenlet behind `then` takes up a result that was added while it waited.
_TAKE_UP_SECONDS = 0.05


def ids_awaited(result: Any) -> set[str]:
    """The tasks that must end before a result is ready: its own, and the earlier ones of its canvas."""
    found, seen, waiting = set(), set(), [result]
    while waiting:
        one = waiting.pop()
        if one is None or id(one) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, ResultSet):
            waiting += one.results
        else:
            found.add(str(one.id))
        waiting.append(getattr(one, "parent", None))
    return found


def _refuse_uncommitted(result: Any) -> None:
    if transactions := uncommitted.of_caller(whole_thread=True):
        uncommitted.refuse_wait(transactions, ids_awaited(result))


class Waiting(base.Backend):
    database: Database
    supports_native_join = True
    is_async = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._green = detect_environment() != "default"
        self._with_callbacks: dict[str, list[Any]] = {}
        self._newly_added: list[str] = []
        self._running_then_callbacks = False

    def decode_result(self, payload: bytes) -> Meta:
        """An empty one stands for a task that has been erased."""
        if not payload:
            error = exceptions.TaskRevokedError("The task has been erased.")
            return {"status": states.REVOKED, "result": error, "traceback": None, "children": []}
        meta: Meta = super().decode_result(payload)
        return meta

    def wait_for_pending(
        self, result: Any, callback: Any = None, propagate: bool = True, **options: Any
    ) -> Any:
        self._ensure_not_eager()
        _refuse_uncommitted(result)
        self.remove_pending_result(result)
        meta = self.wait_for(result.id, **options)
        fulfil(result, meta)
        if meta["status"] in states.PROPAGATE_STATES and (on_interval := options.get("on_interval")):
            # This is how `get` raises the error of a parent, such as a chord's member, ahead of its echo.
            on_interval()
        return result.maybe_throw(callback=callback, propagate=propagate)

    def _collected_meta(self, task_id: str) -> Meta | None:
        """An errback that Celery calls directly reads its task's result before the ending is written."""
        writes = endings.collected_writes(self.database)
        result = writes.results.get(str(task_id)) if writes else None
        return self.decode_result(result.meta) if result else None

    def wait_for(self, task_id: str, **options: Any) -> Meta:
        if (meta := self._collected_meta(task_id)) and meta["status"] in states.READY_STATES:
            return meta
        ((_, meta),) = self.get_many([task_id], **options)
        return meta

    def iter_native(self, result: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        self._ensure_not_eager()
        _refuse_uncommitted(result)
        waiting: dict[str, list[Any]] = {}
        for member in result.results:
            if isinstance(member, ResultSet):
                yield member.id, member.results
            elif meta := known_meta(member):
                yield member.id, meta
            else:
                waiting.setdefault(member.id, []).append(member)
        for task_id, meta in self.get_many(waiting, **options):
            for member in waiting[task_id]:
                yield task_id, fulfil(member, dict(meta))

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = 0.5,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        **_: Any,
    ) -> Iterator[tuple[str, Meta]]:
        """Yields each result as it becomes ready. An outage only delays it, for ``result_outage_seconds``."""
        # An id may be a UUID or a number. It is stored as text, and yielded as it was given.
        given = {str(task_id): task_id for task_id in task_ids}
        if max_iterations:
            for task_id, _revision, raw in results.read(self.database, list(given), only_ready=True):
                yield given[task_id], self.decode_result(raw)
            return
        interval = interval or 0.5
        heard_at = time.monotonic()
        give_up_at = math.inf if timeout is None else heard_at + timeout
        interval_at = heard_at + interval
        with contextlib.closing(ResultWatch(self.database, only_ready=on_message is None)) as watch:
            watch.add(given)
            while watch:
                try:
                    if on_interval and (called_at := time.monotonic()) >= interval_at:
                        on_interval()
                        spent = time.monotonic() - called_at
                        interval_at = called_at + max(interval, spent / _INTERVAL_SHARE)
                    stores = watch.next(min(interval, give_up_at - time.monotonic()))
                    heard_at = time.monotonic()
                except ConnectionLost as error:
                    if isinstance(error, ConnectionRefused) and not self.database.waits_out_outages:
                        raise
                    if time.monotonic() >= min(give_up_at, heard_at + self.database.result_outage_seconds):
                        raise
                    time.sleep(RETRY_SECONDS)
                    continue
                for task_id, raw in stores:
                    meta = self.decode_result(raw)
                    if on_message:
                        on_message(meta)
                    if meta["status"] in states.READY_STATES and task_id in watch:
                        watch.discard(task_id)
                        yield given[task_id], meta
                if watch and time.monotonic() >= give_up_at:
                    raise exceptions.TimeoutError("The operation timed out.")

    def add_pending_result(self, result: Any, weak: bool = False) -> Any:
        """Under gevent and eventlet, callbacks of ``then`` fire unprompted; elsewhere, when someone waits."""
        if self._green and isinstance(result, AsyncResult) and not (result.ignored or known_meta(result)):
            self._with_callbacks.setdefault(str(result.id), []).append(result)
            self._newly_added.append(str(result.id))
            if not self._running_then_callbacks:
                self._running_then_callbacks = True
                threading.Thread(target=self._run_then_callbacks, daemon=True).start()
        return result

    def remove_pending_result(self, result: Any) -> Any:
        if self._green and (promised := self._with_callbacks.pop(str(result.id), None)):
            others = [other for other in promised if other is not result]
            if others:
                self._with_callbacks[str(result.id)] = others
        return result

    def _run_then_callbacks(self) -> None:
        with contextlib.closing(ResultWatch(self.database, only_ready=True)) as watch:
            while self._with_callbacks:
                added, self._newly_added = self._newly_added, []
                watch.add(task_id for task_id in added if task_id in self._with_callbacks)
                try:
                    for task_id, raw in watch.next(_TAKE_UP_SECONDS):
                        if self.decode_result(raw)["status"] in states.READY_STATES:
                            watch.discard(task_id)
                            for result in self._with_callbacks.pop(task_id, ()):
                                fulfil(result, self.decode_result(raw))
                except ConnectionLost:
                    time.sleep(RETRY_SECONDS)
                except Exception:
                    logger.exception("A result's callback raised.")
            self._running_then_callbacks = False
