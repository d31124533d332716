"""Waits for results to be stored. It uses notifications, and polls in case one is missed."""

import contextlib
import queue
import time
from collections.abc import Iterable

from celery_workhorse.backend.listener import Listener, Notification, NotificationQueue
from celery_workhorse.store import results
from celery_workhorse.store.connection import new_queue
from celery_workhorse.store.database import Database
from celery_workhorse.store.results import Stored

# With no notifications the poll starts this fast, and slows down to poll_seconds.
_FIRST_POLL_SECONDS = 0.01


class ResultWatch:
    """Reports each store of the watched tasks once, and never one that is older than the last."""

    def __init__(self, database: Database, *, only_ready: bool) -> None:
        self._database = database
        self._only_ready = only_ready
        self._listener = Listener.of(database)
        self._mailbox: NotificationQueue = new_queue()
        self._revisions: dict[str, int] = {}
        self._digests: dict[str, int] = {}
        self._unread: set[str] = set()
        self._pause = _FIRST_POLL_SECONDS
        self._poll_at = time.monotonic() + self._pause

    def __bool__(self) -> bool:
        return bool(self._revisions)

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._revisions

    def add(self, task_ids: Iterable[str]) -> None:
        new = set(task_ids).difference(self._revisions)
        self._revisions.update(dict.fromkeys(new, 0))
        self._listener.subscribe(new, self._mailbox)
        self._unread |= new

    def discard(self, task_id: str) -> None:
        if self._revisions.pop(task_id, None) is not None:
            self._listener.unsubscribe((task_id,), self._mailbox)
            self._unread.discard(task_id)
            self._digests.pop(task_id, None)

    def close(self) -> None:
        self._listener.unsubscribe(self._revisions, self._mailbox)
        self._revisions = {}

    def next(self, seconds: float) -> list[tuple[str, bytes]]:
        """The (task id, meta) of new stores. Waits for one for ``seconds`` at most."""
        stores = [] if self._unread else self._hear(min(seconds, self._poll_at - time.monotonic()))
        if not stores and time.monotonic() >= self._poll_at:
            self._unread.update(self._revisions)
        if self._unread and not stores:
            stores = self._read()
            # The table has the last word: a failover, an expiry or `forget` can set its count back.
            for task_id, revision, meta in stores:
                if task_id in self and hash(meta) != self._digests.get(task_id):
                    self._revisions[task_id] = revision - 1
        fresh = []
        for task_id, revision, meta in stores:
            if revision > self._revisions.get(task_id, revision):
                self._revisions[task_id], self._digests[task_id] = revision, hash(meta)
                fresh.append((task_id, meta))
        return fresh

    def _hear(self, seconds: float) -> list[Stored]:
        heard: list[Notification] = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._mailbox.get(timeout=max(0, seconds)))
            while True:
                heard.append(self._mailbox.get_nowait())
        if heard:
            # While notifications arrive, reading a large group again and again would only cost.
            self._poll_at = time.monotonic() + self._pause
        stores = []
        for news in heard:
            if news is None:
                self._unread.update(self._revisions)
            elif news[2] is not None:
                stores.append((news[0], news[1], news[2]))
            elif news[0] in self._revisions:
                self._unread.add(news[0])
        return stores

    def _read(self) -> list[Stored]:
        channel = self._listener.channel()
        stores = results.read(
            self._database, list(self._unread), channel=channel, only_ready=self._only_ready
        )
        self._unread.clear()
        longest = self._database.options.poll_seconds
        self._pause = longest if channel else min(longest, 1.5 * self._pause)
        self._poll_at = time.monotonic() + self._pause
        return stores
