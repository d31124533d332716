"""One PostgreSQL connection, driven through libpq without blocking.

psycopg's cursors offer no client-side deadline and cannot hand a statement to someone else's event
loop, so this sends and receives by itself and leaves the conversion of values to psycopg.
"""

import contextlib
import math
import queue
import re
import select
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.sql import Literal

from celery_workhorse.db import login
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.db.sql_files import qualify

Row = tuple[Any, ...]

T = TypeVar("T")


# What passes: connection trouble, a full disk, no memory, too many connections, shutdown,
# a server that has become read-only, and a transaction that was ended for standing idle.
_LOST = ("08", "53100", "53200", "53300", "57P", "25006", "25P03")


_ROLE_OPTION = re.compile(r"(?:^| )-c ?role=((?:\\.|[^ \\])+)")

# The last column is how many more connections this role could open. A pooler keeps its own count.
_GREETING = """
SELECT pg_backend_pid(), current_setting('transaction_isolation') = 'read committed',
    current_setting('transaction_read_only')::boolean, (
    SELECT least(
        nullif(r.rolconnlimit, -1) - count(*) FILTER (WHERE a.usesysid = r.oid),
        nullif(d.datconnlimit, -1) - count(*) FILTER (WHERE a.datid = d.oid),
        current_setting('max_connections')::int - count(*)
            - current_setting('superuser_reserved_connections')::int)
    FROM pg_roles r, pg_database d, pg_stat_get_activity(NULL) a
    WHERE r.rolname = session_user AND d.datname = current_database() AND a.datid IS NOT NULL
    GROUP BY r.rolconnlimit, d.datconnlimit)
"""

# With fewer free slots than this, a worker does not keep an idle connection.
_SPARE_SLOTS = 2

_CANCEL_SECONDS = 1.0

_FORMATS = {bytes: PyFormat.BINARY, **dict.fromkeys((str, int, bool, type(None)), PyFormat.TEXT)}

_OK = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK, pq.ExecStatus.EMPTY_QUERY)


def wait_for_sockets(readers: Sequence[int], writers: Sequence[int], seconds: float) -> list[int]:
    """The descriptors that became ready. Cooperates with gevent and eventlet, which patch ``select``."""
    if not hasattr(select, "poll"):
        readable, writable, _ = select.select(readers, writers, (), seconds)
        return readable + writable
    # poll, where there is one: select fails on descriptors above 1023.
    poller = select.poll()
    for fd in readers:
        poller.register(fd, select.POLLIN)
    for fd in writers:
        poller.register(fd, select.POLLIN | select.POLLOUT)
    return [fd for fd, _ in poller.poll(seconds * 1000)]


class Statement(NamedTuple):
    sql: str
    params: Sequence[Any] = ()


class Runner(Protocol):
    """A pool, a connection, or an adapter over the caller's own connection."""

    def run(self, sql: str, *params: Any, prepare: bool = False) -> list[Row]: ...


class Queue(Protocol[T]):
    def put(self, item: T) -> None: ...

    def get(self, *, timeout: float) -> T: ...

    def get_nowait(self) -> T: ...


def new_queue() -> Queue[Any]:
    """Eventlet leaves the faster ``SimpleQueue`` unpatched, so waiting on one would stop every greenlet."""
    return queue.Queue() if "eventlet" in sys.modules else queue.SimpleQueue()


