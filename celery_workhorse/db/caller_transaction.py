"""Running statements in a transaction that the application has opened on a connection of its own."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, cast

from celery_workhorse.db import uncommitted
from celery_workhorse.db.connection import Row
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.db.identity import identify, is_same_database
from celery_workhorse.db.sql_files import qualify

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

    @property
    def owner(self) -> uncommitted.Owner | None:
        """None if the transaction is the package's own."""

    def execute(self, statement: bytes, params: Sequence[Any]) -> list[Row]:
        """Run a statement that has ``$n`` placeholders, and keep it out of the application's query log."""


class _TaskConnection(Protocol):
    """What a ``CallerConnection`` also has if a task can give it to ``checkpoint`` or ``finish_on``."""

    @property
    def is_closed(self) -> bool: ...

    def roll_back(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class CallerTransaction:
    """Never repeats a statement, and raises the driver's own errors, which the caller's retry loop knows."""

    caller: CallerConnection
    database: Database

    def run(self, sql: str, *params: Any, prepare: bool = False) -> list[Row]:
        # Whether to prepare is left to the connection, whose owner knows if there is a pooler.
        rows = self.caller.execute(qualify(sql, self.database.options.schema), params)
        if self.database in _checked.get(self.caller.connection, ()):
            self._note_enqueues()
        return rows

    @property
    def is_closed(self) -> bool:
        return cast(_TaskConnection, self.caller).is_closed

    def roll_back(self) -> None:
        cast(_TaskConnection, self.caller).roll_back()

    def _note_enqueues(self) -> None:
        caller = self.caller
        task_ids = uncommitted.take_announced(caller.connection)
        if task_ids and caller.is_in_transaction and (owner := caller.owner):
            ((transaction_id,),) = caller.execute(b"SELECT pg_current_xact_id()::text", ())
            uncommitted.note(caller.connection, self.database, transaction_id, owner, task_ids)


ConnectionSource = Callable[[], CallerConnection | None]

# Set by ``publish_on``.
chosen_source: ContextVar[ConnectionSource | None] = ContextVar("chosen_source", default=None)

# Asked outside any ``publish_on``. The Django app sets it.
default_source: ConnectionSource | None = None

_checked: weakref.WeakKeyDictionary[Any, set[Database]] = weakref.WeakKeyDictionary()

_has_schema: weakref.WeakSet[Database] = weakref.WeakSet()


class OpenBlock(Protocol):
    @property
    def is_out_of_reach(self) -> bool:
        """Whether the context in which it was entered has been left for good, so that nothing can join it."""


# The synchronous ``publish_on`` blocks of this process that have not ended.
open_blocks: weakref.WeakKeyDictionary[OpenBlock, None] = weakref.WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    # A child has none of the other threads, whose blocks would stay open for ever.
    os.register_at_fork(after_in_child=open_blocks.clear)

OUT_OF_REACH = (
    "A `publish_on` block was opened in a context that the code inside it does not run in, so no enqueue can "
    "join its transaction. That happens in a FastAPI dependency that is a plain `def` with `yield`. Open the "
    "block in the endpoint."
)


def caller_connection() -> CallerConnection | None:
    return (chosen_source.get() or outside_blocks)()


def outside_blocks() -> CallerConnection | None:
    caller = default_source() if default_source else None
    # Nothing tells which enqueues such a block was meant for, so all that might be are refused.
    if caller is None and any((block := one()) and block.is_out_of_reach for one in open_blocks.keyrefs()):
        raise ConfigurationError(f"{OUT_OF_REACH} This task was not enqueued.")
    return caller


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
