"""Waits for results to be stored. It uses notifications, and polls in case one is missed."""

import contextlib
import queue
import time
from collections.abc import Iterable

from celery_workhorse.db import results
from celery_workhorse.db.connection import new_queue
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import StatementError
from celery_workhorse.db.results import Stored
from celery_workhorse.results.listener import Listener, Notification, NotificationQueue

# How long a waiter pauses after it has found the server out of reach.
RETRY_SECONDS = 0.25

# With no notifications the poll starts this fast, and slows down to poll_seconds.
_FIRST_POLL_SECONDS = 0.01

# A poll that is faster than poll_seconds gets this share of the time at most.
_POLL_SHARE = 0.1

# Notifications put the poll off, but for no more than this many of its pauses.
_MOST_SKIPPED_POLLS = 10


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
        self._shortest_pause = _FIRST_POLL_SECONDS
        self._polled_at = time.monotonic()
        self._poll_at = self._polled_at + self._pause
        self._is_notified = False
        self._has_just_read = False

    def __bool__(self) -> bool:
        return bool(self._revisions)

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._revisions

    @property
    def has_read_all(self) -> bool:
        return not self._unread

    def add(self, task_ids: Iterable[str]) -> None:
        """The next read covers these tasks, also those that are watched already."""
        added = set(task_ids)
        new = added.difference(self._revisions)
        self._revisions.update(dict.fromkeys(new, 0))
        self._listener.subscribe(new, self._mailbox)
        self._unread |= added
        if new and not self._is_notified:
            self._pause = self._shortest_pause
            self._poll_at = min(self._poll_at, time.monotonic() + self._pause)

    def wake(self) -> None:
        """Makes ``next`` return. This is the only method that another thread may call."""
        self._mailbox.put(())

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
        # Reads and notifications take turns, so that a steady flow of either does not hold up the other.
        if not self._unread:
            stores = self._hear(min(seconds, self._poll_at - time.monotonic()))
        else:
            stores = self._hear(0) if self._has_just_read else []
        self._has_just_read = False
        if time.monotonic() >= self._poll_at:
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
        if any(heard):
            # While notifications arrive, reading a large group again and again would only cost.
            latest = self._polled_at + _MOST_SKIPPED_POLLS * self._pause
            self._poll_at = min(time.monotonic() + self._pause, latest)
        stores = []
        for news in heard:
            if news is None:
                self._unread.update(self._revisions)
            elif not news:
                continue
            elif news[2] is not None:
                stores.append((news[0], news[1], news[2]))
            elif news[0] in self._revisions:
                self._unread.add(news[0])
        return stores

    def _read(self) -> list[Stored]:
        channel = self._listener.channel()
        started = time.monotonic()
        stores = results.read(
            self._database, list(self._unread), channel=channel, only_ready=self._only_ready
        )
        if len(self._unread) == len(self._revisions):
            longest = self._database.options.poll_seconds
            self._polled_at = time.monotonic()
            spent = self._polled_at - started
            self._shortest_pause = min(longest, max(_FIRST_POLL_SECONDS, spent / _POLL_SHARE))
            self._pause = longest if channel else min(longest, 1.5 * self._pause)
            self._poll_at = self._polled_at + self._pause
            self._is_notified = channel is not None
        self._unread.clear()
        self._has_just_read = True
        return stores

    def refused(self) -> dict[str, StatementError]:
        """After a read has failed, the tasks whose ids are the cause, such as one with a NUL in it."""
        errors = {}
        for task_id in self._unread:
            try:
                results.read(self._database, [task_id], channel=self._listener.channel(), only_ready=True)
            except StatementError as error:
                errors[task_id] = error
        return errors
