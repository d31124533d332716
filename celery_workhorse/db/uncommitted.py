"""The tasks that this process has enqueued in the application's transactions, which may still be open.

An application commits without telling us, so only the server knows. It is asked on our own connection,
because a pool may have given the application's to someone else.
"""

import asyncio
import dataclasses
import sys
import threading
import time
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

from psycopg.pq import TransactionStatus

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError, ConnectionLost, StatementError

_HAS_STATUS = "SELECT FROM unnest($1::text[]) id WHERE pg_xact_status(id::xid8) = $2"

# A transaction holds a lock on its own id, and a write's lock on each table that it has changed.
_HOLDS_ONLY_ENQUEUES = """
WITH held AS MATERIALIZED (SELECT * FROM pg_locks)
SELECT FROM held own
WHERE own.transactionid = $1::text::xid8::xid AND own.mode = 'ExclusiveLock' AND NOT EXISTS (
    SELECT FROM held other
    WHERE other.virtualtransaction = own.virtualtransaction AND other.locktype = 'relation'
      AND other.mode NOT IN ('AccessShareLock', 'RowShareLock') AND other.relation NOT IN (
          SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
          WHERE n.nspname IN ($2, 'pg_toast')))
"""


class Owner(NamedTuple):
    """The code that is to commit a transaction."""

    thread_or_greenlet: object
    asyncio_task: object

    @staticmethod
    def current() -> "Owner":
        greenlet = sys.modules.get("greenlet")
        running = greenlet.getcurrent() if greenlet else None
        # A thread's main greenlet counts as the thread, since greenlet may be imported in mid-block.
        thread = threading.current_thread() if running is None or running.parent is None else running
        try:
            return Owner(thread, asyncio.current_task())
        except RuntimeError:
            return Owner(thread, None)


@dataclasses.dataclass
class Enqueues:
    """Those of one transaction."""

    database: Database
    transaction_id: str
    owner: Owner
    task_ids: set[str] = dataclasses.field(default_factory=set)
    # By ``time.perf_counter``.
    last_at: float = 0.0


# Both by the driver's connection: the tasks that its next statement writes, and its last transaction.
_announced: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_last: weakref.WeakKeyDictionary[Any, Enqueues] = weakref.WeakKeyDictionary()


def announce(connection: Any, task_id: str) -> None:
    _announced.setdefault(connection, []).append(task_id)


def take_announced(connection: Any) -> list[str]:
    return _announced.pop(connection, [])


def note(connection: Any, database: Database, transaction_id: str, owner: Owner, task_ids: list[str]) -> None:
    enqueues = _last.get(connection)
    if enqueues is None or enqueues.transaction_id != transaction_id:
        enqueues = _last[connection] = Enqueues(database, transaction_id, owner)
    enqueues.task_ids.update(task_ids)
    enqueues.last_at = time.perf_counter()


def last_on(connection: Any) -> Enqueues | None:
    return _last.get(connection)


def has_begun(connection: Any) -> bool:
    """Whether a connection of psycopg, psycopg2 or asyncpg is in a transaction that can still commit."""
    if hasattr(connection, "is_in_transaction"):
        return not connection.is_closed() and bool(connection.is_in_transaction())
    busy = (TransactionStatus.INTRANS, TransactionStatus.ACTIVE)
    return not connection.closed and connection.info.transaction_status in busy


def has_any_committed(runner: Runner, transaction_ids: list[str]) -> bool:
    return bool(runner.run(_HAS_STATUS, transaction_ids, "committed"))


def is_open_with_nothing_else(enqueues: Enqueues) -> bool:
    database = enqueues.database
    return bool(database.run(_HOLDS_ONLY_ENQUEUES, enqueues.transaction_id, database.options.schema))


def of_caller(*, whole_thread: bool) -> list[Enqueues]:
    """Those that may be open, and that cannot commit while this asyncio task, or the whole thread, waits."""
    found, caller = [], Owner.current()
    # Unlike iterating, this is safe while other threads enqueue.
    for reference in _last.keyrefs():
        if (connection := reference()) is not None and (enqueues := _last.get(connection)):
            owner = enqueues.owner
            is_same_thread = owner.thread_or_greenlet is caller.thread_or_greenlet
            if (is_same_thread if whole_thread else owner == caller) and has_begun(connection):
                found.append(enqueues)
    return found


def refuse_wait(candidates: list[Enqueues], task_ids: Collection[str]) -> None:
    """Raises if one of the tasks is in one of these transactions, and that is still open."""
    for enqueues in candidates:
        if held := enqueues.task_ids.intersection(task_ids):
            try:
                is_open = enqueues.database.run(_HAS_STATUS, [enqueues.transaction_id], "in progress")
            except (ConnectionLost, StatementError):
                # The wait itself bears an outage. After a failover, the server may not know the id.
                return
            if is_open:
                raise ConfigurationError(
                    f"The task {min(held)} was enqueued in a transaction that is still open here, so no "
                    "worker can see it and this wait would never end. Commit first, or enqueue outside the "
                    "transaction with `publish_on(None)`."
                )
