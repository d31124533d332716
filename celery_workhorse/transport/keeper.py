"""The thread that renews a process's leases, whatever its tasks and its event loop are doing."""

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


class Keeper:
    """One for each database, with a connection of its own, so that no other work can starve it."""

    _running: ClassVar[dict[tuple[int, Database], "Keeper"]] = {}
    _lock = native("allocate_lock")()

    @classmethod
    def keep(cls, lease: Lease) -> None:
        key = (os.getpid(), lease.database)
        with cls._lock:
            if key in cls._running:
                cls._running[key]._leases.append(lease)
            else:
                cls._running[key] = cls(lease)
                native("start_new_thread")(cls._running[key]._run, ())

    @classmethod
    def _after_fork(cls) -> None:
        cls._lock = native("allocate_lock")()

    def __init__(self, lease: Lease) -> None:
        self._database = lease.database
        self._leases = [lease]
        self._connection: Connection | None = None
        self._reap_from = 0.0

    def _run(self) -> None:
        failing = False
        while leases := self._live_leases():
            try:
                connection = self._connected()
                for lease in leases:
                    lease.maintain(connection, reap=time.monotonic() >= self._reap_from)
            except Exception as error:
                if not failing:
                    logger.warning("Cannot renew the lease; trying until it works: %s", error)
                failing = True
            else:
                failing = False
            time.sleep(_ROUND_SECONDS)
        if self._connection:
            self._connection.close()

    def _live_leases(self) -> list[Lease]:
        with self._lock:
            self._leases = [lease for lease in self._leases if not lease.over]
            if not self._leases:
                del self._running[os.getpid(), self._database]
            return list(self._leases)

    def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = self._database.connect()
        elif not self._connection.is_usable():
            self._connection.close()
            self._connection = self._database.connect()
            # What cut this consumer off may have cut the others off too: give them time to return.
            self._reap_from = time.monotonic() + self._database.options.lease_seconds / 2
        return self._connection


os.register_at_fork(after_in_child=Keeper._after_fork)
