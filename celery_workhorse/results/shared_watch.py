"""One thread that waits for results on behalf of any number of waiters, which then need no thread."""

import collections
import contextlib
import copy
import os
import threading
import time
from collections.abc import Collection, Iterable
from typing import ClassVar, Protocol

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused, StatementError
from celery_workhorse.results.listener import Listener
from celery_workhorse.results.result_watch import RETRY_SECONDS, ResultWatch


class Waiter(Protocol):
    """Its methods are called in the watch's thread. They must neither block nor raise."""

    task_ids: Collection[str]

    def on_stored(self, task_id: str, meta: bytes) -> bool:
        """Returns whether that was the task's final state."""

    def on_read(self) -> None:
        """All that had been stored when the wait began has been reported."""

    def on_error(self, error: Exception) -> None: ...


class SharedWatch:
    """Any thread may call ``add`` and ``remove``, which never block. The thread ends with the last waiter."""

    _shared: ClassVar[dict[tuple[int, Database], "SharedWatch"]] = {}

    @classmethod
    def of(cls, database: Database) -> "SharedWatch":
        key = (os.getpid(), database)
        return cls._shared.get(key) or cls._shared.setdefault(key, cls(database))

    def __init__(self, database: Database) -> None:
        # Why the last try to read has failed, for as long as the server is out of reach.
        self.outage: ConnectionLost | None = None
        self._database = database
        self._lock = threading.Lock()
        self._watch: ResultWatch | None = None
        # Each waiter that has come (True) or gone (False) since the thread last looked.
        self._changes: collections.deque[tuple[Waiter, bool]] = collections.deque()
        # Only the thread uses the rest.
        self._by_task: dict[str, set[Waiter]] = {}
        self._added_at: dict[Waiter, float] = {}
        self._unread: set[Waiter] = set()
        self._abandoned: set[str] = set()

    def add(self, waiter: Waiter) -> None:
        with self._lock:
            if self._watch is None:
                watch = ResultWatch(self._database, only_ready=True)
                threading.Thread(
                    target=self._run, args=(watch,), name="workhorse-waiters", daemon=True
                ).start()
                self._watch = watch
            self._changes.append((waiter, True))
            self._watch.wake()

    def remove(self, waiter: Waiter) -> None:
        """It takes no lock, because the garbage collector can end a coroutine in any thread."""
        if (watch := self._watch) is not None:
            self._changes.append((waiter, False))
            watch.wake()

    def _run(self, watch: ResultWatch) -> None:
        heard_at = time.monotonic()
        while True:
            self._apply_changes(watch)
            self._withdraw_abandoned()
            with self._lock:
                if not (watch or self._changes):
                    self._watch = self.outage = None
                    self._added_at.clear()
                    return
            try:
                self._report(watch)
                heard_at, self.outage = time.monotonic(), None
            except ConnectionLost as error:
                if isinstance(error, ConnectionRefused) and not self._database.waits_out_outages:
                    self._fail(watch, self._added_at, error)
                    continue
                self.outage = error
                limit = time.monotonic() - self._database.result_outage_seconds
                overdue = [one for one, since in self._added_at.items() if max(since, heard_at) <= limit]
                self._fail(watch, overdue, error)
                time.sleep(RETRY_SECONDS)
            except Exception as error:
                self._fail(watch, self._added_at, error)

    def _apply_changes(self, watch: ResultWatch) -> None:
        for _ in range(len(self._changes)):
            waiter, has_come = self._changes.popleft()
            if has_come:
                self._added_at[waiter] = time.monotonic()
                self._unread.add(waiter)
                watch.add(waiter.task_ids)
                for task_id in waiter.task_ids:
                    self._by_task.setdefault(task_id, set()).add(waiter)
            else:
                self._abandoned.update(self._forget(watch, waiter))

    def _withdraw_abandoned(self) -> None:
        abandoned, self._abandoned = self._abandoned, set()
        if abandoned and self.outage is None:
            # If this fails, the rows that record the wait still expire.
            with contextlib.suppress(WorkhorseError):
                Listener.of(self._database).withdraw(abandoned)

    def _report(self, watch: ResultWatch) -> None:
        try:
            stores = watch.next(self._database.options.poll_seconds) if watch else []
        except StatementError:
            # One waiter's id must not fail the others.
            if not (refused := watch.refused()):
                raise
            for task_id, error in refused.items():
                self._fail(watch, self._by_task.get(task_id, ()), error)
            return
        for task_id, meta in stores:
            for waiter in list(self._by_task.get(task_id, ())):
                if waiter.on_stored(task_id, meta):
                    self._release(watch, task_id, waiter)
        if watch.has_read_all:
            while self._unread:
                self._unread.pop().on_read()

    def _fail(self, watch: ResultWatch, waiters: Iterable[Waiter], error: Exception) -> None:
        for waiter in list(waiters):
            self._forget(watch, waiter)
            # A copy, because each raise adds to an error's traceback.
            waiter.on_error(copy.copy(error) if isinstance(error, WorkhorseError) else error)

    def _forget(self, watch: ResultWatch, waiter: Waiter) -> list[str]:
        """Returns the unfinished tasks that only this waiter was waiting for."""
        self._added_at.pop(waiter, None)
        self._unread.discard(waiter)
        return [task_id for task_id in waiter.task_ids if self._release(watch, task_id, waiter)]

    def _release(self, watch: ResultWatch, task_id: str, waiter: Waiter) -> bool:
        waiters = self._by_task.get(task_id)
        if waiters is None:
            return False
        waiters.discard(waiter)
        if not waiters:
            del self._by_task[task_id]
            watch.discard(task_id)
        return not waiters
