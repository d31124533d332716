"""When each kind of Celery schedule is due, given its row and the database's time."""

from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple, Protocol

from celery import schedules
from celery.utils.time import LocalTimezone

from celery_workhorse.beat import cron_strings
from celery_workhorse.beat.beat_entries import EntryRow, Times, storable
from celery_workhorse.beat.crontab_ticks import CrontabTicks
from celery_workhorse.beat.overrides import using_clock
from celery_workhorse.db.errors import ConfigurationError

# A solar event is found by iteration, so a search that starts right at one can find it again.
_SOLAR_MARGIN = timedelta(seconds=10)

# For a custom schedule that does not say when to ask it again.
_DEFAULT_WAIT_SECONDS = 60


class Due(NamedTuple):
    # The last of the ticks that are due, which stands for them all.
    tick: datetime | None
    # Once that is recorded, nothing is due before this time.
    next_check: datetime
    # Whether the tick is to be recorded without being sent.
    is_too_late: bool = False
    # Until when a custom schedule has asked not to be sent again. It is recorded for the other beats.
    rest_until: datetime | None = None


class Timetable(Protocol):
    # The fixed times, in words that every beat writes alike. Empty if each tick depends on the last.
    times: str
    # For people. A stored schedule's timetable is made from this.
    described: Times

    def due(self, row: EntryRow, now: datetime) -> Due: ...


def due_of(timetable: Timetable, row: EntryRow, now: datetime) -> Due:
    """The ticks of a pause are not missed ones, so none is sent when it ends."""
    if not row.is_paused:
        return timetable.due(row, now)
    return Due(None, timetable.due(row._replace(resumed_at=now), now).next_check)


def timetable_of(schedule: Any) -> Timetable:
    if behaves_as(schedule, schedules.crontab):
        # Celery is asked, because its releases differ on whether a nowfun's time zone counts.
        zone = schedule.remaining_delta(schedule.now())[0].tzinfo
        # Celery's own class for the machine's zone does not know a repeated hour.
        return Crontab(schedule, None if isinstance(schedule.tz, LocalTimezone) else zone)
    if behaves_as(schedule, schedules.solar):
        return _Solar(schedule)
    # Celery rounds a relative interval to whole minutes, hours or days, if it is that long.
    if behaves_as(schedule, schedules.schedule) and not (schedule.relative and schedule.seconds >= 60):
        return Interval(schedule.run_every)
    if not hasattr(schedule, "is_due"):
        raise ConfigurationError(
            f"Its schedule must be seconds, a timedelta or one of Celery's schedules, not {schedule!r}."
        )
    return _Custom(schedule)


def behaves_as(schedule: Any, kind: Any) -> bool:
    methods = ("is_due", "remaining_estimate", "remaining_delta")
    return isinstance(schedule, kind) and all(
        getattr(type(schedule), method, None) is getattr(kind, method, None) for method in methods
    )


class Interval:
    """Counts from when the last tick was due, and not from when it was sent, so that it does not drift."""

    times = ""

    def __init__(self, every: timedelta) -> None:
        if every <= timedelta():
            raise ConfigurationError(f"Its interval must be above 0, not {every.total_seconds():g} seconds.")
        self._every = every
        self.described = Times(seconds=every.total_seconds())

    def first_after(self, moment: datetime) -> datetime:
        return moment + self._every

    def due(self, row: EntryRow, now: datetime) -> Due:
        passed = max(0, (now - row.last_tick) // self._every)
        tick = row.last_tick + passed * self._every
        return Due(tick if passed and tick > row.resumed_at else None, tick + self._every)


class Crontab:
    """The zone None is the machine's own."""

    def __init__(self, crontab: Any, zone: tzinfo | None) -> None:
        self._ticks = CrontabTicks(crontab, zone)
        self._deadline_seconds = crontab.app.conf.beat_cron_starting_deadline
        fields = (
            crontab.minute,
            crontab.hour,
            crontab.day_of_month,
            crontab.month_of_year,
            crontab.day_of_week,
        )
        numbers = " ".join(",".join(map(str, sorted(field))) for field in fields)
        self.times = f"{numbers} {zone or 'local'}"
        self.described = Times(cron_strings.as_text(crontab), storable(str(zone or "local")))

    def first_after(self, moment: datetime) -> datetime:
        return self._ticks.first_after(moment)

    def due(self, row: EntryRow, now: datetime) -> Due:
        first = self._ticks.first_after(max(row.last_tick, row.due_after, row.resumed_at))
        if first > now:
            return Due(None, first)
        tick = self._ticks.last_until(now)
        deadline = self._deadline_seconds
        is_too_late = deadline is not None and (now - tick).total_seconds() > deadline
        return Due(tick, self._ticks.first_after(now), is_too_late)


class _Solar:
    def __init__(self, solar: Any) -> None:
        self._solar = solar
        self.times = f"{solar.event} {solar.lat} {solar.lon}"
        self.described = Times(self.times)

    def due(self, row: EntryRow, now: datetime) -> Due:
        first = self._first_after(max(row.last_tick + _SOLAR_MARGIN, row.due_after, row.resumed_at), now)
        return Due(None, first) if first > now else Due(now, self._first_after(now + _SOLAR_MARGIN, now))

    def _first_after(self, moment: datetime, now: datetime) -> datetime:
        with using_clock(self._solar, lambda: now):
            remaining: timedelta = self._solar.remaining_estimate(moment)
        return now + remaining


class _Custom:
    """Any other schedule is asked as Celery asks it, with the time of the last send."""

    times = ""

    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule
        self.described = Times(storable(type(schedule).__name__))

    def due(self, row: EntryRow, now: datetime) -> Due:
        is_due, wait = self._ask(max(row.last_tick, row.resumed_at), now)
        # A schedule counts on beat to keep the wait that it asked for at its last tick, so all beats keep it.
        # A shorter wait in today's answer wins, since a deploy may have changed the schedule.
        rest_until = min(row.due_after, row.last_tick + wait)
        if now < rest_until:
            return Due(None, rest_until)
        return Due(now if is_due and now > row.last_tick else None, now + wait, rest_until=now + wait)

    def _ask(self, last_run_at: datetime, now: datetime) -> tuple[bool, timedelta]:
        schedule = self._schedule
        with using_clock(schedule.app, lambda: now), using_clock(schedule, lambda: now):
            is_due, seconds = schedule.is_due(last_run_at.astimezone(schedule.now().tzinfo))
        return bool(is_due), timedelta(seconds=_DEFAULT_WAIT_SECONDS if seconds is None else seconds)
