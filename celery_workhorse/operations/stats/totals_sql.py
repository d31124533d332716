"""Reading the totals of a span. Each part of it comes from the longest periods that fit."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.db.connection import Row
from celery_workhorse.db.database import Database
from celery_workhorse.db.totals import LENGTHS, MINUTES, SUMS, periods_of
from celery_workhorse.operations.statements import Where, read, transaction

# The outcomes that a task has not recovered from, and that nobody asked for.
FAILURES = ("failed", "worker_lost", "undecodable", "rejected")

_COLUMNS = {"task": "task", "version": "contract_version", "queue": "queue", "release": "release"}

_ROLLED_UP_UNTIL = """
SELECT length, date_part('epoch', workhorse.rolled_up_until(length))::bigint
FROM unnest(workhorse.rollup_lengths()) length
"""

# A histogram here ends at its one filled bucket, which is all that the sums need.
_UNCOUNTED = """(
    SELECT start, start AS last_minute, task, contract_version, queue, outcome, count(*) AS attempts,
        coalesce(sum(run_seconds), 0) AS run_seconds, coalesce(sum(wait_seconds), 0) AS wait_seconds,
        array_fill(0::bigint, ARRAY[coalesce(run_bucket, 0)]) || count(run_bucket) AS run_histogram,
        array_fill(0::bigint, ARRAY[coalesce(wait_bucket, 0)]) || count(wait_bucket) AS wait_histogram,
        workhorse.add_bins(string_agg((65536 + workhorse.time_bin(run_seconds))::text, ',')) AS run_bins,
        workhorse.add_bins(string_agg((65536 + workhorse.time_bin(wait_seconds))::text, ',')) AS wait_bins,
        coalesce(release, '') AS release
    FROM (
        SELECT *, date_bin('1 minute', finished_at, '2000-01-01Z') AS start,
            width_bucket(run_seconds, workhorse.histogram_bounds()) AS run_bucket,
            width_bucket(wait_seconds, workhorse.histogram_bounds()) AS wait_bucket
        FROM workhorse.uncounted_attempt) placed
    GROUP BY start, task, contract_version, queue, outcome, release, run_bucket, wait_bucket)"""

_BY_OUTCOME = ", ".join(
    f"coalesce(sum(attempts) FILTER (WHERE outcome IN ({', '.join(map(repr, outcomes))})), 0)::bigint"
    for outcomes in (("succeeded",), FAILURES, ("retried",))
)


class Span(NamedTuple):
    """In seconds since 1970, and whole minutes. ``until`` is not a part of it."""

    since: int
    until: int


class Sums(NamedTuple):
    succeeded: int
    failed: int
    retried: int
    attempts: int
    run_seconds: float
    wait_seconds: float
    run_histogram: list[int]
    wait_histogram: list[int]
    # As functions/add_bins.sql has them. A bin may be listed more than once.
    run_bins: list[int]
    wait_bins: list[int]


# The values of the fields that were grouped by. A task without a contract has the version "",
# and a worker without a release has the release "".
Key = tuple[str, ...]


def now(database: Database) -> float:
    """By the server's clock, which the totals go by."""
    return float(read(database, "SELECT date_part('epoch', now())")[0][0])


def by_key(
    database: Database, span: Span, filters: Mapping[str, str | None], by: Sequence[str]
) -> dict[Key, Sums]:
    columns = ", ".join(_COLUMNS[field] for field in by)
    where = _matching(filters)
    statement = f"SELECT {columns}, {_BY_OUTCOME}, {SUMS} FROM {{}} WHERE {where} GROUP BY {columns}"
    rows = _read(database, statement, where, span, LENGTHS)
    return {row[: len(by)]: Sums._make(row[len(by) :]) for row in rows}


def by_step(
    database: Database,
    span: Span,
    step: int,
    filters: Mapping[str, str | None],
    by: Sequence[str],
    keys: Sequence[Key],
) -> dict[tuple[int, Key], Sums]:
    """For each of these keys, in each step of so many seconds, by the step's start."""
    columns = [_COLUMNS[field] for field in by]
    where = _matching(filters)
    for place, column in enumerate(columns):
        where.add(f"{column} = ANY (?::text[])", list({key[place] for key in keys}))
    binned = f"date_bin(interval '{step:d} s', start, '2000-01-01Z')"
    statement = (
        f"SELECT {', '.join([binned, *columns])}, {_BY_OUTCOME}, {SUMS} "
        f"FROM {{}} WHERE {where} GROUP BY {', '.join(['1', *columns])}"
    )
    rows = _read(database, statement, where, span, [length for length in LENGTHS if step % length == 0])
    return {
        (int(start.timestamp()), tuple(row[: len(by)])): Sums._make(row[len(by) :]) for start, *row in rows
    }


def by_period(database: Database, span: Span, releases: Sequence[str], *, minutes: bool = False) -> list[Row]:
    """Rows of task, queue, release, the period's start, successes, failures, and the successes' run bins."""
    where = Where().add("release = ANY (?::text[])", list(releases))
    where.add("outcome = ANY (?::text[])", ["succeeded", *FAILURES])
    statement = f"""
        SELECT task, queue, release, date_part('epoch', start)::bigint,
            coalesce(sum(attempts) FILTER (WHERE outcome = 'succeeded'), 0)::bigint,
            coalesce(sum(attempts) FILTER (WHERE outcome <> 'succeeded'), 0)::bigint,
            workhorse.add_bins(
                string_agg(array_to_string(run_bins, ','), ',') FILTER (WHERE outcome = 'succeeded'))
        FROM {{}} WHERE {where} GROUP BY task, queue, release, start"""
    return _read(database, statement, where, span, () if minutes else LENGTHS)


def last_ended(database: Database, span: Span) -> dict[tuple[str, str | None], datetime]:
    """The minute in which each task and version last ended an attempt."""
    statement = "SELECT task, contract_version, max(last_minute) FROM {} GROUP BY 1, 2"
    rows = _read(database, statement, Where(), span, LENGTHS)
    return {(task, version or None): minute for task, version, minute in rows}


def _matching(filters: Mapping[str, str | None]) -> Where:
    where = Where()
    for field, value in filters.items():
        where.add(f"{_COLUMNS[field]} = ?", value)
    return where


def _read(database: Database, statement: str, where: Where, span: Span, lengths: Sequence[int]) -> list[Row]:
    with transaction(database) as connection:
        # These only move on, and shorter periods stay for an hour more, so a part read from those is right.
        ends = {length: end or 0 for length, end in connection.run(_ROLLED_UP_UNTIL) if length in lengths}
        # One statement, so that an attempt which is counted meanwhile is seen exactly once.
        parts = " UNION ALL ".join(
            f"SELECT * FROM {source} part "
            f"WHERE start >= to_timestamp({since:d}) AND start < to_timestamp({until:d})"
            for source, (since, until) in [*_parts(span, ends), (_UNCOUNTED, span)]
        )
        return connection.run(statement.format(f"({parts}) total"), *where.params)


def _parts(span: Span, ends: Mapping[int, int]) -> Iterator[tuple[str, Span]]:
    if span.since >= span.until:
        return
    if not ends:
        yield MINUTES, span
        return
    length = max(ends)
    shorter = {other: end for other, end in ends.items() if other < length}
    whole = Span(span.since + -span.since % length, min(span.until - span.until % length, ends[length]))
    if whole.since >= whole.until:
        yield from _parts(span, shorter)
    else:
        yield from _parts(Span(span.since, whole.since), shorter)
        yield periods_of(length), whole
        yield from _parts(Span(whole.until, span.until), shorter)
