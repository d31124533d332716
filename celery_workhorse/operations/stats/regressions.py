"""The tasks that fare clearly worse under the newest release than under the one before."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import read
from celery_workhorse.operations.stats import totals_sql
from celery_workhorse.operations.stats.comparison import Difference, Period, Sample, differences
from celery_workhorse.operations.stats.percentiles import counts_by_step
from celery_workhorse.operations.stats.stats import rate_in_words, seconds_in_words

# So that a task that runs once a day, or not at weekends, has something to be compared with.
_DAYS = 7

# These are read by the minute. Longer periods are cheaper, but do not tell who ran at the same time.
_RECENT_SECONDS = 20 * 60

# Oldest first. Of those that have gone only the last few are read, however often the app is deployed.
_RELEASES = f"""
SELECT release, is_live FROM (
    SELECT *, row_number() OVER (PARTITION BY is_live ORDER BY seen_at DESC) AS place FROM (
        SELECT *, EXISTS (
            SELECT FROM workhorse.consumer WHERE release = r.release AND expires_at > now()) AS is_live
        FROM workhorse.app_release r) known
    WHERE is_live OR seen_at > now() - interval '{_DAYS} days') recent
WHERE is_live OR place <= 5 ORDER BY first_seen_at
"""

# By the period's start, in seconds since 1970.
_Samples = Mapping[int, Sample]


class Regression(NamedTuple):
    task: str
    queue: str
    release: str
    previous_release: str
    difference: Difference

    @property
    def is_of_failures(self) -> bool:
        return self.difference.figure == "failure_rate"

    @property
    def in_words(self) -> str:
        figure, old, new, old_attempts, new_attempts = self.difference
        if self.is_of_failures:
            name, figures = "failure rate", [rate_in_words(new), rate_in_words(old)]
        else:
            name, figures = f"{figure} run time", [seconds_in_words(new), seconds_in_words(old)]
        return (
            f"The {name} of {self.task} in the queue {self.queue!r} is {figures[0]} under release "
            f"{self.release} ({new_attempts:,} attempts), against {figures[1]} under release "
            f"{self.previous_release} ({old_attempts:,})."
        )


def regressions(database: Database) -> list[Regression]:
    releases = {row[0]: row[1] for row in read(database, _RELEASES)}
    # Then no live release has an earlier one, as in an app that names none.
    if not any(list(releases.values())[1:]):
        return []
    now = int(totals_sql.now(database))
    recent = (now - _RECENT_SECONDS) // 600 * 600
    rows = [
        *totals_sql.by_period(database, totals_sql.Span((now // 86400 - _DAYS) * 86400, recent), [*releases]),
        *totals_sql.by_period(database, totals_sql.Span(recent, now + 60), [*releases], minutes=True),
    ]
    # Queue by queue, since a release may have reached only the queue that gets a task's larger calls.
    samples: dict[tuple[str, str], dict[str, dict[int, Sample]]] = collections.defaultdict(dict)
    for task, queue, release, start, succeeded, failed, bins in rows:
        sample = Sample(succeeded, failed, counts_by_step(bins))
        samples[task, queue].setdefault(release, {})[start] = sample
    found = []
    for key, by_release in sorted(samples.items()):
        if pair := _newest_and_previous(releases, by_release):
            periods = list(_periods(by_release[pair[1]], by_release[pair[0]], recent))
            found += [Regression(*key, *pair, difference) for difference in differences(periods)]
    return found


def _newest_and_previous(releases: Mapping[str, bool], ran: Mapping[str, _Samples]) -> tuple[str, str] | None:
    """For one task, since apps with releases of their own can share a database."""
    names = [name for name in releases if name in ran]
    # A release that has been rolled back is no longer a trouble.
    while names and not releases[names[-1]]:
        names.pop()
    if len(names) < 2:
        return None
    # Nor is it what the next one replaces.
    return names[-1], max(reversed(names[:-1]), key=lambda name: max(ran[name]))


def _periods(old: _Samples, new: _Samples, recent: int) -> Iterator[Period]:
    for start in sorted({*old, *new}):
        if start >= recent:
            yield Period(old.get(start), new.get(start))
        else:
            yield from (Period(old.get(start), None), Period(None, new.get(start)))
