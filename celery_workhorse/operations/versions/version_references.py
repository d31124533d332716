"""The messages and dead letters that carry a task's versions: counted, read in batches, and replaced."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from celery_workhorse.db.connection import Row, Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.scans import BATCH_BYTES, BATCH_ROWS, batches
from celery_workhorse.operations.statements import read, transaction
from celery_workhorse.operations.stored_rows import StoredMessage

Table = Literal["message", "dead_letter"]

# In this order, a task that dies while they are read is seen in one of them.
TABLES: Sequence[Table] = ("message", "dead_letter")


# A chain moves to a new row at each step, so a scan goes on through the rows that were added while it ran.
# It does so only this often, because producers could keep ahead of it for ever.
_ROUNDS = 4

# A table of up to so many rows is read in full, and of a larger one so many pages. Either takes
# a few hundredths of a second.
_SMALL_ROWS = 10_000
_SAMPLED_PAGES = 1200

_SAMPLED_PERCENT = """
SELECT least(100, 100.0 * $2::integer * current_setting('block_size')::integer
    / pg_relation_size('workhorse.{table}'))::float8
FROM (SELECT id FROM workhorse.{table} ORDER BY id OFFSET $1 LIMIT 1) beyond
"""

# The bodies of a sample that are decoded.
_SAMPLED_BODIES = 300

# A cancelled task will not run, so it needs no code.
_TO_RUN = """task IS NOT NULL AND NOT EXISTS (
    SELECT FROM workhorse.revocation r WHERE r.task_id = m.task_id AND r.revoked_at >= m.enqueued_at)"""

_IS_SCHEDULED = "due_at > now() AND due_at < 'infinity'"

_LIVE_TALLY = f"""
SELECT task, contract_version, queue, count(*) FILTER (WHERE ({_IS_SCHEDULED}) IS NOT TRUE),
    count(*) FILTER (WHERE {_IS_SCHEDULED}), 0::bigint
FROM {{message}} m WHERE {_TO_RUN} GROUP BY 1, 2, 3
"""

_DEAD_TALLY = """
SELECT task, contract_version, NULL, 0, 0, count(*)
FROM {dead_letter} d WHERE task IS NOT NULL GROUP BY 1, 2
"""

_IN_VERSIONS = "(task, coalesce(contract_version, '')) IN (SELECT * FROM unnest($3::text[], $4::text[]))"

# How Celery ends a JSON body that has nothing embedded.
_BARE_END = '{"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'

# Every signature has the key subtask_type, in any serializer, and a compressed body could hold anything.
# The first test settles most messages without a search. Celery's own tasks take signatures as arguments.
_MAY_EMBED = f"""CASE
    WHEN starts_with(task, 'celery.') THEN true
    WHEN substring(body FROM octet_length(body) - {len(_BARE_END) - 1}) = '{_BARE_END}' THEN false
    ELSE position('subtask_type'::bytea IN body) > 0 OR position('contract_original'::bytea IN body) > 0
        OR strpos(envelope, '"compression":"') > 0
END"""

_FILTERS = {"message": _TO_RUN, "dead_letter": "task IS NOT NULL"}
_CAUSE = {"message": "NULL AS reason, NULL AS error", "dead_letter": "reason, left(error, 500) AS error"}

# The limit comes before the condition, so that a statement reads few rows however few of them are wanted.
_BATCH_OF = f"""
SELECT id, wanted, task_id, task, contract_version, CASE WHEN wanted THEN envelope END,
    CASE WHEN wanted THEN body END, reason, error
