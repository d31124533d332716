"""The exact Cochran-Mantel-Haenszel test, which is Fisher's for one stratum.

A stratum is the counts of the old and of the new release in one span of time.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Above this variance the normal distribution is close enough, and the exact sum takes long.
_LARGEST_EXACT_VARIANCE = 100

# Far below any chance that is asked about.
_NEGLIGIBLE = 1e-14


class Count(NamedTuple):
    bad: int
    total: int

    @property
    def rate(self) -> float:
        return self.bad / self.total if self.total else 0

    @classmethod
    def added(cls, counts: Iterable["Count"]) -> "Count":
        return cls._make(map(sum, zip(*counts, strict=True)))


def odds_ratio(strata: Sequence[tuple[Count, Count]]) -> float:
    worse = better = 0.0
    for old, new in strata:
        if total := old.total + new.total:
            worse += new.bad * (old.total - old.bad) / total
            better += old.bad * (new.total - new.bad) / total
    return worse / better if better else math.inf if worse else 1


def chance_of_as_many(strata: Sequence[tuple[Count, Count]]) -> float:
    """That the new release gets so many of the bad attempts, if the releases are alike."""
    draws = [_Draw(old.total + new.total, old.bad + new.bad, new.total) for old, new in strata]
    seen = sum(new.bad for _, new in strata)
    mean, variance = sum(draw.mean for draw in draws), sum(draw.variance for draw in draws)
    if not variance:
        return 1
    deviations = (seen - 0.5 - mean) / math.sqrt(variance)
    # Near the mean, the chance is large by either method.
    if variance > _LARGEST_EXACT_VARIANCE or deviations < 2:
        return math.erfc(deviations / math.sqrt(2)) / 2
    chances = {0: 1.0}
    for draw in draws:
        added: dict[int, float] = collections.defaultdict(float)
        for more, chance in draw.chances():
            for count, so_far in chances.items():
                added[count + more] += so_far * chance
        chances = {count: chance for count, chance in added.items() if chance > _NEGLIGIBLE}
    return sum(chance for count, chance in chances.items() if count >= seen)


class _Draw(NamedTuple):
    """The hypergeometric distribution of the bad attempts among those that were drawn."""

    total: int
    bad: int
    drawn: int

    @property
    def mean(self) -> float:
        return self.bad * self.drawn / max(1, self.total)

    @property
    def variance(self) -> float:
        total = self.total
        return self.mean * (total - self.bad) * (total - self.drawn) / max(1, total * (total - 1))

    def chances(self) -> Iterator[tuple[int, float]]:
        good, reach = self.total - self.bad, 10 + 10 * math.sqrt(self.variance)
        least = max(0, self.drawn - good, int(self.mean - reach))
        for count in range(least, min(self.bad, self.drawn, int(self.mean + reach)) + 1):
            ways = _log_ways(self.bad, count) + _log_ways(good, self.drawn - count)
            yield count, math.exp(ways - _log_ways(self.total, self.drawn))


def _log_ways(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
