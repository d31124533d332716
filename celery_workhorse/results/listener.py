"""One listening connection for all the waiters of a process."""

import base64
import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Iterable
from typing import ClassVar

from celery_workhorse.db import results
from celery_workhorse.db.connection import Connection, Queue, wait_for_sockets
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost

# A task id, the number of its store, and its meta if that fitted the notification. None: read again.
# An empty tuple only ends a wait.
Notification = tuple[str, int, bytes | None] | tuple[()] | None
NotificationQueue = Queue[Notification]

# A process that waits now and then does not keep a connection for it.
_IDLE_SECONDS = 60.0
_IDLE_CHECK_SECONDS = 5.0


class Listener:
    _shared: ClassVar[dict[tuple[int, Database], "Listener"]] = {}

    @classmethod
    def of(cls, database: Database) -> "Listener":
        key = (os.getpid(), database)
        return cls._shared.get(key) or cls._shared.setdefault(key, cls(database))

    def __init__(self, database: Database) -> None:
        self._database = database
        self._name = f"workhorse_{uuid.uuid4().hex}"
        self._possible = database.options.notify
        self._listening = False
        self._starting = threading.Lock()
        self._lock = threading.Lock()
        self._mailboxes: dict[str, set[NotificationQueue]] = {}
        self._used_at = time.monotonic()

    def channel(self) -> str | None:
        """The channel that notifies this process of stored results, or None if it cannot listen."""
        with self._starting:
            self._used_at = time.monotonic()
            if self._possible and not self._listening:
                # Such as a role's connection limit: the poll works without it.
                with contextlib.suppress(ConnectionLost):
                    self._start()
            return self._name if self._listening else None

    def subscribe(self, task_ids: Iterable[str], mailbox: NotificationQueue) -> None:
        with self._lock:
            for task_id in task_ids:
                self._mailboxes.setdefault(task_id, set()).add(mailbox)

    def unsubscribe(self, task_ids: Iterable[str], mailbox: NotificationQueue) -> None:
        with self._lock:
            for task_id in task_ids:
                self._mailboxes[task_id].discard(mailbox)
                if not self._mailboxes[task_id]:
                    del self._mailboxes[task_id]

    def withdraw(self, task_ids: Iterable[str]) -> None:
        """Ask for no more notifications of those tasks that nobody in this process still waits for."""
        unwanted = [task_id for task_id in task_ids if task_id not in self._mailboxes]
        if unwanted and self._possible:
            results.unwatch(self._database, unwanted, self._name)

    def _start(self) -> None:
        connection = self._database.connect()
        if not connection.direct:
            self._possible = False
            connection.close()
            return
        results.listen(connection, self._name)
        self._listening = True
        threading.Thread(target=self._run, args=(connection,), name="workhorse-results", daemon=True).start()

    def _run(self, connection: Connection) -> None:
        try:
            while self._mailboxes or time.monotonic() < self._used_at + _IDLE_SECONDS:
                if wait_for_sockets((connection.fd,), (), _IDLE_CHECK_SECONDS):
                    connection.receive()
                    for _channel, payload in connection.notifications():
                        task_id, revision, meta = json.loads(payload)
                        self._tell(task_id, (task_id, revision, meta and base64.b64decode(meta)))
        except ConnectionLost:
            pass
        finally:
            connection.close()
            with self._starting:
                self._listening = False
            with self._lock:
                mailboxes = set().union(*self._mailboxes.values())
            for mailbox in mailboxes:
                mailbox.put(None)

    def _tell(self, task_id: str, news: Notification) -> None:
        with self._lock:
            mailboxes = list(self._mailboxes.get(task_id, ()))
        for mailbox in mailboxes:
            mailbox.put(news)