FROM (
    SELECT *, sum(size) OVER (ORDER BY id) - size AS before, max(id) OVER () AS last_id FROM (
        SELECT *, CASE WHEN wanted THEN octet_length(body) ELSE 0 END AS size FROM (
            SELECT id, task_id, task, contract_version, envelope, body, {{cause}}, ({{condition}}) AS wanted
            FROM (SELECT * FROM workhorse.{{table}} WHERE id > $1 AND id <= $2
                  ORDER BY id LIMIT {BATCH_ROWS}) m
            OFFSET 0
        ) judged
    ) sized
) summed
WHERE before < {BATCH_BYTES} AND (wanted OR id = last_id) ORDER BY id
"""

_LOCK = {
    "message": "SELECT id, sha256(body) FROM workhorse.message "
    "WHERE id = ANY ($1) AND consumer IS NULL FOR UPDATE SKIP LOCKED",
    "dead_letter": "SELECT id, sha256(body) FROM workhorse.dead_letter "
    "WHERE id = ANY ($1) FOR UPDATE SKIP LOCKED",
}

# Envelopes go as bytes: in an array of text, psycopg takes ten times the update's time to escape them.
_REPLACE = """
UPDATE workhorse.{table} m
SET contract_version = new.version, envelope = convert_from(new.envelope, 'UTF8'), body = new.body {more}
FROM unnest($1::bigint[], $2::text[], $3::bytea[], $4::bytea[]) new (id, version, envelope, body)
WHERE m.id = new.id
"""

# A message that waited for a worker with its version was due before that, and has another version now.
_END_WAIT = """, (due_at, blocked_on, deferrals, first_deferred_at) = (
    SELECT CASE WHEN waits THEN due_at END, CASE WHEN waits THEN blocked_on END,
        CASE WHEN waits THEN deferrals ELSE 0 END, CASE WHEN waits THEN first_deferred_at END
    FROM (SELECT first_deferred_at IS NULL OR contract_version IS NOT DISTINCT FROM new.version
        OR workhorse.awaits_ending(blocked_on) IS TRUE) judged (waits))
"""

_LAST_ENQUEUED = """
SELECT task, contract_version, max(enqueued_at) FROM (
    SELECT task, contract_version, enqueued_at FROM {message} m
    UNION ALL
    SELECT task, contract_version, enqueued_at FROM {dead_letter} d
) sent
WHERE enqueued_at > now() - $1::float8 * interval '1 s' AND task IS NOT NULL GROUP BY 1, 2
"""


class Tally(NamedTuple):
    task: str
    version: str | None
    # None for dead letters.
    queue: str | None
    # Ready, blocked or claimed.
    queued: int
    scheduled: int
    dead: int


# For a quick look: the percentage of each table's pages that is read, or None for all rows of a small table.
# A table that is not in it is read in full, whatever its size.
Samples = Mapping[Table, float | None]


def choose_samples(database: Database) -> Samples:
    found = {
        table: read(database, _SAMPLED_PERCENT.format(table=table), _SMALL_ROWS, _SAMPLED_PAGES)
        for table in TABLES
    }
    return {table: rows[0][0] if rows else None for table, rows in found.items()}


def _source(table: Table, samples: Samples) -> str:
    if percent := samples.get(table):
        # The same pages each time, so that an estimate changes only when the table does.
        return f"(SELECT * FROM workhorse.{table} TABLESAMPLE SYSTEM ({percent!r}) REPEATABLE (0))"
    # By the index, because a table that has drained keeps its empty pages.
    return f"(SELECT * FROM workhorse.{table} WHERE id > 0)" if table in samples else f"workhorse.{table}"


def _scan(database: Database, statement: str, samples: Samples, *params: object) -> list[Row]:
    with transaction(database) as connection:
        # Revocations are mostly few, and the planner would then read them all again for each message.
        connection.run("SET LOCAL enable_nestloop = off")
        if samples:
            connection.run("SET LOCAL enable_seqscan = off")
        return connection.run(statement.format_map({one: _source(one, samples) for one in TABLES}), *params)


def tally(database: Database, *, dead: bool, samples: Samples | None = None) -> list[Tally]:
    samples = samples or {}
    # One snapshot for both tables, so that a task which dies or is redriven meanwhile is in one of them.
    statement = f"{_LIVE_TALLY} UNION ALL {_DEAD_TALLY}" if dead else _LIVE_TALLY
    live, letters = (100 / (samples.get(table) or 100) for table in TABLES)
    return [
        Tally(task, version, queue, round(queued * live), round(scheduled * live), round(died * letters))
        for task, version, queue, queued, scheduled, died in _scan(database, statement, samples)
    ]


def last_enqueued(
    database: Database, seconds: float, samples: Samples
) -> dict[tuple[str, str | None], datetime]:
    """For each task and version that is stored, and was enqueued within so many seconds."""
    return {(task, version): at for task, version, at in _scan(database, _LAST_ENQUEUED, samples, seconds)}


def embedding(database: Database, table: Table, samples: Samples) -> Iterator[tuple[StoredMessage, float]]:
    """The rows that may hold a signature or a downgraded call's original, and how many each stands for."""
    percent = samples.get(table)
    if percent is None:
        yield from ((row, 1) for batch in scan(database, table, ()) for row in batch)
        return
    found = read(
        database,
        f"SELECT id, octet_length(body), count(*) OVER () FROM {_source(table, samples)} m "
        f"WHERE {_FILTERS[table]} AND {_MAY_EMBED} ORDER BY hashint8(id) LIMIT {_SAMPLED_BODIES}",
    )
    rows = fetch(database, table, next(batches([(row_id, size) for row_id, size, _ in found]), []))
    yield from ((row, found[0][2] / len(rows) * 100 / percent) for row in rows)


