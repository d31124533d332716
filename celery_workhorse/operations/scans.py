"""Finding and counting the rows that match a filter, in tables that are large and have no index for it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import Where, read, transaction

# One statement looks at this many ids, which takes some tens of milliseconds.
WINDOW = 50_000

# How long a search goes on from one window to the next.
SECONDS = 0.1

# A table of up to this many pages is counted whole. Conditions on the history look up other rows.
_COUNTED_PAGES = {"message": 10_000, "dead_letter": 10_000, "attempt": 2_000}
_SAMPLED_PAGES = 1_500

# A sample says little about so few rows, so they are counted.
_FEW = 10_000

_LAST_ID = 2**63 - 1


Table = Literal["message", "dead_letter", "attempt"]


class Rows(NamedTuple):
    """``where`` may refer to the table as ``t``."""

    table: Table
    where: Where
    # Whether an index finds just these rows. They are then read in one step, and counted exactly.
    is_indexed: bool = False
    # The filters that chose them, for the audit.
    filters: Mapping[str, str] = {}

    def between(self, low: int, high: int) -> Where:
        where = Where([*self.where.conditions], [*self.where.params])
        return where.add("id >= ?", low).add("id <= ?", high)


class Found(NamedTuple):
    ids: list[int]
    # The last id that was looked at, if the time ran out first.
    stopped_at: int | None


class Total(NamedTuple):
    rows: int
    is_exact: bool


def _windows(runner: Runner, table: str, after: int | None, descending: bool) -> Iterator[tuple[int, int]]:
    """Each begins at a row that exists, because ids can have gaps of any size."""
    nearest, beyond = ("max", "<") if descending else ("min", ">")
    statement = f"SELECT {nearest}(id) FROM workhorse.{table} WHERE id {beyond} $1"
    position = after if after is not None else _LAST_ID if descending else 0
    while (first := runner.run(statement, position)[0][0]) is not None:
        position = first - WINDOW + 1 if descending else first + WINDOW - 1
        yield min(first, position), max(first, position)


def find(
    database: Database, rows: Rows, *, after: int | None, descending: bool, limit: int, to_the_end: bool
) -> Found:
    """The next ids in that order. Without ``to_the_end`` it gives up when few rows match."""
    ids: list[int] = []
    with transaction(database) as connection:

        def take(low: int, high: int, order: str) -> None:
            where = rows.between(low, high)
            statement = (
                f"SELECT id FROM workhorse.{rows.table} t WHERE {where} "
                f"ORDER BY {order} {'DESC' * descending} LIMIT {where.param(limit - len(ids))}"
            )
            ids.extend(row_id for (row_id,) in connection.run(statement, *where.params))

        if rows.is_indexed:
            take(
                *(
                    (0, (_LAST_ID if after is None else after) - 1)
                    if descending
                    else ((after or 0) + 1, _LAST_ID)
                ),
                "id + 0",
            )
            return Found(ids, None)
        deadline = time.monotonic() + SECONDS
        for number, (low, high) in enumerate(_windows(connection, rows.table, after, descending)):
            if number and time.monotonic() > deadline:
                if not to_the_end:
                    return Found(ids, high + 1 if descending else low - 1)
                # The expression keeps the planner off the primary key: a parallel scan is faster.
                take(*((0, high) if descending else (low, _LAST_ID)), "id + 0")
                break
            take(low, high, "id")
            if len(ids) == limit:
                break
    return Found(ids, None)


def estimate(database: Database, rows: Rows) -> int | None:
    """From a sample, which unlike the planner's is never stale. None for a table that is quickly counted."""
    ((pages,),) = database.run(f"SELECT pg_relation_size('workhorse.{rows.table}') / 8192")
    if rows.is_indexed or pages <= _COUNTED_PAGES[rows.table]:
        return None
    share = _SAMPLED_PAGES / pages
    sample = f"workhorse.{rows.table} t TABLESAMPLE SYSTEM ({100 * share:f}) REPEATABLE (0)"
    ((hits,),) = read(database, f"SELECT count(*) FROM {sample} WHERE {rows.where}", *rows.where.params)
    return int(float(f"{hits / share:.2g}"))


def total(database: Database, rows: Rows) -> Total:
    if (about := estimate(database, rows)) is None:
        return Total(count(database, rows)[0], True)
    if about >= _FEW:
        return Total(about, False)
    ids, stopped_at = find(database, rows, after=None, descending=True, limit=_FEW, to_the_end=False)
    if stopped_at is None and len(ids) < _FEW:
        return Total(len(ids), True)
    return Total(max(about, len(ids)), False)


def last_id(database: Database, rows: Rows) -> int:
    """Of the whole table."""
    return int(database.run(f"SELECT coalesce(max(id), 0) FROM workhorse.{rows.table}")[0][0])


def count(database: Database, rows: Rows) -> tuple[int, int]:
    """Returns exactly how many rows match, and the id of the last."""
    statement = f"SELECT count(*), coalesce(max(id), 0) FROM workhorse.{rows.table} t WHERE {rows.where}"
    number, last = read(database, statement, *rows.where.params)[0]
    return number, last


def sizes(database: Database, rows: Rows, after: int, through: int) -> Iterator[list[tuple[int, int]]]:
    """The id and the body's size of each matching row, oldest first, a window at a time.

    The statistics know nothing yet of an incident's rows, so a query for only the next batch would read
    and sort them all, each time.
    """
    for low, high in _windows(database, rows.table, after, descending=False):
        if low > through:
            return
        where = rows.between(low, min(high, through))
        statement = f"SELECT id, octet_length(body) FROM workhorse.{rows.table} t WHERE {where}"
        yield sorted(read(database, statement, *where.params))


# One transaction: a thousand small bodies, or what may be held in memory of large ones.
BATCH_ROWS = 1000


BATCH_BYTES = 32 * 1024 * 1024


def batches(found: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for row_id, size in found:
        batch.append(row_id)
        total += size
        if len(batch) == BATCH_ROWS or total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
