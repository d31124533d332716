"""The threads that renew a process's leases and write its overdue endings, whatever its tasks are doing."""

import abc
import atexit
import logging
import os
import time
from typing import ClassVar

from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.other_leases import OtherLeases
from celery_workhorse.db.connection import Connection
from celery_workhorse.db.database import Database
from celery_workhorse.upstream.threads import native

logger = logging.getLogger(__name__)

# A round with nothing due runs no query. Two rounds bound the wait of an ending while the loop is busy.
_ROUND_SECONDS = 0.1

# Well inside the time that the others wait after an outage, and no flood for a starting server.
_RETRY_SECONDS = 0.25

_IDLE_SECONDS = 1.0


def keep(lease: Lease) -> None:
    """Renew the lease, and write its overdue endings, until it ends."""
    LeaseRenewer.add(lease)
    EndingWriter.add(lease)


def is_failing(database: Database) -> bool:
    """Whether the last try to reach the database for a lease has failed."""
    renewer = _LeaseThread._all.get((LeaseRenewer, database))
    return renewer is not None and renewer.failing


class _LeaseThread(abc.ABC):
    """One of each kind for each database, with a connection of its own, so that no other work can starve it.

    With no lease to look after, the thread waits on a lock. It never ends, and it is made to wait before the
    process exits: under gevent, a thread that runs while the interpreter shuts down crashes it.
    """

    duty: ClassVar[str]

    _all: ClassVar[dict[tuple[type, Database], "_LeaseThread"]] = {}
    _lock = native("allocate_lock")()

    @classmethod
    def add(cls, lease: Lease) -> None:
        with cls._lock:
            key = (cls, lease.database)
            thread = cls._all.get(key) or cls._all.setdefault(key, cls(lease.database))
            thread._leases.append(lease)
            if thread._wanted.locked():
                thread._wanted.release()

    @classmethod
    def _after_fork(cls) -> None:
        # The parent's objects stay referenced, so that their connections are left alone.
        _inherited.extend(cls._all.values())
        cls._all, cls._lock = {}, native("allocate_lock")()

    @classmethod
    def _stop_all(cls) -> None:
        threads = list(cls._all.values())
        with cls._lock:
            for thread in threads:
                thread._leases = []
        for thread in threads:
            if thread._working.acquire(timeout=thread._database.options.deadline_seconds):
                thread._working.release()

    def __init__(self, database: Database) -> None:
        self._database = database
        self.failing = False
        self._leases: list[Lease] = []
        self._connection: Connection | None = None
        self._wanted, self._working = native("allocate_lock")(), native("allocate_lock")()
        self._wanted.acquire()
        native("start_new_thread")(self._run, ())

    @abc.abstractmethod
    def _round(self, leases: list[Lease], *, after_trouble: bool) -> None: ...

    def _run(self) -> None:
        while self._wanted.acquire():
            with self._working:
                self._work()
                self._disconnect()

    def _work(self) -> None:
        while leases := self._live_leases():
            try:
                self._round(leases, after_trouble=self.failing)
            except Exception as error:
                if not self.failing:
                    logger.warning("Cannot %s; trying until it works: %s", self.duty, error)
                self.failing = True
            else:
                self.failing = False
            time.sleep(_RETRY_SECONDS if self.failing else _ROUND_SECONDS)
        self.failing = False

    def _live_leases(self) -> list[Lease]:
        with self._lock:
            self._leases = [lease for lease in self._leases if not lease.over]
            return list(self._leases)

    def _connected(self) -> Connection:
        if self._connection is None or not self._connection.is_usable():
            self._disconnect()
            self._connection = self._database.connect()
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class LeaseRenewer(_LeaseThread):
    duty = "renew the lease"

    def __init__(self, database: Database) -> None:
        self._others = OtherLeases()
        super().__init__(database)

    def _round(self, leases: list[Lease], *, after_trouble: bool) -> None:
        before, connection = self._connection, self._connected()
        if after_trouble or before is not connection:
            self._others.forget()
        # The newest first: it is the one that claims, whatever trouble an older one is in.
        for lease in reversed(leases):
            lease.maintain(connection, self._others)


class EndingWriter(_LeaseThread):
    """Apart from the renewer, because these commits wait for the disk, and for a standby that may stall."""

    duty = "write the endings of tasks"

    _used_at = 0.0

    def _round(self, leases: list[Lease], *, after_trouble: bool) -> None:
        for lease in leases:
            # A lease that winds down has no claim loop any more.
            if due := lease.endings.all() if lease.winding_down else lease.endings.overdue():
                lease.write_endings(self._connected(), due)
                self._used_at = time.monotonic()
        if self._connection and (
            self._connection.is_scarce or time.monotonic() > self._used_at + _IDLE_SECONDS
        ):
            self._disconnect()


_inherited: list[_LeaseThread] = []

os.register_at_fork(after_in_child=_LeaseThread._after_fork)
atexit.register(_LeaseThread._stop_all)
