"""Whether a task fares clearly worse under one release than under another. Knows no database.

Each question becomes one of counts: how many attempts failed, or how many took longer than some time. So a
few very long runs weigh no more than any others. There are two comparisons:

- Side by side, each minute is compared only with itself, so an outage that hits both releases cancels out.
- Before and after, an outage would look like a bad release. So the difference must have come with it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from celery_workhorse.operations.stats.chance import Count, chance_of_as_many, odds_ratio
from celery_workhorse.operations.stats.percentiles import seconds_of_step

# So low because each of some hundred tasks is looked at again and again after each deploy.
_CHANCE = 1e-6

# Far less is asked of a sign that something else is to blame.
_UNUSUAL = 0.01

# With enough attempts any difference is beyond chance, so it must also be large enough to matter.
_TIMES_WORSE = 2
_LEAST_RATE = 0.01
_LEAST_SECONDS = 0.05

# The latest so many attempts of the old release tell a rate of 1% well enough, and older ones only mislead.
_BASELINE_ATTEMPTS = 2000

_PERCENTILES = {"p50": 0.5, "p95": 0.95}


class Sample(NamedTuple):
    """The attempts of one task under one release."""

    succeeded: int
    failed: int
    # How many of the successes took each time, by the steps of db/functions/time_bin.sql.
    steps: Mapping[int, int]


class Period(NamedTuple):
    """It has both releases only if they ran in the same minute."""

    old: Sample | None
    new: Sample | None


class Difference(NamedTuple):
    # "failure_rate", from 0 to 1, or the run time's "p50" or "p95", in seconds.
    figure: str
    old: float
    new: float
    old_attempts: int
    new_attempts: int


_Counting = Callable[[Sample], Count]


def differences(periods: Sequence[Period]) -> list[Difference]:
    """At most one for failures and one for the run time. ``periods`` has the oldest first."""
    olds, news = [old for old, _ in periods if old], [new for _, new in periods if new]
    shared = [(old, new) for old, new in periods if old and new]
    found: dict[bool, Difference] = {}
    for pairs in (shared, [(_added(_baseline(olds)), _added(news))]):
        for difference, count in _large_differences(*(_added([pair[n] for pair in pairs]) for n in (0, 1))):
            strata = [(count(old), count(new)) for old, new in pairs]
            if odds_ratio(strata) >= _TIMES_WORSE and chance_of_as_many(strata) < _CHANCE:
                gap = _Gap(periods, count, strata)
                if gap.lasts() and (pairs is shared or gap.came_with_release()):
                    found.setdefault(count is _failures, difference)
    return sorted(found.values())


def _baseline(olds: Sequence[Sample]) -> Iterator[Sample]:
    attempts = 0
    for old in reversed(olds):
        yield old
        if (attempts := attempts + old.succeeded + old.failed) >= _BASELINE_ATTEMPTS:
            return


def _added(samples: Iterable[Sample]) -> Sample:
    succeeded = failed = 0
    steps: dict[int, int] = {}
    for sample in samples:
        succeeded += sample.succeeded
        failed += sample.failed
        for step, count in sample.steps.items():
            steps[step] = steps.get(step, 0) + count
    return Sample(succeeded, failed, steps)


def _large_differences(old: Sample, new: Sample) -> Iterator[tuple[Difference, _Counting]]:
    """Each with the way to count the attempts that make it up."""
    before, after = _failures(old), _failures(new)
    if before.total and after.rate >= before.rate + _LEAST_RATE:
        yield Difference("failure_rate", before.rate, after.rate, before.total, after.total), _failures
    if not (old.steps and new.steps):
        return
    for figure, low, high in zip(_PERCENTILES, _percentile_steps(old), _percentile_steps(new), strict=True):
        quick, slow = seconds_of_step(low), seconds_of_step(high)
        # Rounding must not hide an exact doubling.
        if round(slow / quick, 6) >= _TIMES_WORSE and slow - quick >= _LEAST_SECONDS:
            difference = Difference(figure, quick, slow, old.succeeded, new.succeeded)
            yield difference, functools.partial(_longer_than, (low + high) // 2)


def _percentile_steps(sample: Sample) -> Iterator[int]:
    steps, total, seen, step = iter(sorted(sample.steps)), sum(sample.steps.values()), 0, 0
    for part in _PERCENTILES.values():
        while seen < part * total:
            step = next(steps)
            seen += sample.steps[step]
        yield step


def _failures(sample: Sample) -> Count:
    return Count(sample.failed, sample.succeeded + sample.failed)


def _longer_than(limit: int, sample: Sample) -> Count:
    steps = sample.steps
    return Count(sum(count for step, count in steps.items() if step > limit), sum(steps.values()))


class _Gap:
    """The gap between two rates. It counts as seen in a part of the attempts if half of it is there."""

    def __init__(self, periods: Sequence[Period], count: _Counting, strata: Sequence[tuple[Count, Count]]):
        self._periods = [(old and count(old), new and count(new)) for old, new in periods]
        self._olds = [old for old, _ in self._periods if old and old.total]
        self._news = [new for _, new in self._periods if new and new.total]
        # The old release's rate as if its attempts had been spread over time as the new one's were.
        compared = Count.added(new for old, new in strata if old.total)
        old, new = sum(old.rate * new.total for old, new in strata) / compared.total, compared.rate
        self._old_rate, self._half = old, max(new - old, _LEAST_RATE) / 2
        # With so many attempts, chance hides half of the gap about once in a hundred times.
        self._enough = max(5, 5 * (old * (1 - old) + new * (1 - new)) / self._half**2)
        self._new_part = min(self._enough, Count.added(self._news).total / 3)

    def lasts(self) -> bool:
        """Not so after a burst or a cold start, nor if the old release was as bad when it last ran."""
        old, new = _first_rate(self._olds[::-1], self._enough), _first_rate(self._news[::-1], self._new_part)
        return new - old >= self._half

    def came_with_release(self) -> bool:
        limit = self._old_rate + self._half
        if _first_rate(self._news, self._new_part) < limit:
            return False
        # It may have begun just before the deploy.
        *earlier, last = self._olds
        if earlier and last.rate >= limit and chance_of_as_many([(Count.added(earlier), last)]) < _UNUSUAL:
            return False
        # What the old release did in the same minutes says more than what it did before.
        expected = sum(
            new.total * (old.rate if old and old.total else self._old_rate)
            for old, new in self._periods
            if new
        )
        new = Count.added(self._news)
        if new.rate - expected / new.total < self._half:
            return False
        # A task that has had such spells before must now stay in one for longer.
        return len(self._news) > sum(old.total >= self._enough and old.rate >= limit for old in self._olds)


def _first_rate(counts: Iterable[Count], attempts: float) -> float:
    """The rate of the first so many attempts, or of all if they are fewer."""
    bad = taken = 0.0
    for count in counts:
        part = min(count.total, attempts - taken)
        bad, taken = bad + part * count.rate, taken + part
    return bad / taken if taken else math.nan
