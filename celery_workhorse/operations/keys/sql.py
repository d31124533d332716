"""The rows that can hold a sensitive value, read in batches and replaced without waiting for any lock."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations import statements

Kind = Literal["messages", "dead_letters", "chord_parts", "chord_bodies", "finish_records", "schedules"]

# One transaction: this many small rows, or what may be held in memory of large ones.
_BATCH = 500
_BATCH_BYTES = 32 * 1024 * 1024


class StoredRow(NamedTuple):
    key: tuple[Any, ...]
    task: str | None
    task_id: str | None
    # A message's envelope, or the content type of a record or a schedule.
    description: str
    # Says which keys of a result are sensitive: a record's envelope, or the body of a part's chord.
    # For a schedule, its encoding.
    context: bytes | None
    data: bytes


class _Table(NamedTuple):
    name: str
    # The primary key, with each column's type.
    key: dict[str, str]
    data: str
    description: str | None
    # The task, the task id and the context of a StoredRow.
    columns: str
    join: str = ""
    condition: str = "true"
    may_change: str = "true"
    also_set: str = ""


# Any call may have a key whose name makes it secret.
_MAY_HOLD_SECRETS = "t.task IS NOT NULL"

# A message that has waited for its old key goes back to the queue.
_END_WAIT = """, (due_at, blocked_on, deferrals, first_deferred_at) = (
    SELECT CASE WHEN stays THEN due_at END, CASE WHEN stays THEN blocked_on END,
        CASE WHEN stays THEN deferrals ELSE 0 END, CASE WHEN stays THEN first_deferred_at END
    FROM (SELECT blocked_on IS DISTINCT FROM 'needs key') judged (stays))"""

_CALL = "t.task, t.task_id, NULL::bytea"
_TABLES: dict[Kind, _Table] = {
    "messages": _Table(
        "message",
        {"id": "bigint"},
        "body",
        "envelope",
        _CALL,
        "",
        _MAY_HOLD_SECRETS,
        "consumer IS NULL",
        _END_WAIT,
    ),
    "dead_letters": _Table("dead_letter", {"id": "bigint"}, "body", "envelope", _CALL, "", _MAY_HOLD_SECRETS),
    "finish_records": _Table(
        "finish_record",
        {"message_id": "bigint"},
        "result",
        "content_type",
        "m.task, m.task_id, convert_to(m.envelope, 'UTF8')",
        "JOIN workhorse.message m ON m.id = t.message_id",
    ),
    "schedules": _Table(
        "schedule",
        {"id": "bigint"},
        "body",
        "content_type",
        "NULL, t.name, convert_to(t.content_encoding, 'UTF8')",
    ),
    "chord_bodies": _Table(
        "chord", {"group_id": "text"}, "body", None, "NULL, t.group_id, NULL::bytea", "", "t.body IS NOT NULL"
    ),
    "chord_parts": _Table(
        "chord_part",
        {"group_id": "text", "task_id": "text"},
        "value",
        None,
        "NULL, t.task_id, c.body",
        "LEFT JOIN workhorse.chord c ON c.group_id = t.group_id",
        "t.state = 'SUCCESS'",
    ),
}

# A quote inside a header's text is escaped, so no argument can pass for this header.
_KEY_IDS = """
SELECT '{kind}', unnest(string_to_array(substring(envelope FROM '"contract_key_ids": ?"([0-9a-f,]*)"'), ','))
FROM workhorse.{table} WHERE strpos(envelope, '"contract_key_ids"') > 0
"""


def count_messages_by_key(database: Database) -> list[tuple[Kind, str, int]]:
    """In one snapshot, so that a ciphertext that moves on to the next message is counted somewhere."""
    both = " UNION ALL ".join(
        _KEY_IDS.format(kind=kind, table=_TABLES[kind].name) for kind in ("messages", "dead_letters")
    )
    statement = f"SELECT kind, key_id, count(*) FROM ({both}) found (kind, key_id) GROUP BY 1, 2"
    return [(kind, key_id, count) for kind, key_id, count in statements.read(database, statement)]


def count(database: Database, kind: Kind) -> int:
    """An upper bound of the number of rows that ``batches`` gives."""
    return int(statements.read(database, f"SELECT count(*) FROM workhorse.{_TABLES[kind].name}")[0][0])


def batches(database: Database, kind: Kind) -> Iterator[list[StoredRow]]:
    """Up to the row that is the last one now. No snapshot is held between two batches."""
    table = _TABLES[kind]
    key = ", ".join(f"t.{column}" for column in table.key)
    descending = ", ".join(f"t.{column} DESC" for column in table.key)
    last = statements.read(
        database, f"SELECT {key} FROM workhorse.{table.name} t ORDER BY {descending} LIMIT 1"
    )
    after = None
    while last:
        where = statements.Where([table.condition], [])
        for sign, bound in (("<=", last[0]), (">", after)):
            if bound is not None:
                where.conditions.append(f"({key}) {sign} ({', '.join(map(where.param, bound))})")
        sizes = statements.read(
            database,
            f"SELECT {key}, octet_length(t.{table.data}) FROM workhorse.{table.name} t "
            f"WHERE {where} ORDER BY {key} LIMIT {_BATCH}",
            *where.params,
        )
        if not sizes:
            return
        keys, total = [], 0
        for *one, size in sizes:
            keys.append(tuple(one))
            if (total := total + size) >= _BATCH_BYTES:
                break
        after = keys[-1]
        yield fetch(database, kind, keys)


def fetch(database: Database, kind: Kind, keys: Sequence[tuple[Any, ...]]) -> list[StoredRow]:
    """Reads the rows with these keys again, and leaves out the deleted ones."""
    table = _TABLES[kind]
    key, width = ", ".join(f"t.{column}" for column in table.key), len(table.key)
    description = f"t.{table.description}" if table.description else "''"
    rows = statements.read(
        database,
        f"SELECT {key}, {table.columns}, {description}, t.{table.data} FROM workhorse.{table.name} t "
        f"{table.join} WHERE ({key}) IN (SELECT * FROM {_unnest(table)}) AND t.{table.data} IS NOT NULL",
        *map(list, zip(*keys, strict=True)),
    )
    return [
        StoredRow(tuple(row[:width]), row[width], row[width + 1], row[-2], row[width + 2], row[-1])
        for row in rows
    ]


def replace(
    runner: Runner, kind: Kind, changes: Sequence[tuple[StoredRow, StoredRow]]
) -> set[tuple[Any, ...]]:
    """In a transaction. Puts the second of each pair in the place of the first, and returns their keys.

    Leaves a row that is locked or has changed since it was read, and a message that a worker has.
    """
    table = _TABLES[kind]
    key = ", ".join(table.key)
    free = runner.run(
        f"SELECT {key}, sha256({table.data}) FROM workhorse.{table.name} "
        f"WHERE ({key}) IN (SELECT * FROM {_unnest(table)}) AND {table.may_change} "
        "FOR NO KEY UPDATE SKIP LOCKED",
        *map(list, zip(*(old.key for old, _ in changes), strict=True)),
    )
    unchanged = set(free)
    rows = [new for old, new in changes if (*old.key, hashlib.sha256(old.data).digest()) in unchanged]
    if rows:
        # Descriptions go as bytes, which psycopg need not escape.
        described = f", {table.description} = convert_from(new.about, 'UTF8')" if table.description else ""
        runner.run(
            f"UPDATE workhorse.{table.name} t SET {table.data} = new.data{described}{table.also_set} "
            f"FROM {_unnest(table, 'bytea', 'bytea')} new ({key}, about, data) "
            f"WHERE {' AND '.join(f't.{column} = new.{column}' for column in table.key)}",
            *map(list, zip(*((*row.key, row.description.encode(), row.data) for row in rows), strict=True)),
        )
    return {row.key for row in rows}


def _unnest(table: _Table, *more_types: str) -> str:
    types = enumerate((*table.key.values(), *more_types), 1)
    return f"unnest({', '.join(f'${number}::{name}[]' for number, name in types)})"
