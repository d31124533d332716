"""Throughput, failures, run time and wait, from the stored totals."""

import itertools
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db.totals import BOUNDS, KEPT_DAYS, MINUTES_KEPT_HOURS
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.stats import totals_sql
from celery_workhorse.operations.stats.percentiles import percentiles
from celery_workhorse.operations.text import moment, parse_since

DEFAULT_FIELDS = ("task", "version", "queue")
FIELDS = (*DEFAULT_FIELDS, "release")

DEFAULT_SINCE = "1h"

# The seconds between two points of a chart: the first of these that gives few enough for a phone.
_STEPS = (60, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400)
_MAX_POINTS = 75


class Filter(NamedTuple):
    since: datetime
    # None is now.
    until: datetime | None = None
    task: str | None = None
    version: str | None = None
    queue: str | None = None
    release: str | None = None


class Times(NamedTuple):
    """In seconds, or None if no attempt started. The percentiles are within 10%."""

    mean: float | None
    p50: float | None
    p95: float | None
    p99: float | None


class Figures(NamedTuple):
    # None for a field that was not grouped by, and for a version or a release that there is none of.
    task: str | None
    version: VersionName | None
    queue: str | None
    release: str | None
    attempts: int
    succeeded: int
    failed: int
    retried: int
    # The part of those that succeeded or failed, from 0 to 1. None if there was neither.
    failure_rate: float | None
    run_seconds: Times
    wait_seconds: Times


class Stats(NamedTuple):
    since: datetime
    until: datetime
    # The busiest first.
    groups: list[Figures]
    total: Figures


class Step(NamedTuple):
    start: datetime
    # Less than the others' for the first and the last step.
    seconds: float
    # One for each group that was asked for.
    figures: list[Figures]


def parse_span(since: str, until: str | None) -> tuple[datetime, datetime | None]:
    start = parse_since(since)
    try:
        return start, parse_since(until) if until else None
    except BadRequest as error:
        raise BadRequest(str(error), field="until") from None


def summary(admin: Admin, selected: Filter, by: Sequence[str] = DEFAULT_FIELDS) -> Stats:
    span, now = _span(admin, selected)
    by = grouping(by)
    sums = totals_sql.by_key(admin.database, span, _filters(selected), by)
    groups = [_figures(by, key, sums[key]) for key in sorted(sums, key=lambda k: (-sums[k].attempts, k))]
    return Stats(
        _time(span.since), _time(min(span.until, now)), groups, _figures((), (), _added(sums.values()))
    )


def over_time(admin: Admin, selected: Filter, by: Sequence[str], groups: Sequence[Figures]) -> list[Step]:
    """``groups`` are some of those that ``summary`` gave for the same fields."""
    span, now = _span(admin, selected)
    by = grouping(by)
    shortest = max(_precision(now, span.since), (span.until - span.since) / _MAX_POINTS)
    step = next(one for one in _STEPS if one >= shortest)
    keys = [
        tuple("" if (value := getattr(one, field)) is None else str(value) for field in by) for one in groups
    ]
    return _steps(admin, selected, span, now, step, by, keys)


def failures_by_hour(admin: Admin, hours: int) -> list[tuple[datetime, int]]:
    now = totals_sql.now(admin.database)
    selected = Filter(_time(now - now % 3600 - (hours - 1) * 3600))
    steps = _steps(admin, selected, _span_at(now, selected), now, 3600, (), [()])
    return [(step.start, step.figures[0].failed) for step in steps]


def _steps(
    admin: Admin,
    selected: Filter,
    span: totals_sql.Span,
    now: float,
    step: int,
    by: Sequence[str],
    keys: Sequence[totals_sql.Key],
) -> list[Step]:
    sums = totals_sql.by_step(admin.database, span, step, _filters(selected), by, keys) if keys else {}
    nothing = _added(())
    return [
        Step(
            _time(max(start, span.since)),
            min(start + step, span.until, now) - max(start, span.since),
            [_figures(by, key, sums.get((start, key), nothing)) for key in keys],
        )
        for start in range(span.since - span.since % step, span.until, step)
    ]


