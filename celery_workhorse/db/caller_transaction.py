"""Running statements in a transaction that the application has opened on a connection of its own."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from celery_workhorse.db.connection import Row, qualify
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.identity import identify, is_same_database

# The right is null where the snapshot is older than the schema. The query cannot fail, so a refusal
# leaves the transaction usable.
_RIGHTS = """
SELECT current_user::text,
       (SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'INSERT')
        FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid
        WHERE n.nspname = $1 AND c.relname = 'message')
"""


class CallerConnection(Protocol):
    """The application's connection, on any driver. Two are equal if they stand for the same one."""

    @property
    def connection(self) -> Any:
        """The driver's own object."""

    @property
    def is_in_transaction(self) -> bool:
        """Without autocommit, the next statement begins one."""

    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        """Run a statement that has ``$n`` placeholders, and keep it out of the application's query log."""


@dataclasses.dataclass(frozen=True)
class CallerTransaction:
    """Never repeats a statement, and raises the driver's own errors, which the caller's retry loop knows."""

    caller: CallerConnection
    database: Database

    def run(self, sql: str, *params: Any, prepare: bool = False) -> list[Row]:
        # Whether to prepare is left to the connection, whose owner knows if there is a pooler.
        return self.caller.execute(qualify(sql, self.database.options.schema), params)


ConnectionSource = Callable[[], CallerConnection | None]

# Set by ``publish_on``.
chosen_source: ContextVar[ConnectionSource | None] = ContextVar("chosen_source", default=None)

# Asked outside any ``publish_on``. The Django app sets it.
default_source: ConnectionSource | None = None

_checked: weakref.WeakKeyDictionary[Any, set[Database]] = weakref.WeakKeyDictionary()

_has_schema: weakref.WeakSet[Database] = weakref.WeakSet()


def caller_connection() -> CallerConnection | None:
    source = chosen_source.get() or default_source
    return source() if source else None


def current_transaction(database: Database, *, if_same: bool = False) -> CallerTransaction | None:
    """Equal for the same connection. One to another database raises, or with ``if_same`` gives None."""
    caller = caller_connection()
    if caller is None:
        return None
    if database not in _has_schema:
        # A chord's first statement comes before Kombu connects, which installs or migrates the schema.
        database.check()
        _has_schema.add(database)
    return join(caller, database, if_same=if_same)


def join(caller: CallerConnection, database: Database, *, if_same: bool = False) -> CallerTransaction | None:
    transaction = CallerTransaction(caller, database)
    if database in _checked.get(caller.connection, ()):
        return transaction
    if not is_same_database(database, transaction):
        if if_same:
            return None
        known, callers = identify(database, again=True), identify(transaction)
        same_server = callers.server_started_at == known.server_started_at
        where = "on the same server" if same_server else "on another server"
        raise ConfigurationError(
            f'The transaction is in the database "{callers.name}", but the broker is "{known.name}" {where}, '
            "so no task can be a part of it. Point both at one database, or enqueue outside the "
            "transaction with `publish_on(None)`."
        )
    role, may_enqueue = transaction.run(_RIGHTS, database.options.schema)[0]
    if may_enqueue is False:
        raise ConfigurationError(
            f'The transaction\'s role "{role}" may not enqueue. Grant it USAGE on the schema '
            f'"{database.options.schema}", and SELECT, INSERT and UPDATE on its tables.'
        )
    _checked.setdefault(caller.connection, set()).add(database)
    return transaction
