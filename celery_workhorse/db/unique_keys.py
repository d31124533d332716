"""The statements for unique and debounced tasks."""

import contextlib
import dataclasses
import time
from datetime import datetime
from typing import Any

from celery_workhorse.db import publishing
from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.connection import Row, Runner
from celery_workhorse.db.database import Database, as_outage
from celery_workhorse.db.errors import ConnectionLost, LockTimeout, StaleSelection, StatementError
from celery_workhorse.db.publishing import LOCK_FOR_REPEATS, Outgoing

# The message property in which a producer passes a ``UniqueCall``.
UNIQUE = "workhorse_unique"

_PUBLISH = """
SELECT copies, holder{} FROM workhorse.publish_unique(
    $1::text, $2::text, $3::smallint, $4::timestamptz, $5::text, $6::text, $7::text, $8::text, $9::bytea,
    $10::text, $11::bigint, $12::text, string_to_array($13::text, ' '),
    $14::float8, $15::timestamptz, $16::float8, $17::boolean)
"""
_PUBLISH_IN_TRANSACTION = _PUBLISH.format("")
_PUBLISH_LOCKED = _PUBLISH.format(", " + LOCK_FOR_REPEATS.format("$6"))


_DEBOUNCE = """
SELECT workhorse.debounce(
    string_to_array($1::text, ' '), $2::text, $3::float8, $4::float8, $5::smallint, $6::timestamptz,
    $7::text, $8::text, $9::bytea, $10::text, $11::boolean, $12::boolean)
"""

_START = "SELECT workhorse.start_unique($1, $2, $3)"
_OPEN_REPEATS = "SELECT workhorse.open_repeats($1, $2)"

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.25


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
    # The answer: the id of the task that holds the key, if that is not a new one.
    holder: str | None = None


def publish(
    runner: Runner, message: Outgoing, call: UniqueCall, *, wake: str | None, selection: int | None = None
) -> int | None:
    """How many queues got the message, or None if it was a repeat."""
    statement = _PUBLISH_LOCKED if isinstance(runner, Database) else _PUBLISH_IN_TRANSACTION
    times = (call.keep_seconds, call.expires_at, call.delay and min(call.delay, call.max_wait or call.delay))
    (row,) = _run(runner, statement, *message, selection, wake, call.keys, *times)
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


def replace(runner: Runner, message: Outgoing, call: UniqueCall, *, wake: bool) -> None:
    content = (message.contract_version, message.envelope, message.body, message.limit_keys)
    times = (call.delay, call.max_wait, message.priority, message.due_at)
    ((is_replaced,),) = _run(runner, _DEBOUNCE, call.keys, message.task_id, *times, *content, wake)
    call.holder = message.task_id if is_replaced else None


def start(runner: Runner, message_id: int) -> None:
    """Free the keys of a task with ``until="started"``, and wait for the transactions of its repeats.

    If new repeats keep coming, the second round frees the keys first, so that those get a task of their own.
    Were that done at once, one long transaction would have each of these tasks wait in a process.
    """
    for anyway in (False, True):
        if _run(runner, _START, message_id, anyway)[0][0]:
            return
        still_open, pause = None, _FIRST_PAUSE_SECONDS
        while still_open := runner.run(_OPEN_REPEATS, message_id, still_open)[0][0]:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _run(runner: Runner, statement: str, *params: Any) -> list[Row]:
    """The statement's last parameter says whether it gives up soon if an open transaction has the key."""
    if not isinstance(runner, Database):
        return runner.run(statement, *params, False)
    try:
        return runner.run(statement, *params, True, prepare=True)
    except LockTimeout:
        pass
    # Outside the pool, which that very transaction may need before it can commit.
    with contextlib.closing(runner.connect()) as connection:
        try:
            return connection.run(statement, *params, False)
        except StatementError as error:
            raise as_outage(error) from None
        except ConnectionLost as error:
            raise ConnectionLost(
                f"Waited for an open transaction that has the same unique key. {error}"
            ) from None


def prune(runner: Runner, batch: int) -> bool:
    """Returns True if more rows are due."""
    return bool(runner.run("SELECT workhorse.prune_unique_keys($1)", batch)[0][0])
