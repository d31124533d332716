"""Simulated rollouts, for the check ``regression``. ``python -m tools.rollouts`` prints how it does."""

import collections
import functools
import math
import random
from typing import NamedTuple

from celery_workhorse.operations.stats.comparison import Period, Sample, differences

TASKS = 150

# The new release's share of the calls, minute by minute. The last minute is still running.
SHARES = {
    "canary": (0.1,) * 10,
    "side by side": (0.5,) * 10,
    "rolling": (0.1, 0.3, 0.5, 0.7, 0.9, 1, 1, 1, 1, 1),
    "replaced": (1,) * 10,
}
_MINUTES_BEFORE = 5

# For as long as it lasts, its totals are the same as those of a real change.
LIKE_A_BAD_RELEASE = "an outage that began in the minute in which all workers were replaced"

# Drawing each attempt anew would take an hour, so a minute's run times are one of so many draws.
_DRAWS = 100


class Task(NamedTuple):
    calls_a_minute: float
    failure_rate: float
    times: str


class Change(NamedTuple):
    more_failures: float = 0
    times_slower: float = 1
    # Of the runs.
    slowed_part: float = 1


NO_CHANGE = Change()

_TIMES = {
    "even": lambda chance: 0.2 * chance.lognormvariate(0, 0.3),
    "skewed": lambda chance: 0.2 * chance.lognormvariate(0, 1.5),
    # It has no mean.
    "Pareto": lambda chance: 0.1 * chance.paretovariate(0.9),
    # A cache that is hit half of the time, so the median is either.
    "two kinds": lambda chance: chance.choice((0.005, 2)) * chance.lognormvariate(0, 0.2),
}


def any_task(chance: random.Random) -> Task:
    rate = chance.choice((0, 0, 0.001, 0.01, 0.05, 0.3))
    return Task(10 ** chance.uniform(-1.5, 3), rate, chance.choice([*_TIMES]))


def _poisson(chance: random.Random, mean: float) -> int:
    if mean > 30:
        return max(0, round(chance.gauss(mean, math.sqrt(mean))))
    count, left = 0, mean
    while (left := left - chance.expovariate(1)) > 0:
        count += 1
    return count


@functools.cache
def _steps(times: str, count: int, change: Change, draw: int) -> collections.Counter[int]:
    chance = random.Random(repr((times, count, change, draw)))
    seconds = (
        _TIMES[times](chance) * (change.times_slower if chance.random() < change.slowed_part else 1)
        for _ in range(count)
    )
    return collections.Counter(int(5 * math.log2(one * 1e6)) for one in seconds)


def _sample(chance: random.Random, task: Task, calls: float, outage: float, change: Change) -> Sample | None:
    rate = 1 - (1 - task.failure_rate - change.more_failures) * (1 - outage)
    succeeded, failed = _poisson(chance, calls * (1 - rate)), _poisson(chance, calls * rate)
    if not succeeded + failed:
        return None
    # The nearest of a few sizes, which are a quarter apart.
    size = succeeded and round(1.25 ** round(math.log(succeeded, 1.25)))
    steps = _steps(task.times, size, change._replace(more_failures=0), chance.randrange(_DRAWS))
    return Sample(succeeded, failed, steps)


def periods(
    chance: random.Random,
    task: Task,
    kind: str,
    change: Change = NO_CHANGE,
    outage: dict[int, float] | None = None,
) -> list[Period]:
    """``outage`` has the part of all calls that fail in some minutes, counted from the rollout's first."""
    outage, found = outage or {}, []
    for minute, share in enumerate((0,) * _MINUTES_BEFORE + SHARES[kind], -_MINUTES_BEFORE):
        old, new = (
            _sample(chance, task, task.calls_a_minute * part, outage.get(minute, 0), own) if part else None
            for part, own in ((1 - share, NO_CHANGE), (share, change))
        )
        found.append(Period(old, new))
    # A rare task's earlier days.
    earlier = _sample(chance, task, min(task.calls_a_minute * 1440, 1000), 0, NO_CHANGE)
    return [Period(earlier, None), *found]


def is_named(all_periods: list[Period], minutes: int) -> bool:
    return bool(differences(all_periods[: 1 + _MINUTES_BEFORE + minutes]))


def false_alarms(rollouts: int, looks: tuple[int, ...], seed: int = 29) -> collections.Counter[str]:
    """The tasks that are named after any of these minutes, by cause. Nothing has changed.

    In every fifth rollout, a third party fails the calls of a tenth of the tasks for one to three minutes.
    """
    chance, alarms = random.Random(seed), collections.Counter()
    for number in range(rollouts):
        kind, outage = [*SHARES][number % len(SHARES)], {}
        if number % 5 == 0:
            start = chance.randrange(-_MINUTES_BEFORE, 10)
            outage = dict.fromkeys(range(start, start + chance.randint(1, 3)), chance.choice((0.2, 0.5, 1)))
        for task in range(TASKS):
            hit = outage if task < TASKS / 10 else {}
            drawn = periods(chance, any_task(chance), kind, outage=hit)
            if any(is_named(drawn, minutes) for minutes in looks):
                cause = "chance" if not hit else "an outage"
                alarms[LIKE_A_BAD_RELEASE if kind == "replaced" and min(hit, default=1) == 0 else cause] += 1
    return alarms


def power(task: Task, kind: str, change: Change, minutes: int, trials: int = 200) -> float:
    chance = random.Random(29)
    return sum(is_named(periods(chance, task, kind, change), minutes) for _ in range(trials)) / trials


CHANGES = {
    "0% to 10% fail": (0, "skewed", Change(0.1)),
    "0% to 100% fail": (0, "skewed", Change(1)),
    "1% to 5% fail": (0.01, "skewed", Change(0.04)),
    "5% to 15% fail": (0.05, "skewed", Change(0.1)),
    "3 times as slow, skewed": (0, "skewed", Change(times_slower=3)),
    "3 times as slow, Pareto": (0, "Pareto", Change(times_slower=3)),
    "1 run in 10 is 10 times as slow": (0, "even", Change(0, 10, 0.1)),
}


def main() -> None:
    print("The part of real changes that is named after 2 and after 10 minutes, by calls a minute:")
    for name, (rate, times, change) in CHANGES.items():
        for kind in ("side by side", "replaced"):
            cells = (
                f"{calls}: "
                + "/".join(f"{power(Task(calls, rate, times), kind, change, after):.0%}" for after in (2, 10))
                for calls in (1, 10, 100, 1000)
            )
            print(f"{name:32}{kind:14}", *(f"{cell:16}" for cell in cells))
    alarms = false_alarms(1000, (2, 5, 10))
    print(f"False alarms in 1,000 rollouts of {TASKS} tasks: {alarms.total()}", dict(alarms))


if __name__ == "__main__":
    main()
