"""The thread that renews a process's leases, whatever its tasks and its event loop are doing."""

import atexit
import logging
import os
import time
from typing import ClassVar

from celery_workhorse.store.connection import Connection
from celery_workhorse.store.database import Database
from celery_workhorse.transport.lease import Lease
from celery_workhorse.upstream.threads import native

logger = logging.getLogger(__name__)

# A round with nothing due runs no query. Two rounds bound the wait of an ack while the loop is busy.
_ROUND_SECONDS = 0.1

# Well inside the half lease that the others wait after an outage, and no flood for a starting server.
_RETRY_SECONDS = 0.25


class LeaseRenewer:
    """One for each database, with a connection of its own, so that no other work can starve it.

    With no lease to keep, the thread parks on a lock. It never ends, and it is parked before the
    process exits: under gevent, a thread that stirs while the interpreter shuts down crashes it.
    """

    _all: ClassVar[dict[Database, "LeaseRenewer"]] = {}
    _lock = native("allocate_lock")()

    @classmethod
    def keep(cls, lease: Lease) -> None:
        with cls._lock:
            renewer = cls._all.get(lease.database) or cls._all.setdefault(lease.database, cls(lease.database))
            renewer._leases.append(lease)
            if renewer._wanted.locked():
                renewer._wanted.release()

    @classmethod
    def _after_fork(cls) -> None:
        # The parent's keepers stay referenced, so that their connections are left alone.
        _inherited.extend(cls._all.values())
        cls._all, cls._lock = {}, native("allocate_lock")()

    @classmethod
    def _park_all(cls) -> None:
        for renewer in list(cls._all.values()):
            with cls._lock:
                renewer._leases = []
            if renewer._working.acquire(timeout=renewer._database.options.deadline_seconds):
                renewer._working.release()

    def __init__(self, database: Database) -> None:
        self._database = database
        self._leases: list[Lease] = []
        self._connection: Connection | None = None
        self._reap_from = 0.0
        self._wanted, self._working = native("allocate_lock")(), native("allocate_lock")()
        self._wanted.acquire()
        native("start_new_thread")(self._run, ())

    def _run(self) -> None:
        while self._wanted.acquire():
            with self._working:
                self._renew_leases()
                if self._connection:
                    self._connection.close()
                    self._connection = None

    def _renew_leases(self) -> None:
        failing = False
        while leases := self._live_leases():
            try:
                connection = self._connected(after_trouble=failing)
                # The newest first: it is the one that claims, whatever trouble an older one is in.
                for lease in reversed(leases):
                    lease.maintain(connection, reap=time.monotonic() >= self._reap_from)
            except Exception as error:
                if not failing:
                    logger.warning("Cannot renew the lease; trying until it works: %s", error)
                failing = True
            else:
                failing = False
            time.sleep(_RETRY_SECONDS if failing else _ROUND_SECONDS)

    def _live_leases(self) -> list[Lease]:
        with self._lock:
            self._leases = [lease for lease in self._leases if not lease.over]
            return list(self._leases)

    def _connected(self, *, after_trouble: bool) -> Connection:
        if self._connection is None:
            self._connection = self._database.connect()
        elif not self._connection.is_usable():
            self._connection.close()
            self._connection, after_trouble = self._database.connect(), True
        if after_trouble:
            # What cut this consumer off may have cut the others off too: give them time to return.
            self._reap_from = time.monotonic() + self._database.options.lease_seconds / 2
        return self._connection


_inherited: list[LeaseRenewer] = []

os.register_at_fork(after_in_child=LeaseRenewer._after_fork)
atexit.register(LeaseRenewer._park_all)