def _span(admin: Admin, selected: Filter) -> tuple[totals_sql.Span, float]:
    now = totals_sql.now(admin.database)
    return _span_at(now, selected), now


def _span_at(now: float, selected: Filter) -> totals_sql.Span:
    """Whole minutes, or whole hours where only those are kept, up to the minute that is running."""
    oldest, newest = int(now) - KEPT_DAYS * 86400, int(now) // 60 * 60 + 60
    since = max(int(selected.since.timestamp()), oldest)
    until = newest if selected.until is None else min(int(selected.until.timestamp()), newest)
    if until <= oldest:
        raise BadRequest(
            f"The totals are kept for {KEPT_DAYS} days, and this span ended before that.", field="until"
        )
    if since >= until:
        raise BadRequest(
            f"The span begins at {moment(selected.since)}, which is not before its end.", field="since"
        )
    return totals_sql.Span(since - since % _precision(now, since), until + -until % _precision(now, until))


def _precision(now: float, time: int) -> int:
    """The seconds of the shortest period that the totals have at this time."""
    return 60 if time >= (now // 3600 - MINUTES_KEPT_HOURS) * 3600 else 3600


def grouping(by: Sequence[str]) -> list[str]:
    if not by or set(by) - set(FIELDS):
        raise BadRequest(f"The figures can be grouped by {', '.join(FIELDS)}.", field="by")
    # A version means nothing without its task.
    return [field for field in FIELDS if field in by or (field == "task" and "version" in by)]


def _filters(selected: Filter) -> dict[str, str | None]:
    return {field: getattr(selected, field) for field in FIELDS}


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _added(several: Iterable[totals_sql.Sums]) -> totals_sql.Sums:
    empty = [0] * (len(BOUNDS) + 1)
    nothing = totals_sql.Sums(0, 0, 0, 0, 0, 0, empty, empty, [], [])
    *numbers, runs, waits, run_bins, wait_bins = zip(nothing, *several, strict=True)
    histograms = (list(map(sum, zip(*each, strict=True))) for each in (runs, waits))
    bins = (list(itertools.chain(*each)) for each in (run_bins, wait_bins))
    return totals_sql.Sums._make([*map(sum, numbers), *histograms, *bins])


def _figures(by: Sequence[str], key: totals_sql.Key, sums: totals_sql.Sums) -> Figures:
    names = dict(zip(by, key, strict=True))
    version = names.get("version") or None
    decided = sums.succeeded + sums.failed
    return Figures(
        names.get("task"),
        version_of(version),
        names.get("queue"),
        names.get("release") or None,
        sums.attempts,
        sums.succeeded,
        sums.failed,
        sums.retried,
        sums.failed / decided if decided else None,
        _times(sums.run_seconds, sums.run_histogram, sums.run_bins),
        _times(sums.wait_seconds, sums.wait_histogram, sums.wait_bins),
    )


def _times(seconds: float, histogram: Sequence[int], bins: Sequence[int]) -> Times:
    count = sum(histogram)
    if not count:
        return Times(None, None, None, None)
    return Times(seconds / count, *percentiles(histogram, bins, (0.5, 0.95, 0.99)))


def seconds_in_words(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for limit, size, unit in ((0.9995, 0.001, "ms"), (119.5, 1, "s"), (7170, 60, "m")):
        if seconds < limit:
            return f"{seconds / size:.{1 if seconds < 9.95 * size else 0}f}{unit}"
    return f"{seconds / 3600:,.1f}h"


def rate_in_words(rate: float | None) -> str:
    if rate is None:
        return "-"
    return "<0.1%" if 0 < rate < 0.001 else f"{rate:.1%}"
