"""The times of a stored schedule: from what ``set_schedule`` is given, and back to a timetable."""

import datetime
import functools
import zoneinfo
from typing import Any, NamedTuple

from celery import schedules

from celery_workhorse.beat import cron_strings
from celery_workhorse.beat.beat_entries import Times
from celery_workhorse.beat.timetables import Crontab, Interval, behaves_as
from celery_workhorse.db.errors import ConfigurationError

# A microsecond is what the database can tell apart. A century keeps each tick within what Python can hold.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1e-6, 100 * 366 * 86400


class Parsed(NamedTuple):
    # Celery's own kind of schedule, for the monitors that read it from an entry.
    schedule: Any
    timetable: Crontab | Interval


def times_of(app: Any, schedule: Any, timezone: Any) -> Times:
    zone = None if timezone is None else _zone_name(timezone)
    if behaves_as(schedule, schedules.crontab):
        zone = zone or (_zone_name(schedule.now().tzinfo) if schedule.nowfun else None)
        schedule = cron_strings.as_text(schedule)
    elif behaves_as(schedule, schedules.schedule) and not schedule.relative:
        schedule = schedule.run_every
    if isinstance(schedule, str):
        return Times(" ".join(schedule.split()), zone or _zone_name(app.timezone))
    seconds = schedule.total_seconds() if isinstance(schedule, datetime.timedelta) else schedule
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        kind = "a relative interval" if getattr(schedule, "relative", False) else type(schedule).__name__
        raise ConfigurationError(
            f"A stored schedule must be a cron string, a crontab, seconds or a timedelta, not {kind}."
        )
    if not _SHORTEST_SECONDS <= seconds <= _LONGEST_SECONDS:
        raise ConfigurationError(f"An interval must be above 0 and at most 100 years, not {seconds} seconds.")
    return Times(seconds=float(seconds))


def _zone_name(timezone: Any) -> str:
    if timezone == datetime.timezone.utc:
        return "UTC"
    # As zoneinfo and pytz call it.
    name = timezone if isinstance(timezone, str) else getattr(timezone, "key", getattr(timezone, "zone", ""))
    _zone(name or f"{timezone!r:.100}")
    return name


def _zone(name: str) -> zoneinfo.ZoneInfo:
    try:
        # That file is each machine's own zone, so two beats could differ on it.
        if name != "localtime":
            return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, OSError, ValueError):
        pass
    raise ConfigurationError(
        f"The time zone {name[:100]!r} is not known here. Give timezone= a name such as 'Asia/Tokyo'."
    )


@functools.lru_cache(maxsize=256)
def parse(app: Any, times: Times) -> Parsed:
    """Raises ``ConfigurationError``."""
    if times.seconds is not None:
        every = datetime.timedelta(seconds=times.seconds)
        return Parsed(schedules.schedule(every, app=app), Interval(every))
    crontab = cron_strings.parse(str(times.spec), app)
    crontab.tz = _zone(str(times.timezone))
    return Parsed(crontab, Crontab(crontab, crontab.tz))
