"""The messages and dead letters that carry a task's versions: counted, read in batches, and replaced."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from celery_workhorse.store.admin.statements import transaction
from celery_workhorse.store.connection import Row, Runner
from celery_workhorse.store.database import Database

Table = Literal["message", "dead_letter"]

# One transaction: a thousand small bodies, or what may be held in memory of large ones.
_BATCH = 1000
_BATCH_BYTES = 32 * 1024 * 1024

# A cancelled task will not run, so it needs no code.
_TO_RUN = "task IS NOT NULL AND NOT EXISTS (SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id)"

_LIVE_TALLY = f"""
SELECT task, contract_version, queue, count(*) FILTER (WHERE (due_at > now()) IS NOT TRUE),
    count(*) FILTER (WHERE due_at > now()), 0::bigint
FROM workhorse.message m WHERE {_TO_RUN} GROUP BY 1, 2, 3
"""

_DEAD_TALLY = """
SELECT task, contract_version, NULL, 0, 0, count(*)
FROM workhorse.dead_letter WHERE task IS NOT NULL GROUP BY 1, 2
"""

_IN_VERSIONS = "(task, coalesce(contract_version, '')) IN (SELECT * FROM unnest($1::text[], $2::text[]))"

# How Celery ends a JSON body that has nothing embedded.
_BARE_END = '{"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'

# Every signature has the key subtask_type, in any serializer, and a compressed body could hold anything.
# The first test settles most messages without a search. Celery's own tasks take signatures as arguments.
_MAY_EMBED = f"""CASE
    WHEN starts_with(task, 'celery.') THEN true
    WHEN substring(body FROM octet_length(body) - {len(_BARE_END) - 1}) = '{_BARE_END}' THEN false
    ELSE position('subtask_type'::bytea IN body) > 0 OR strpos(envelope, '"compression":"') > 0
END"""

_LOCK = """
SELECT id, sha256(body) FROM workhorse.message WHERE id = ANY ($1) AND consumer IS NULL FOR UPDATE SKIP LOCKED
"""

# Envelopes go as bytes: in an array of text, psycopg takes ten times the update's time to escape them.
_REPLACE = """
UPDATE workhorse.message m
SET contract_version = new.version, envelope = convert_from(new.envelope, 'UTF8'), body = new.body,
    -- A message that old workers have been deferring was due before that.
    due_at = CASE WHEN first_deferred_at IS NULL THEN due_at END, deferrals = 0, first_deferred_at = NULL
FROM unnest($1::bigint[], $2::text[], $3::bytea[], $4::bytea[]) new (id, version, envelope, body)
WHERE m.id = new.id
"""


class Tally(NamedTuple):
    task: str
    version: str | None
    # None for dead letters.
    queue: str | None
    # Ready or claimed.
    queued: int
    scheduled: int
    dead: int


class StoredMessage(NamedTuple):
    row_id: int
    task_id: str | None
    task: str
    version: str | None
    envelope: str
    body: bytes


def _scan(database: Database, statement: str, *params: object) -> list[Row]:
    with transaction(database) as connection:
        # Revocations are mostly few, and the planner would then read them all again for each message.
        connection.run("SET LOCAL enable_nestloop = off")
        return connection.run(statement, *params)


def tally(database: Database, *, dead: bool) -> list[Tally]:
    # One snapshot for both tables, so that a task which dies or is redriven meanwhile is in one of them.
    statement = f"{_LIVE_TALLY} UNION ALL {_DEAD_TALLY}" if dead else _LIVE_TALLY
    return [Tally._make(row) for row in _scan(database, statement)]


def find(
    database: Database,
    table: Table,
    versions: Sequence[tuple[str, str | None]] = (),
    limit: int | None = None,
) -> list[tuple[int, int]]:
    """The id and the size of each row in one of these (task, version), or that may hold a signature.

    One short scan. Reading them afterwards, in batches, holds no snapshot against vacuum.
    """
    statement = (
        f"SELECT id, octet_length(body) FROM workhorse.{table} m "
        f"WHERE {_TO_RUN if table == 'message' else 'task IS NOT NULL'} "
        f"AND ({_IN_VERSIONS} OR {_MAY_EMBED}) LIMIT $3"
    )
    tasks, names = [task for task, _ in versions], [version or "" for _, version in versions]
    return sorted(_scan(database, statement, tasks, names, limit))


def batches(found: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for row_id, size in found:
        batch.append(row_id)
        total += size
        if len(batch) == _BATCH or total >= _BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def fetch(database: Database, table: Table, row_ids: Sequence[int]) -> list[StoredMessage]:
    """Those that are still there."""
    with transaction(database) as connection:
        rows = connection.run(
            "SELECT id, task_id, task, contract_version, envelope, body "
            f"FROM workhorse.{table} WHERE id = ANY ($1) ORDER BY id",
            list(row_ids),
        )
    return [StoredMessage._make(row) for row in rows]


def replace(runner: Runner, changes: Sequence[tuple[StoredMessage, StoredMessage]]) -> set[int]:
    """In a transaction. Puts the second of each pair in the place of the first, and returns their ids.

    Leaves a message that a worker has, and one that another task's downgrade has changed since it was read.
    """
    free = set(runner.run(_LOCK, [old.row_id for old, _ in changes]))
    rows = [
        (old.row_id, new.version, new.envelope.encode(), new.body)
        for old, new in changes
        if (old.row_id, hashlib.sha256(old.body).digest()) in free
    ]
    if rows:
        runner.run(_REPLACE, *map(list, zip(*rows, strict=True)))
    return {row[0] for row in rows}