def count(database: Database, table: Table) -> int:
    """For a progress bar."""
    total: int = read(database, f"SELECT count(*) FROM workhorse.{table} WHERE task IS NOT NULL")[0][0]
    return total


def scan(
    database: Database, table: Table, versions: Sequence[tuple[str, str | None]] | None = None
) -> Iterator[list[StoredMessage]]:
    """Every task that may yet run, in batches, each in its own transaction so as not to hold vacuum back.

    With ``versions``, only those in one of these (task, version), and those that may hold a signature or
    the original of a downgraded call.
    """
    condition, params = _FILTERS[table], []
    if versions is not None:
        condition += f" AND ({_IN_VERSIONS} OR {_MAY_EMBED})"
        params = [[task for task, _ in versions], [version or "" for _, version in versions]]
    statement = _BATCH_OF.format(table=table, cause=_CAUSE[table], condition=condition)
    after = 0
    for _ in range(_ROUNDS):
        last = read(database, f"SELECT coalesce(max(id), 0) FROM workhorse.{table}")[0][0]
        while after < last and (rows := read(database, statement, after, last, *params)):
            after = rows[-1][0]
            yield [StoredMessage(row_id, *fields) for row_id, wanted, *fields in rows if wanted]


def fetch(database: Database, table: Table, row_ids: Sequence[int]) -> list[StoredMessage]:
    """Reads the rows with these ids again, and leaves out the deleted ones."""
    with transaction(database) as connection:
        rows = connection.run(
            "SELECT id, task_id, task, contract_version, envelope, body "
            f"FROM workhorse.{table} WHERE id = ANY ($1) ORDER BY id",
            list(row_ids),
        )
    return [StoredMessage(*row) for row in rows]


def replace(runner: Runner, table: Table, changes: Sequence[tuple[StoredMessage, StoredMessage]]) -> set[int]:
    """In a transaction. Puts the second of each pair in the place of the first, and returns their ids.

    Leaves a message that a worker has, and one that another task's downgrade has changed since it was read.
    """
    free = set(runner.run(_LOCK[table], [old.row_id for old, _ in changes]))
    rows = [
        (old.row_id, new.version, new.envelope.encode(), new.body)
        for old, new in changes
        if (old.row_id, hashlib.sha256(old.body).digest()) in free
    ]
    if rows:
        statement = _REPLACE.format(table=table, more=_END_WAIT if table == "message" else "")
        runner.run(statement, *map(list, zip(*rows, strict=True)))
    return {row[0] for row in rows}
