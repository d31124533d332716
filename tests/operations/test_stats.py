import collections
import math
import random
from datetime import datetime, timedelta, timezone

import pytest

from celery_workhorse.db import audit, totals
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.stats import stats

ADD = """
INSERT INTO workhorse.uncounted_attempt
SELECT now() - %s * interval '1 s', %s, %s, %s, %s, %s, %s FROM generate_series(1, %s)
"""


def ended(
    site, count=1, *, ago=0, run=0.2, wait=2, task="send", version="1", queue="mail", outcome="succeeded"
):
    site.query(ADD, ago, run, wait, task, version, queue, outcome, count)


def housekeeping(site, admin):
    site.internal("SELECT workhorse.count_attempts()")
    while totals.tidy(admin.database):
        pass


@pytest.fixture
def admin(site, app):
    return Admin.at(site.url)


def test_two_versions_are_compared(site, console):
    ended(site, 98, run=0.02)
    ended(site, 2, run=8)
    site.internal("SELECT workhorse.count_attempts()")
    ended(site, 3, version="2", run=2, outcome="failed")
    ended(site, 1, version="2", run=2, queue="other")
    ended(site, 5, version="2", run=2, outcome="retried")
    ended(site, 1, version="2", run=None, wait=None, outcome="revoked")
    ended(site, task="echo", version="")
    ended(site, ago=7200, outcome="failed")

    first, second = console.json("stats", "--task=send", "--by=version")["groups"]
    counts = ("version", "queue", "attempts", "succeeded", "failed", "retried", "failure_rate")
    assert [first[name] for name in counts] == [1, None, 100, 100, 0, 0, 0]
    assert [second[name] for name in counts] == [2, None, 10, 1, 3, 5, 0.75]
    run = first["run_seconds"]
    assert (run["p50"], run["p95"], run["p99"]) == pytest.approx((0.02, 0.02, 8), rel=0.1)
    assert (run["mean"], second["run_seconds"]["mean"]) == pytest.approx((0.1796, 2))

    everything = console.json("stats")
    assert [(one["task"], one["version"], one["queue"]) for one in everything["groups"]] == [
        *[("send", 1, "mail"), ("send", 2, "mail"), ("echo", None, "mail"), ("send", 2, "other")]
    ]
    assert everything["total"]["attempts"] == 111
    assert console.json("stats", "--since=3h", "--until=1h")["total"]["failure_rate"] == 1
    assert console.json("stats", "--version=2", "--queue=other")["total"]["attempts"] == 1
    assert "100.0%" in console("stats")


def test_each_percentile_is_within_a_tenth_however_far_the_totals_are_rolled_up(site, admin):
    chance = random.Random(5)
    times = {"1": [0.114] * 10, "2": [0.232] * 10, "3": [*totals.BOUNDS]}
    for version in range(4, 30):
        middle, spread = 10 ** chance.uniform(-4, 4.5), chance.choice([0.01, 0.3, 1.5])
        times[str(version)] = [
            middle * chance.lognormvariate(0, spread) for _ in range(chance.randint(1, 300))
        ]
    for version, seconds in times.items():
        site.query(
            "INSERT INTO workhorse.uncounted_attempt SELECT now() - n %% 4 * interval '40 hours', one, one, "
            "'t', %s, 'q', 'succeeded' FROM unnest(%s::float8[]) WITH ORDINALITY given (one, n)",
            *(version, [*map(float, seconds)]),
        )
    for _ in range(2):
        groups = stats.summary(admin, stats.Filter(datetime.now(timezone.utc) - timedelta(days=9))).groups
        assert len(groups) == len(times)
        for one in groups:
            seconds = sorted(times[str(one.version)])
            exact = [seconds[math.ceil(part * len(seconds)) - 1] for part in (0.5, 0.95, 0.99)]
            assert one.run_seconds[1:] == one.wait_seconds[1:] == pytest.approx(exact, rel=0.1)
        housekeeping(site, admin)


def test_totals_without_bins_give_what_their_histograms_do(site, console):
    ended(site, 10, run=0.114)
    site.internal("SELECT workhorse.count_attempts()")
    site.query("UPDATE workhorse.attempt_total SET run_bins = DEFAULT")
    ended(site, 1, run=8)
    run = console.json("stats")["total"]["run_seconds"]
    assert (run["p50"], run["p99"]) == (pytest.approx(0.1825), pytest.approx(8, rel=0.1))


def test_a_span_that_cannot_work_says_why(console):
    assert "No attempt that matches" in console("stats", "--since=900d")
    assert "not before its end" in console("stats", "--since=1h", "--until=2h", code=2)
    assert "kept for 30 days" in console("stats", "--since=50d", "--until=40d", code=2)
    assert "neither an age" in console("stats", "--until=monday", code=2)


