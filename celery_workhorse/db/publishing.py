"""The statements that write messages: one at a time, many at once, or in the caller's transaction."""

import itertools
import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.caller_transaction import CallerTransaction
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import StaleSelection

# The message property in which a producer states the policy revision that it chose a version from.
SELECTION = "workhorse_selection"

# The message property in which a producer names a task of protocol 1, whose body may be pickled.
TASK_FIELDS = "workhorse_task_fields"

# The message property in which a producer gives the keys of a task's limits.
LIMIT_KEYS = "workhorse_limit_keys"

# A statement of this size takes the server some tens of milliseconds.
_CHUNK_MESSAGES = 1000
_CHUNK_BYTES = 16 * 1024 * 1024

_PUBLISH = """
SELECT workhorse.publish($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11::text::text[], $12, $13, NULL)"""

_PUBLISH_TRANSIENT = _PUBLISH + ", set_config('synchronous_commit', 'off', true)"

# Held until the commit is visible, so that ``was_published`` can wait for a publish whose reply was lost.
LOCK_FOR_REPEATS = "pg_advisory_xact_lock_shared(hashtextextended({}, 1))"
_PUBLISH_LOCKED = f"{_PUBLISH}, {LOCK_FOR_REPEATS.format('$6')}"


# The envelopes go as bytes: escaping their quotes for an array of text takes longer than all the rest.
_PUBLISH_MANY = """
SELECT workhorse.publish(a, b, c, d, e, f, g, convert_from(h, 'UTF8'), i, j, k::text[], NULL, $12, NULL)
FROM unnest($1::text[], $2::text[], $3::smallint[], $4::timestamptz[], $5::text[], $6::text[],
            $7::text[], $8::bytea[], $9::bytea[], $10::text[], $11::text[])
    AS m (a, b, c, d, e, f, g, h, i, j, k)
"""


class Outgoing(NamedTuple):
    """The first eleven arguments of ``workhorse.publish``."""

    exchange: str
    routing_key: str
    priority: int
    due_at: datetime | None
    task: str | None
    task_id: str | None
    contract_version: str | None
    envelope: str
    body: bytes
    limit_keys: str | None = None
    # An array's literal.
    tags: str | None = None


def publish(
    runner: Runner,
    message: Outgoing,
    *,
    wake: str | None,
    selection: int | None = None,
    durable: bool = True,
) -> int:
    """Write one message, and return how many queues got it."""
    may_repeat = message.task and isinstance(runner, Database)
    statement = _PUBLISH_LOCKED if may_repeat else _PUBLISH if durable else _PUBLISH_TRANSIENT
    copies: int = runner.run(statement, *message, selection, wake, prepare=True)[0][0]
    if copies < 0:
        raise StaleSelection(f"The selected contract version of {message.task} has changed.")
    return copies


def lock_for_repeats(transaction: Runner, message: Outgoing) -> None:
    transaction.run(f"SELECT FROM {LOCK_FOR_REPEATS.format('$1')}", message.task_id)


def was_published(database: Database, message: Outgoing, first_tried_at: float) -> bool:
    """Whether an earlier try has written the task, which may have ended since."""
    with database.transaction() as connection:
        seconds = time.monotonic() - first_tried_at
        statement = "SELECT workhorse.was_published($1, $2, $3)"
        return bool(connection.run(statement, message.task_id, message.envelope, seconds)[0][0])


def check_selection(database: Database, task: str | None, selection: int) -> None:
    rows = database.run("SELECT revision FROM workhorse.contract_policy WHERE task = $1", task)
    if selection != (rows[0][0] if rows else 0):
        raise StaleSelection(f"The selected contract version of {task} has changed.")


def chunked(messages: Sequence[Outgoing]) -> list[list[Outgoing]]:
    chunks: list[list[Outgoing]] = []
    size = 0
    for message in messages:
        if not chunks or len(chunks[-1]) >= _CHUNK_MESSAGES or size >= _CHUNK_BYTES:
            chunks.append([])
            size = 0
        chunks[-1].append(message)
        size += len(message.body)
    return chunks


def publish_many(runner: Runner, messages: Sequence[Outgoing], *, wake: str | None) -> list[int]:
    """Write messages in order, one statement a chunk, and return how many queues got each."""
    counts = []
    for chunk in chunked(messages):
        columns = dict(zip(Outgoing._fields, map(list, zip(*chunk, strict=True)), strict=True))
        columns["envelope"] = [message.envelope.encode() for message in chunk]
        counts += [copies for (copies,) in runner.run(_PUBLISH_MANY, *columns.values(), wake)]
    return counts


def routed(database: Database, messages: Sequence[Outgoing]) -> list[list[Outgoing]]:
    """For each message, a copy for every queue that gets it. One that no queue gets stays as it is."""
    routes = {
        (exchange, key): database.run("SELECT workhorse.route($1, $2)", exchange, key)[0][0]
        for exchange, key in {message[:2] for message in messages if message.exchange}
    }
    return [
        [message._replace(exchange="", routing_key=queue) for queue in routes.get(message[:2], ())]
        or [message]
        for message in messages
    ]


def publish_in_transaction(
    transaction: CallerTransaction,
    messages: Sequence[Outgoing],
    *,
    wake: str | None,
    selection: int | None = None,
) -> list[int]:
    """Write messages in the caller's transaction. ``selection`` goes with a single one.

    Under REPEATABLE READ the caller's snapshot can be older than a binding or a policy that this very
    process has just written, so those are read on the package's own connection.
    """
    copies = routed(transaction.database, messages)
    every = [copy for some in copies for copy in some]
    if len(every) == 1:
        try:
            return [publish(transaction, every[0], wake=wake, selection=selection)]
        except StaleSelection:
            # Nothing was written; the check below has the last word.
            pass
    if selection is not None:
        check_selection(transaction.database, messages[0].task, selection)
    counts = iter(publish_many(transaction, every, wake=wake))
    return [sum(itertools.islice(counts, len(some))) for some in copies]
