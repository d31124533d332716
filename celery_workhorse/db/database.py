"""A process's shared handle on one database: a small pool, and the schema check on first use."""

import atexit
import contextlib
import math
import os
import queue
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from celery_workhorse.db import outages, schema
from celery_workhorse.db.connection import Connection, Queue, Row, new_queue
from celery_workhorse.db.errors import ConnectionLost, ConnectionRefused, LockTimeout, StatementError
from celery_workhorse.db.options import Options
from celery_workhorse.db.url import connection_parameters

# Statements take well under a millisecond, so four connections serve any number of threads.
POOL_SIZE = 4

_CONFLICT_TRIES = 5


class Database:
    """Safe across threads, greenlets and forks. Opens connections only as they are needed."""

    _shared: ClassVar[dict[object, "Database"]] = {}

    # Set in a worker, where a task's outcome and its follow-ups must outlast any outage.
    # Celery would take giving up for the failure of a task that has in fact succeeded.
    waits_out_outages: ClassVar[bool] = False

    def __init__(self, parameters: Mapping[str, str], options: Options) -> None:
        self.parameters = parameters
        self.options = options
        # The app's result backend, or one that has let this process in. Any other URL may just be wrong.
        self.is_own = False
        self._schema_checked = False
        self._encoding: str | None = None
        self._silent_until = 0.0
        self._reset()

    @classmethod
    def at(cls, url: str, options: Options | None = None) -> "Database":
        return cls.shared(connection_parameters(url), options or Options())

    @classmethod
    def shared(cls, parameters: Mapping[str, str], options: Options) -> "Database":
        key = (frozenset(parameters.items()), options)
        return cls._shared.get(key) or cls._shared.setdefault(key, cls(parameters, options))

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._idle: list[Connection] = []
        self._permits: Queue[None] = new_queue()
        for _ in range(POOL_SIZE):
            self._permits.put(None)

    @property
    def outage_seconds(self) -> float:
        """How long to keep trying a write through an outage."""
        return math.inf if self.waits_out_outages else 0.0

    @property
    def result_outage_seconds(self) -> float:
        """How long a wait for a result goes on in an outage: enough for a restart or a failover."""
        return math.inf if self.waits_out_outages else max(60.0, 4 * self.options.lease_seconds)

    @property
    def encoding(self) -> str:
        if self._encoding is None:
            self.check()
        return str(self._encoding)

    def connect(self, deadline: float | None = None, *, check_schema: bool = True) -> Connection:
        """A connection outside the pool, for listening or for long statements. The caller closes it."""
        started, options = time.monotonic(), self.options
        # A shutdown runs about a dozen statements, and must not sit out a timeout for each.
        if started < self._silent_until and outages.is_stopping():
            raise ConnectionLost("PostgreSQL did not answer a moment ago, and the worker is shutting down.")
        try:
            connection = Connection(
                self.parameters, options.schema, deadline or options.deadline_seconds, options.get_password
            )
        except ConnectionLost as error:
            self._silent_until = 2 * time.monotonic() - started
            if isinstance(error, ConnectionRefused):
                error.is_at_own_database = self.is_own
            raise
        self.is_own = True
        self._encoding = connection.encoding
        if check_schema and not self._schema_checked:
            try:
                schema.ensure(connection, install=self.options.auto_migrate)
            except BaseException:
                connection.close()
                raise
            self._schema_checked = True
        return connection

    def _acquire(self) -> Connection:
        return outages.wait_if_in_task(self._try_to_acquire)

    def _try_to_acquire(self) -> Connection:
        if self._pid != os.getpid():
            _inherited.extend(self._idle)
            self._reset()
        try:
            self._permits.get(timeout=2 * self.options.deadline_seconds)
        except queue.Empty:
            raise ConnectionLost(f"All {POOL_SIZE} connections to PostgreSQL stayed busy.") from None
        try:
            while True:
                try:
                    connection = self._idle.pop()
                except IndexError:
                    return self.connect()
                if connection.is_usable():
                    return connection
                connection.close()
        except BaseException:
            self._permits.put(None)
            raise

    def _release(self, connection: Connection) -> None:
        if not connection.is_idle:
            # A time limit can strike between any two lines. The next user would write in this transaction.
            connection.close()
            # What ended one connection has most likely ended the others, maybe in silence.
            self.close()
        elif connection.is_scarce and self.waits_out_outages:
            # The worker's other processes may be waiting for this very slot.
            connection.close()
        else:
            self._idle.append(connection)
        self._permits.put(None)

    def check(self) -> None:
        """Raise unless the server can be reached and its schema is in place."""
        self._release(self._acquire())

    def run(self, sql: str, *params: Any, prepare: bool = False) -> list[Row]:
        """Run one statement in a transaction of its own. A timeout on the server counts as an outage."""
        tries = _CONFLICT_TRIES
        while True:
            connection = self._acquire()
            try:
                return connection.run(sql, *params, prepare=prepare)
            except StatementError as error:
                tries -= 1
                if not (error.is_conflict and tries):
                    raise as_outage(error) from None
            finally:
                self._release(connection)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Use only the yielded connection inside: waiting for a second one could exhaust the pool."""
        connection = self._acquire()
        try:
            with connection.transaction():
                yield connection
        except StatementError as error:
            raise as_outage(error) from None
        finally:
            self._release(connection)

    def close(self) -> None:
        """Close the idle connections. The next statement opens a new one."""
        if self._pid == os.getpid():
            with contextlib.suppress(IndexError):
                while True:
                    self._idle.pop().close()

    @classmethod
    def close_all(cls) -> None:
        for database in list(cls._shared.values()):
            database.close()


def as_outage(error: StatementError) -> Exception:
    kind = LockTimeout if error.sqlstate == "55P03" else ConnectionLost
    return kind(f"PostgreSQL is too busy for a statement: {error}.") if error.is_transient else error


atexit.register(Database.close_all)

# A forked child must never close its parent's connections: that would end the parent's sessions.
_inherited: list[Connection] = []
