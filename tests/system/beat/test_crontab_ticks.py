"""The instants of a crontab, against a walk through every minute."""

import os
import random
import time
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab

from celery_workhorse.beat.crontab_ticks import CrontabTicks
from tests.system.beat.clock import utc

MINUTE = timedelta(minutes=1)


def ticks_between(ticks, start, end):
    found = []
    while (start := ticks.first_after(start)) <= end:
        assert ticks.last_until(start) == ticks.last_until(start + MINUTE / 2) == start
        assert not found or ticks.last_until(start - MINUTE / 2) == found[-1]
        found.append(start)
    return found


@pytest.mark.parametrize(
    ("day", "minute", "hour", "expected"),
    [
        ("2031-03-30", "30", "2", "03:00+02"),
        ("2031-03-30", "*/15", "2", "03:00+02"),
        ("2031-03-30", "0", "2,3", "03:00+02"),
        ("2031-03-30", "30", "*", "01:30+01 03:30+02 04:30+02"),
        ("2031-10-26", "30", "2", "02:30+02"),
        ("2031-10-26", "0", "*/2", "02:00+02"),
        ("2031-10-26", "*/30", "2-3", "02:00+02 02:30+02 03:00+01 03:30+01"),
        ("2031-10-26", "*/30", "*", "02:00+02 02:30+02 02:00+01 02:30+01 03:00+01 03:30+01"),
    ],
)
def test_the_clock_changes_of_berlin(day, minute, hour, expected):
    zone, midnight = ZoneInfo("Europe/Berlin"), utc(day)
    ticks = CrontabTicks(crontab(minute, hour), zone)
    found = ticks_between(ticks, midnight - MINUTE, midnight + 179 * MINUTE)
    assert " ".join(f"{tick.astimezone(zone):%H:%M%z}"[:-2] for tick in found) == expected


def walk(schedule, zone, start, end):
    """A time of day is due when the wall clock first reaches or passes it; a pace, whenever it shows it."""

    def matches(wall):
        return (
            wall.minute in schedule.minute
            and wall.hour in schedule.hour
            and wall.isoweekday() % 7 in schedule.day_of_week
        )

    reached = start.astimezone(zone).replace(tzinfo=None)
    while (start := start + MINUTE) <= end:
        wall = start.astimezone(zone).replace(tzinfo=None)
        passed = [reached + n * MINUTE for n in range(1, (wall - reached) // MINUTE + 1)]
        if any(map(matches, [wall] if len(schedule.hour) == 24 else passed)):
            yield start
        reached = max(reached, wall)


@pytest.mark.parametrize(
    ("zone", "days"),
    [
        ("America/New_York", ["2031-03-09", "2031-11-02"]),
        ("America/Santiago", ["2024-04-07", "2024-09-08"]),  # At midnight.
        ("America/Nuuk", ["2025-03-30", "2025-10-26"]),  # Skips the last hour of a day.
        ("Australia/Lord_Howe", ["2024-04-06", "2024-10-05"]),  # By half an hour.
        ("Pacific/Apia", ["2011-12-30"]),  # Skipped a whole day.
        ("Asia/Kathmandu", ["2031-01-01"]),
    ],
)
def test_any_crontab_in_any_zone(zone, days):
    chance, zone, total = random.Random(zone), ZoneInfo(zone), 0
    for day in days * 6:
        hours = chance.choice(["*", {0, 2, 23}, {1}, set(chance.sample(range(24), 6))])
        schedule = crontab(set(chance.sample(range(0, 60, 15), 2)), hours, set(chance.sample(range(7), 6)))
        start, end = utc(day) - timedelta(hours=20), utc(day) + timedelta(hours=30)
        expected = list(walk(schedule, zone, start, end))
        assert ticks_between(CrontabTicks(schedule, zone), start, end) == expected, schedule
        total += len(expected)
    assert total > 20


def test_a_date_that_comes_once_in_decades():
    ticks = CrontabTicks(crontab(0, 0, "mon", 29, 2), ZoneInfo("UTC"))
    assert ticks.first_after(utc("2072-03-01")) == utc("2112-02-29")


def test_the_machines_own_zone(request, monkeypatch):
    request.addfinalizer(time.tzset)
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "TZ", "America/New_York")
        time.tzset()
        ticks = CrontabTicks(crontab(30, 1), None)
        found = ticks_between(ticks, utc("2031-11-02"), utc("2031-11-04"))
    assert found == [utc("2031-11-02 05:30"), utc("2031-11-03 06:30")]
