"""Percentiles from a histogram, and from the bins that divide its buckets: db/functions/time_bin.sql."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from celery_workhorse.db.totals import BOUNDS


def percentiles(histogram: Sequence[int], bins: Sequence[int], parts: Sequence[float]) -> Iterator[float]:
    by_bucket: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for value in bins:
        count, number = divmod(value, 65536)
        bucket, step = divmod(number, 256)
        by_bucket[bucket][step] += count
    totals = list(itertools.accumulate(histogram))
    for part in parts:
        rank = part * totals[-1]
        bucket = next(n for n, total in enumerate(totals) if total >= rank)
        yield _in_bucket(
            bucket, rank - totals[bucket] + histogram[bucket], histogram[bucket], by_bucket[bucket]
        )


def counts_by_step(bins: Sequence[int]) -> dict[int, int]:
    """Without regard to buckets."""
    counts: dict[int, int] = {}
    for value in bins:
        counts[value & 255] = counts.get(value & 255, 0) + (value >> 16)
    return counts


def seconds_of_step(step: int) -> float:
    """Its middle."""
    return 2 ** ((step + 0.5) / 5) / 1e6


def _in_bucket(bucket: int, rank: float, count: int, steps: Mapping[int, int]) -> float:
    lower, upper = (0, *BOUNDS, math.inf)[bucket : bucket + 2]
    if not steps:
        # Totals of release 0.2 have no bins. As in Prometheus, their times are taken to be spread evenly.
        return lower if math.isinf(upper) else lower + (upper - lower) * rank / count
    # Where only some of the bucket's attempts are in bins, those speak for all.
    rank *= sum(steps.values()) / count
    for step in sorted(steps):
        if (rank := rank - steps[step]) <= 0:
            break
    start, end = (2 ** (edge / 5) / 1e6 for edge in (step, step + 1))
    return math.sqrt(max(start, lower) * min(end, upper))
