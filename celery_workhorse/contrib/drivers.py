"""Running the package's statements on the application's synchronous connection: psycopg 3 or psycopg2."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer

from celery_workhorse.db.caller_transaction import CallerConnection
from celery_workhorse.db.connection import Row
from celery_workhorse.db.uncommitted import Owner

# Lets the application's framework see a statement fail.
Guard = Callable[[], contextlib.AbstractContextManager[object]]

_PLACEHOLDER = re.compile(rb"\$(\d+)")


def on_driver(connection: Any, guard: Guard = contextlib.nullcontext) -> CallerConnection:
    """``connection`` is psycopg's or psycopg2's."""
    kind = _Psycopg if isinstance(connection, psycopg.Connection) else _Psycopg2
    return kind(connection, guard)


def is_in_transaction(connection: Any) -> bool:
    """psycopg's connections and psycopg2's give libpq's status in the same way."""
    status = connection.info.transaction_status
    return not connection.autocommit or status != psycopg.pq.TransactionStatus.IDLE


def rows_of(result: psycopg.pq.abc.PGresult | None) -> list[Row]:
    """Reads a result of psycopg's without the application's own loaders and row factory."""
    if result is None or not result.ntuples:
        return []
    values = Transformer()
    values.set_pgresult(result)
    return values.load_rows(0, result.ntuples, tuple)


@dataclasses.dataclass(frozen=True)
class _Connection:
    connection: Any
    guard: Guard = dataclasses.field(compare=False)

    @property
    def is_in_transaction(self) -> bool:
        return is_in_transaction(self.connection)

    @property
    def owner(self) -> Owner:
        return Owner.current()

    @property
    def is_closed(self) -> bool:
        return bool(self.connection.closed)

    def roll_back(self) -> None:
        self.connection.rollback()


class _Psycopg(_Connection):
    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        connection = self.connection
        # Not connection.cursor(): query logs and tracers hook in there, and would record the payload.
        with self.guard(), psycopg.RawCursor(connection) as cursor:
            cursor.execute(statement, params, binary=True)
            if connection.pgconn.pipeline_status:
                with connection.pipeline() as pipeline:
                    pipeline.sync()
            return rows_of(cursor.pgresult)


class _Psycopg2(_Connection):
    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        template = _PLACEHOLDER.sub(rb"%(\1)s", statement.replace(b"%", b"%%"))
        values = {str(number): _as_text(value) for number, value in enumerate(params, 1)}
        # The plain cursor class: the application's own may log the payload, or return dictionaries.
        plain = sys.modules["psycopg2.extensions"].cursor
        with self.guard(), self.connection.cursor(cursor_factory=plain) as cursor:
            cursor.execute(template, values)
            rows = () if cursor.description is None else cursor.fetchall()
        return [tuple(bytes(value) if type(value) is memoryview else value for value in row) for row in rows]


def _as_text(value: Any) -> str | None:
    """The server infers the type of a quoted value, as it does for a parameter.

    psycopg2 would write 5 as an integer and [None] as an array of text, which fit no other type.
    """
    if value is None:
        return None
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if isinstance(value, list):
        return "{" + ",".join(map(_as_element, value)) + "}"
    return str(value)


def _as_element(value: Any) -> str:
    text = _as_text(value)
    return "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
