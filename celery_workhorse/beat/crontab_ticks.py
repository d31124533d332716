"""The instants that a crontab names in a time zone, also where a clock change skips or repeats a time."""

import array
import bisect
import functools
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from celery_workhorse.db.errors import ConfigurationError

_DAY = timedelta(days=1)
_MINUTE = timedelta(minutes=1)

# The 29th of February can take forty years to fall on a given day of the week.
_SEARCH_DAYS = 41 * 366


class CrontabTicks:
    """All instants are in UTC. The zone None is the machine's own."""

    def __init__(self, crontab: Any, zone: tzinfo | None) -> None:
        self._crontab = crontab
        self._zone = zone
        # Such a crontab names a pace and no time of day, so it keeps that pace through a clock change.
        self._is_every_hour = len(crontab.hour) == 24
        self._seconds = sorted(
            3600 * hour + 60 * minute for hour in crontab.hour for minute in crontab.minute
        )
        # A tick asks for yesterday's and today's several times, and many schedules may share one crontab.
        self._ticks_of = functools.lru_cache(maxsize=4)(self._find_ticks)

    def first_after(self, moment: datetime) -> datetime:
        at = moment.timestamp()
        ticks = next(ticks for ticks in self._days(moment, _DAY) if ticks and ticks[-1] > at)
        return datetime.fromtimestamp(ticks[bisect.bisect(ticks, at)], timezone.utc)

    def last_until(self, moment: datetime) -> datetime:
        at = moment.timestamp()
        ticks = next(ticks for ticks in self._days(moment, -_DAY) if ticks and ticks[0] <= at)
        return datetime.fromtimestamp(ticks[bisect.bisect(ticks, at) - 1], timezone.utc)

    def _days(self, moment: datetime, step: timedelta) -> Iterator[Sequence[int]]:
        """The ticks of each matching day. It starts a day early, since a clock change can cross midnight."""
        day, crontab = self._wall_time(moment).date() - step, self._crontab
        for _ in range(_SEARCH_DAYS):
            if (
                day.month in crontab.month_of_year
                and day.day in crontab.day_of_month
                and day.isoweekday() % 7 in crontab.day_of_week
            ):
                yield self._ticks_of(day)
            day += step
        raise ConfigurationError(f"No date and time match {crontab!r}.")

    def _find_ticks(self, day: date) -> Sequence[int]:
        """As Unix times, in order."""
        # A wall time is written as if it were in UTC, so that its instant is that minus an offset.
        midnight = datetime.combine(day, time(), timezone.utc)
        offsets = {self._wall_time(near) - near for near in (midnight - _DAY, midnight + 2 * _DAY)}
        if len(offsets) == 1:
            start = int((midnight - offsets.pop()).timestamp())
            return array.array("q", [start + seconds for seconds in self._seconds])
        ticks: set[datetime] = set()
        for wall_time in (midnight + timedelta(seconds=seconds) for seconds in self._seconds):
            instants = self._instants(wall_time, offsets)
            if self._is_every_hour:
                ticks.update(instants)
                continue
            while not instants:
                wall_time += _MINUTE
                instants = self._instants(wall_time, offsets)
            ticks.add(min(instants))
        return array.array("q", sorted(int(tick.timestamp()) for tick in ticks))

    def _instants(self, wall_time: datetime, offsets: set[timedelta]) -> list[datetime]:
        """None for a time that is skipped, and two for one that is repeated."""
        return [wall_time - offset for offset in offsets if self._wall_time(wall_time - offset) == wall_time]

    def _wall_time(self, instant: datetime) -> datetime:
        return instant.astimezone(self._zone).replace(tzinfo=timezone.utc)
