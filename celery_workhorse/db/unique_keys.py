"""The statements for unique and debounced tasks."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from celery_workhorse.db import outages, publishing
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.connection import Connection, Row, Runner
from celery_workhorse.db.database import Database, as_outage
from celery_workhorse.db.errors import ConnectionLost, LockTimeout, StaleSelection, StatementError
from celery_workhorse.db.publishing import LOCK_FOR_REPEATS, Outgoing

T = TypeVar("T")

# The message property in which a producer passes a ``UniqueCall``.
UNIQUE = "workhorse_unique"

_PUBLISH = """
SELECT copies, holder{} FROM workhorse.publish_unique(
    $1::text, $2::text, $3::smallint, $4::timestamptz, $5::text, $6::text, $7::text, $8::text, $9::bytea,
    $10::text, $11::text::text[], $12::bigint, $13::text, string_to_array($14::text, ' '),
    $15::float8, $16::timestamptz, $17::float8, $18::text, $19::boolean, $20::boolean)
"""
_PUBLISH_IN_TRANSACTION = _PUBLISH.format("")
_PUBLISH_LOCKED = _PUBLISH.format(", " + LOCK_FOR_REPEATS.format("$6"))


_DEBOUNCE = """
SELECT workhorse.debounce(
    string_to_array($1::text, ' '), $2::text, $3::float8, $4::float8, $5::smallint, $6::timestamptz,
    $7::text, $8::text, $9::bytea, $10::text, $11::text::text[], $12::boolean, $13::boolean)
"""

_TAKE_IN_ORDER = """
SELECT count(workhorse.take_keys(ARRAY[key], '', NULL, NULL, false, NULL, false))
FROM unnest(string_to_array($1::text, ' ')) key
"""


@dataclasses.dataclass(slots=True)
class UniqueCall:
    """What a call asks of the broker, and the broker's answer."""

    # Sorted, with spaces between them. There are several if the app has several encryption keys.
    keys: str
    keep_seconds: float | None = None
    expires_at: datetime | None = None
    # Both are set only for a debounced task.
    delay: float | None = None
    max_wait: float | None = None
    # Whether the message is to take the place of the waiting one that has its id.
    replaces: bool = False
    # The id of the task that makes the call. If that holds the key, the call is its next run.
    sender: str | None = None
    # Whether a batch may hold the message back. The answer is then there once that has been written.
    may_join_batch: bool = False
    has_joined_batch: bool = False
    # The answer: the id of the task that holds the key, if that is not a new one.
    holder: str | None = None


def publish(
    runner: Runner, message: Outgoing, call: UniqueCall, *, wake: str | None, selection: int | None = None
) -> int | None:
    """How many queues got the message, or None if it was a repeat."""
    statement = _PUBLISH_LOCKED if isinstance(runner, Database) else _PUBLISH_IN_TRANSACTION
    times = (call.keep_seconds, call.expires_at, call.delay and min(call.delay, call.max_wait or call.delay))
    caller = (call.sender, isinstance(runner, CallerTransaction))
    (row,) = _run(runner, statement, *message, selection, wake, call.keys, *times, *caller)
    copies: int | None = row[0]
    call.holder = row[1]
    if copies == -1:
        raise StaleSelection(f"The selected contract version of {message.task} has changed.")
    return copies


def publish_in_transaction(
    transaction: CallerTransaction,
    message: Outgoing,
    call: UniqueCall,
    *,
    wake: str | None,
    selection: int | None,
) -> int | None:
    """It reads the policy and the route outside the caller's snapshot, which may be older than they are."""
    if selection is not None:
        publishing.check_selection(transaction.database, message.task, selection)
    first, *others = publishing.routed(transaction.database, [message])[0]
    copies = publish(transaction, first, call, wake=wake)
    return copies + sum(publishing.publish_many(transaction, others, wake=wake)) if copies else copies


def publish_many(
    runner: Runner, messages: Sequence[Outgoing], calls: Mapping[int, UniqueCall], *, wake: str | None
) -> list[int | None]:
    """In one transaction. ``calls`` has those of the messages that are unique, by their places."""
    if calls:
        # Two groups that took their keys in the order of their members could deadlock.
        runner.run(
            _TAKE_IN_ORDER, " ".join(sorted({key for call in calls.values() for key in call.keys.split()}))
        )
    copies: list[int | None] = []
    for is_unique, run in itertools.groupby(range(len(messages)), calls.__contains__):
        if isinstance(runner, CallerTransaction):
            copies += (
                [
                    publish_in_transaction(runner, messages[n], calls[n], wake=wake, selection=None)
                    for n in run
                ]
                if is_unique
                else publishing.publish_in_transaction(runner, [messages[n] for n in run], wake=wake)
            )
        elif is_unique:
            copies += [publish(runner, messages[n], calls[n], wake=wake) for n in run]
        else:
            copies += publishing.publish_many(runner, [messages[n] for n in run], wake=wake)
    return copies


def in_own_transaction(database: Database, write: Callable[[Runner], T]) -> T:
    """For a write that may have to wait for an open transaction that has one of its keys."""
    with contextlib.suppress(LockTimeout), database.transaction() as connection:
        connection.run("SELECT set_config('lock_timeout', '200ms', true)")
        return write(connection)

    def write_in_transaction(connection: Connection) -> T:
        with connection.transaction():
            return write(connection)

    return _outside_pool(database, write_in_transaction)


def replace(runner: Runner, message: Outgoing, call: UniqueCall, *, wake: bool) -> None:
    content = (message.contract_version, message.envelope, message.body, message.limit_keys, message.tags)
    times = (call.delay, call.max_wait, message.priority, message.due_at)
    ((is_replaced,),) = _run(runner, _DEBOUNCE, call.keys, message.task_id, *times, *content, wake)
    call.holder = message.task_id if is_replaced else None


def _run(runner: Runner, statement: str, *params: Any) -> list[Row]:
    """The statement's last parameter says whether it gives up soon if an open transaction has the key."""
    if not isinstance(runner, Database):
        return runner.run(statement, *params, False)
    with contextlib.suppress(LockTimeout):
        return runner.run(statement, *params, True, prepare=True)
    return _outside_pool(runner, lambda connection: connection.run(statement, *params, False))


def _outside_pool(database: Database, write: Callable[[Connection], T]) -> T:
    """The transaction that is waited for may need the pool before it can commit."""
    with contextlib.closing(database.connect()) as connection:
        try:
            written: T = outages.wait_for_transaction.get()(lambda: write(connection))
            return written
        except StatementError as error:
            raise as_outage(error) from None
        except ConnectionLost as error:
            raise ConnectionLost(
                f"Waited for an open transaction that has the same unique key. {error}"
            ) from None


def prune(runner: Runner, batch: int) -> bool:
    """Returns True if more rows are due."""
    return bool(runner.run("SELECT workhorse.prune_unique_keys($1)", batch)[0][0])