def test_any_span_has_exactly_its_attempts_however_far_they_are_rolled_up(site, admin):
    chance = random.Random(16)
    now = datetime.now(timezone.utc).replace(second=0, microsecond=0)
    ages = []

    def add():
        new = [int(40_000 ** chance.random()) + 1 for _ in range(60)]
        ages.extend(new)
        site.query(
            "INSERT INTO workhorse.uncounted_attempt SELECT %s - age * interval '1 minute', 0.2, 2, 't', '', "
            "'q', 'failed' FROM unnest(%s::integer[]) age",
            *(now, new),
        )

    def check():
        for _ in range(6):
            newest, oldest = sorted(chance.sample(sorted({*ages}), 2))
            selected = stats.Filter(*(now - timedelta(minutes=age) for age in (oldest, newest)))
            summary = stats.summary(admin, selected)
            steps = stats.over_time(admin, selected, stats.FIELDS, summary.groups)
            for asked, given in zip(selected[:2], summary[:2], strict=True):
                assert abs(asked - given) < timedelta(minutes=1 if now - asked <= timedelta(days=2) else 60)
            assert summary.since <= selected.since < selected.until <= summary.until
            every = (now - timedelta(minutes=age) for age in ages)
            times = [at for at in every if summary.since <= at < summary.until]
            expected = collections.Counter(max(one.start for one in steps if one.start <= at) for at in times)
            assert summary.total.failed == len(times)
            assert summary.total.run_seconds.mean == pytest.approx(0.2)
            assert summary.total.wait_seconds.p50 == pytest.approx(2, rel=0.1)
            assert {
                one.start: one.figures[0].attempts for one in steps if one.figures[0].attempts
            } == expected
        rows = site.query("SELECT minute, minutes, attempts FROM workhorse.stats_view")
        assert sum(attempts for *_, attempts in rows) == len(ages)
        for start, minutes, _ in rows:
            assert any(0 <= (now - start) / timedelta(minutes=1) - age < minutes for age in ages)

    add()
    check()
    site.internal("SELECT workhorse.count_attempts()")
    assert totals.tidy(admin.database)
    check()
    # These come late, to periods that are rolled up and to others that are not yet.
    add()
    site.internal("SELECT workhorse.count_attempts()")
    check()
    housekeeping(site, admin)
    check()
    # And these to hours whose minutes are gone.
    add()
    site.internal("SELECT workhorse.count_attempts()")
    check()
    housekeeping(site, admin)
    check()
    assert stats.summary(admin, stats.Filter(now - timedelta(days=29))).total.attempts == len(ages)


def test_old_minutes_are_kept_only_as_hours(site, admin):
    # As release 0.2 has stored them: with no bins and no release.
    site.query(
        "INSERT INTO workhorse.attempt_total SELECT date_trunc('minute', now()) - n * interval '1 minute', "
        "'t', '', 'q', 'failed', 3, 1.5, 0, '{0,3}', '{3}' FROM generate_series(1, 10 * 1440) n"
    )
    by_hour = (
        "SELECT date_trunc('hour', minute), sum(attempts), sum(run_seconds), sum(run_histogram[2]) "
        "FROM workhorse.stats_view GROUP BY 1 ORDER BY 1"
    )
    before = site.query(by_hour)
    while totals.tidy(admin.database):
        assert site.query("SELECT sum(attempts) FROM workhorse.stats_view") == [(3 * 10 * 1440,)]
    assert site.query(by_hour) == before
    assert 48 * 60 <= site.count("attempt_total") <= 50 * 60
    assert site.count("attempt_rollup") <= 50 * 6 + 10 * 25
    assert site.count("stats_view WHERE minutes = 60") in (8 * 24, 8 * 24 + 1)

    # A short span in those hours is drawn by the hour, and not as one minute with all of its attempts.
    since = datetime.now(timezone.utc).replace(minute=20) - timedelta(days=5)
    selected = stats.Filter(since, since + timedelta(hours=1))
    steps = stats.over_time(admin, selected, ["task"], stats.summary(admin, selected, ["task"]).groups)
    assert [(one.seconds, one.figures[0].attempts) for one in steps] == [(3600, 180)] * 2


def test_releases_are_compared_however_far_the_totals_are_rolled_up(site, admin, console):
    for ago in (0, 3 * 3600, 4 * 86400):
        ended(site, 2, ago=ago, outcome="failed")
        site.query("UPDATE workhorse.uncounted_attempt SET release = 'b' WHERE outcome = 'failed'")
        ended(site, 3, ago=ago)
    for _ in range(2):
        groups = console.json("stats", "--by=release", "--since=9d")["groups"]
        assert [(one["release"], one["attempts"], one["failed"]) for one in groups] == [
            (None, 9, 0),
            ("b", 6, 6),
        ]
        assert console.json("stats", "--release=b", "--since=9d")["total"]["attempts"] == 6
        assert len(console.json("stats")["groups"]) == 1
        in_view = site.query("SELECT release, sum(attempts) FROM workhorse.stats_view GROUP BY 1 ORDER BY 1")
        assert in_view == [("b", 6), (None, 9)]
        housekeeping(site, admin)


def test_what_is_too_old_is_pruned_and_nothing_else(site, admin):
    ended(site, ago=33 * 86400)
    ended(site, 2, ago=29 * 86400)
    site.query("UPDATE workhorse.uncounted_attempt SET worker = 'celery@gone'")
    ended(site, 4, ago=29 * 86400)
    ended(site, 8, ago=900)
    site.query("UPDATE workhorse.uncounted_attempt SET worker = 'celery@here' WHERE worker IS NULL")
    housekeeping(site, admin)
    # Whether the latest are in a full hour yet depends on the time of day.
    hours = "workhorse.attempt_rollup WHERE seconds = 3600 AND start < now() - interval '1 day'"
    assert site.query(f"SELECT sum(attempts) FROM {hours}") == [(6,)]
    assert site.query("SELECT hostname, attempts FROM workhorse.attempt_counter") == [("here", 12)]

    site.query("TRUNCATE workhorse.audit")
    site.query(
        "INSERT INTO workhorse.audit (at, actor, action, subject) SELECT now() - interval '1 day' * "
        "CASE WHEN n <= 1500 THEN 366 ELSE 364 END, 'ann', 'pause', 'q' FROM generate_series(1, 1502) n"
    )
    assert [audit.prune(admin.database), audit.prune(admin.database), site.count("audit")] == [True, False, 2]


def test_python_and_sql_agree_on_the_buckets_and_the_periods(site, app):
    assert site.internal("SELECT workhorse.histogram_bounds(), workhorse.rollup_lengths()") == [
        (list(totals.BOUNDS), list(totals.LENGTHS))
    ]