class Connection:
    """In autocommit, for one user at a time. Closes itself whenever its state is in doubt."""

    def __init__(
        self,
        parameters: Mapping[str, str],
        schema: str,
        deadline: float,
        password: login.PasswordSource | None = None,
    ) -> None:
        self._parameters, self._password = parameters, password
        self.schema = schema
        self.deadline = deadline
        errors = []
        for settings in login.attempts(parameters, deadline, password):
            try:
                self._open(settings)
            except (psycopg.OperationalError, ConnectionLost) as error:
                errors.append(str(error))
                login.note_attempt(settings, has_failed=True)
            else:
                login.note_attempt(settings, has_failed=False)
                return
        raise login.failure(errors)

    def _open(self, settings: dict[str, Any]) -> None:
        # A pooler refuses or drops a role among the options, so it is set by a statement.
        role = _ROLE_OPTION.search(settings.get("options", ""))
        if role and (options := _ROLE_OPTION.sub("", settings.pop("options")).strip()):
            settings["options"] = options
        self._owner = psycopg.connect(autocommit=True, **settings)
        self._pg = self._owner.pgconn
        self._values = Transformer(self._owner)
        self._prepared: dict[bytes, bytes] = {}
        self._results: list[pq.abc.PGresult] = []
        self.closed = False
        # A pooler invents the process id that it greets with. Behind one, nothing may rely on the
        # session: no prepared statements, no settings, no LISTEN.
        self.direct = False
        # What each transaction behind a pooler begins with.
        self._prelude: list[bytes] = []
        server_encoding = self._pg.parameter_status(b"server_encoding") or b"UTF8"
        # The Python codec of what the database can store. Every encoding holds ASCII.
        self.encoding = "utf-8" if server_encoding == b"UTF8" else "ascii"
        backend_pid, is_read_committed, is_read_only, free_slots = self.run(_GREETING)[0]
        if is_read_only and login.wants_writes(self._parameters):
            where = self._owner.info.host
            self.close()
            raise ConnectionLost(f'the server at "{where}" is read-only')
        self.direct = backend_pid == self._pg.backend_pid
        self.is_scarce = self.direct and free_slots < _SPARE_SLOTS
        self._configure(role and re.sub(r"\\(.)", r"\1", role[1]), is_read_committed=is_read_committed)

    @property
    def fd(self) -> int:
        """Never keep it past a failure: the number of a closed socket goes to whatever is opened next."""
        try:
            return self._pg.socket
        except psycopg.OperationalError as error:
            self._abandon(error)
            raise

    def another(self) -> "Connection":
        return Connection(self._parameters, self.schema, self.deadline, self._password)

    def _configure(self, role: str | None, *, is_read_committed: bool) -> None:
        if not self.direct:
            if not is_read_committed:
                self._prelude.append(b"SET transaction_isolation = 'read committed'")
            if role:
                self._prelude.append(
                    b"SELECT set_config('role', %s, true)" % Literal(role).as_bytes(self._owner)
                )
            return
        # With the timeout, a client that stops reading a large reply does not keep its row locks.
        self.run_script(
            "SET default_transaction_isolation = 'read committed'; "
            f"SET tcp_user_timeout = {min(math.ceil(4000 * self.deadline), 2**31 - 1)}"
        )
        if role:
            self.run("SELECT set_config('role', $1, false)", role)

    def run(self, sql: str, *params: Any, prepare: bool = False) -> list[Row]:
        """Run one statement. Use ``prepare`` only where the plan does not depend on a table's size."""
        self.send([Statement(sql, params)], prepare=prepare)
        return self.wait()[-1]

    def run_script(self, sql: str) -> None:
        self._guarded(self._pg.send_query, qualify(sql, self.schema))
        self.wait()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.run("BEGIN" if self._prelude else "BEGIN ISOLATION LEVEL READ COMMITTED")
        try:
            yield
        except BaseException:
            if not self.closed:
                with contextlib.suppress(ConnectionLost):
                    self.run("ROLLBACK")
            raise
        self.run("COMMIT")

    @contextlib.contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """A longer deadline, for statements whose work grows with a table."""
        usual, self.deadline = self.deadline, seconds
        try:
            yield
        finally:
            self.deadline = usual

    def send(self, statements: Sequence[Statement], *, prepare: bool = False) -> None:
        """Start statements, as one transaction and one round trip.

        ``receive`` or ``wait`` gives their rows.
        """
        sends = [self._bind(statement, prepare=prepare and self.direct) for statement in statements]
        if self._prelude and self.is_idle:
            # After a BEGIN among the statements, the transaction goes on with these settings.
            sends = [*((self._pg.send_query_params, command, None) for command in self._prelude), *sends]
        if len(sends) == 1:
            self._guarded(*sends[0])
        else:
            self._guarded(self._send_pipeline, sends)

    def _bind(self, statement: Statement, *, prepare: bool) -> tuple[Any, ...]:
        """The function of libpq that sends it, and that function's arguments."""
        command, params = qualify(statement.sql, self.schema), statement.params
        try:
            # No types are declared: the server infers them, so one prepared statement fits all values.
            values = self._values.dump_sequence(params, [_FORMATS.get(type(p)) or _format(p) for p in params])
        except (psycopg.DataError, UnicodeEncodeError) as error:
            cause = error.reason if isinstance(error, UnicodeEncodeError) else error
            raise StatementError(f"A name or an id cannot be stored as text: {cause}") from None
        formats = self._values.formats
        if not prepare:
            return self._pg.send_query_params, command, values, None, formats, pq.Format.BINARY
        name = self._prepared.get(command)
        if name is None:
            name = b"w%d" % len(self._prepared)
            self._guarded(self._pg.send_prepare, name, command)
            self.wait()
            self._prepared[command] = name
        return self._pg.send_query_prepared, name, values, formats, pq.Format.BINARY

    def _send_pipeline(self, sends: Sequence[tuple[Any, ...]]) -> None:
        self._pg.enter_pipeline_mode()
        for send, *arguments in sends:
            send(*arguments)
        self._pg.pipeline_sync()

    def _guarded(self, send: Any, *args: Any) -> None:
        try:
            send(*args)
            while self._pg.flush():
                self._await_socket(write=True)
                self._pg.consume_input()
        except BaseException as error:
            self._abandon(error)
            raise

    def receive(self) -> list[list[Row]] | None:
        """The rows of each statement in flight, or None while they have not all arrived."""
        pg = self._pg
        try:
            pg.consume_input()
            # An older libpq can leave the end of a TLS record inside OpenSSL, where no poll sees it.
            if pg.ssl_in_use and not wait_for_sockets((self.fd,), (), 0):
                pg.consume_input()
            while True:
                if pg.is_busy():
                    return None
                result = pg.get_result()
                if result is None:
                    if pg.pipeline_status:
                        continue
                    break
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    pg.exit_pipeline_mode()
                    break
                self._results.append(result)
        except BaseException as error:
            self._abandon(error)
            raise
        results, self._results = self._results, []
        return [self._rows(result) for result in results]

    def wait(self) -> list[list[Row]]:
        while True:
            try:
                self._await_socket()
            except BaseException:
                # Such as a task's time limit: the reply would reach the connection's next user.
                self.close()
                raise
            if (replies := self.receive()) is not None:
                return replies

    def _await_socket(self, *, write: bool = False) -> None:
        readers, writers = ((), (self.fd,)) if write else ((self.fd,), ())
        # Twice: when a greenlet has kept the process busy, the timer can fire ahead of a waiting reply.
        if not (wait_for_sockets(readers, writers, self.deadline) or wait_for_sockets(readers, writers, 0)):
            raise self.timed_out()

    def timed_out(self) -> ConnectionLost:
        """Cancels the statement, which would otherwise keep its locks and take effect at any later time."""
        # An older libpq can cancel only by blocking, for minutes if the server is out of reach.
        if not self.closed and psycopg.capabilities.has_cancel_safe():
            with contextlib.suppress(psycopg.Error):
                self._owner.cancel_safe(timeout=_CANCEL_SECONDS)
        return ConnectionLost(f"PostgreSQL did not answer within the deadline of {self.deadline:g} s.")

    def _rows(self, result: pq.abc.PGresult) -> list[Row]:
        if result.status in _OK:
            if not result.ntuples:
                return []
            self._values.set_pgresult(result)
            rows: list[Row] = self._values.load_rows(0, result.ntuples, tuple)
            self._values.set_pgresult(None)
            return rows
        sqlstate = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"08006").decode()
        # The primary message alone: the detail can quote a row.
        text = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        message = text.decode(errors="replace").strip()
        if sqlstate.startswith(_LOST) or self._pg.status != pq.ConnStatus.OK:
            self.close()
            raise ConnectionLost(f"The connection to PostgreSQL was lost: {message}")
        raise StatementError(message, sqlstate)

    def notifications(self) -> Iterator[tuple[str, str]]:
        """The (channel, payload) pairs that earlier reads took in."""
        while not self.closed and (note := self._pg.notifies()):
            yield note.relname.decode(), note.extra.decode()

    @property
    def is_idle(self) -> bool:
        """Open, with no statement in flight and no transaction."""
        return not self.closed and self._pg.transaction_status == pq.TransactionStatus.IDLE

    def is_usable(self) -> bool:
        """Data on an idle connection means that the server is closing it."""
        return not self.closed and not wait_for_sockets((self.fd,), (), 0)

    def _abandon(self, error: BaseException) -> None:
        self.close()
        if isinstance(error, psycopg.OperationalError):
            raise ConnectionLost(f"The connection to PostgreSQL was lost: {error}".strip()) from None

    def close(self) -> None:
        self.closed = True
        self._owner.close()


def _format(value: Any) -> PyFormat:
    return PyFormat.BINARY if type(value) is list and value and type(value[0]) is bytes else PyFormat.TEXT
