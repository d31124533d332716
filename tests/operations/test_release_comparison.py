"""When a difference between two releases is clear. ``python -m tools.rollouts`` prints the figures."""

import itertools
import math
import random

import pytest

from celery_workhorse.operations.stats.chance import Count, chance_of_as_many
from celery_workhorse.operations.stats.comparison import Period, Sample, differences
from tools import rollouts


def failing(failed, of=200):
    return Sample(of - failed, failed, {})


def before_and_after(old, new):
    return [*(Period(failing(n), None) for n in old), *(Period(None, failing(n)) for n in new)]


def test_the_chance_is_that_of_counting_every_way_to_share_the_failures_out():
    strata = [(Count(0, 5), Count(3, 4)), (Count(1, 6), Count(3, 3)), (Count(0, 0), Count(1, 2))]
    ways = [
        [
            sum(attempt < new.total for attempt in failed)
            for failed in itertools.combinations(range(old.total + new.total), old.bad + new.bad)
        ]
        for old, new in strata
    ]
    as_many = sum(sum(each) >= 7 for each in itertools.product(*ways))
    assert chance_of_as_many(strata) == pytest.approx(as_many / math.prod(map(len, ways)))


@pytest.mark.parametrize(
    ("old", "new", "is_named"),
    [
        pytest.param([0] * 9, [20] * 9, True, id="from its start"),
        pytest.param([0, 200, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], [20] * 3, True, id="after an earlier outage"),
        pytest.param([0] * 9, [0, 0, 0, 200, 200], False, id="an outage that began later"),
        pytest.param([0] * 8 + [200], [200] * 3, False, id="an outage that began before"),
        pytest.param([0] * 9, [200, 200, 0], False, id="an outage that is over"),
        pytest.param([0, 200] * 3 + [0] * 12, [200], False, id="a bad batch, as there were before"),
        pytest.param([0] * 9, [1] * 500, False, id="too little to matter"),
        pytest.param([20] * 9, [0] * 9, False, id="better"),
    ],
)
def test_a_release_that_has_replaced_another(old, new, is_named):
    assert bool(differences(before_and_after(old, new))) == is_named


def test_an_outage_that_hits_both_releases_neither_raises_it_nor_hides_it():
    def rollout(rate):
        # The new release has most of the calls by the time of the outage.
        calm = [Period(failing(0, 900), failing(int(rate * 100), 100))] * 8
        return [*calm, *[Period(failing(50, 100), failing(int(450 + 450 * rate), 900))] * 2]

    assert differences(rollout(0)) == []
    assert [one.figure for one in differences(rollout(0.3))] == ["failure_rate"]


def test_a_few_very_long_runs_and_a_few_milliseconds_do_not_raise_it():
    def figures(old, new):
        return [one.figure for one in differences([Period(Sample(1000, 0, old), Sample(1000, 0, new))])]

    assert figures({85: 1000}, {85: 970, 160: 30}) == []
    assert figures({85: 1000}, {85: 900, 160: 100}) == ["p95"]
    assert figures({50: 1000}, {65: 1000}) == []


@pytest.mark.parametrize("kind", ["side by side", "replaced"])
@pytest.mark.parametrize("name", rollouts.CHANGES)
def test_real_changes_are_named(name, kind):
    rate, times, change = rollouts.CHANGES[name]
    assert rollouts.power(rollouts.Task(300, rate, times), kind, change, minutes=10, trials=10) >= 0.8


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_a_thousand_rollouts_with_no_change_raise_at_most_ten_alarms():
    alarms = rollouts.false_alarms(1000, looks=(2, 5, 10))
    assert alarms.total() - alarms[rollouts.LIKE_A_BAD_RELEASE] <= 10


def test_even_an_outage_that_began_with_the_deploy_is_not_named_once_it_is_over():
    chance = random.Random(1)
    periods = rollouts.periods(chance, rollouts.Task(100, 0.01, "even"), "replaced", outage={0: 1, 1: 1})
    assert [rollouts.is_named(periods, minutes) for minutes in (2, 4, 10)] == [True, False, False]
