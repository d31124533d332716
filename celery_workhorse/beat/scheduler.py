"""The loop of one beat: enqueue each entry that is due, in the transaction that records its tick."""

import copy
import dataclasses
import logging
import time
from datetime import datetime, timedelta
from typing import Any

from celery import beat

from celery_workhorse.beat import canvases
from celery_workhorse.beat.beat_entries import EntryRow, publishing_on, storable
from celery_workhorse.beat.entries import by_stored_name, rows_of
from celery_workhorse.beat.overrides import overriding, using_clock
from celery_workhorse.beat.timetables import Due, Timetable, timetable_of
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.task.previous_names import names_of

# Celery's own, so that its users' log settings and alerts apply.
logger = logging.getLogger("celery.beat")

# How often a beat says that it still has its entries, and the longest that it leaves one unchecked.
_MINUTE = timedelta(minutes=1)

_FIRST_RETRY = timedelta(seconds=1)

# The beat that is sending a tick may die before it commits.
_LOOK_AGAIN = timedelta(seconds=0.25)

_OUTAGE_PAUSE_SECONDS = 1.0
_OUTAGE_REMINDER_SECONDS = 30.0


@dataclasses.dataclass
class _Watch:
    """What this beat remembers of an entry. It only saves queries: the row decides."""

    entry: Any
    check_at: datetime
    timetable: Timetable | None = None
    has_stored_times: bool = False
    is_up_to_date: bool = False
    retry_after: timedelta = _FIRST_RETRY


class Scheduler(beat.Scheduler):  # type: ignore[misc]
    """Sends the entries of ``beat_schedule`` by the database's clock, each tick once among all beats."""

    max_interval = _MINUTE.total_seconds()

    def __init__(self, app: Any, *args: Any, **kwargs: Any) -> None:
        self._rows = rows_of(app)
        self._watches: dict[str, _Watch] = {}
        self._marked_seen_at: datetime | None = None
        self._outage_logged_at: float | None = None
        self._clock_reading: tuple[datetime, float]
        super().__init__(app, *args, **kwargs)

    @property
    def info(self) -> str:
        return f"    . shared by -> every beat of the app {self._rows.app!r}"

    def setup_schedule(self) -> None:
        # Not merge_inplace, whose order differs between processes. Unnamed entries are numbered in this one.
        self.update_from_dict(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *_: Any, **__: Any) -> float:
        """Send what is due, and return the seconds to sleep."""
        try:
            wake_at = self._send_due_entries()
        except WorkhorseError as error:
            logged_at = self._outage_logged_at
            if logged_at is None or time.monotonic() > logged_at + _OUTAGE_REMINDER_SECONDS:
                self._outage_logged_at = time.monotonic()
                logger.error("Beat cannot use the database, and will keep trying: %s", error)
            return float(min(_OUTAGE_PAUSE_SECONDS, self.max_interval))
        if self._outage_logged_at is not None:
            self._outage_logged_at = None
            logger.warning("Beat can use the database again.")
        return float(max(0, min((wake_at - self._now()).total_seconds(), self.max_interval)))

    def apply_async(self, entry: Any, producer: Any = None, advance: bool = True, **kwargs: Any) -> Any:
        if not canvases.is_canvas(entry):
            return super().apply_async(entry, producer=producer, advance=advance, **kwargs)
        return canvases.send(self.reserve(entry) if advance else entry)

    def _now(self) -> datetime:
        read, at = self._clock_reading
        return read + timedelta(seconds=time.monotonic() - at)

    def _send_due_entries(self) -> datetime:
        """Returns when to look again."""
        now = self._rows.now()
        self._clock_reading = (now, time.monotonic())
        self._follow_schedule(now)
        times = {}
        for name, watch in self._watches.items():
            # A longer wait means that the database's clock has been put back.
            if not now < watch.check_at <= now + _MINUTE:
                watch.is_up_to_date = False
                try:
                    watch.timetable = watch.timetable or timetable_of(watch.entry.schedule)
                    times[name] = watch.timetable.times
                except Exception as error:
                    self._retry_later(name, watch, error)
        rows = {row.name: row for row in self._rows.read_or_add(times, now)} if times else {}
        for name in filter(rows.__contains__, times):
            try:
                self._check(self._watches[name], rows[name], now)
            except Exception as error:
                self._retry_later(name, self._watches[name], error)
        if self._marked_seen_at is None or abs(now - self._marked_seen_at) >= _MINUTE:
            not_due = [name for name, watch in self._watches.items() if watch.is_up_to_date]
            self._rows.mark_seen_and_prune(list(self._watches), not_due, now)
            self._marked_seen_at = now
        return min([self._marked_seen_at + _MINUTE, *(watch.check_at for watch in self._watches.values())])

    def _follow_schedule(self, now: datetime) -> None:
        """A subclass or a signal's receiver may have added, replaced or removed an entry."""
        old = self._watches
        self._watches = {
            name: old[name] if name in old and old[name].entry is entry else _Watch(entry, now)
            for name, entry in by_stored_name(self.schedule).items()
        }

    def _check(self, watch: _Watch, row: EntryRow, now: datetime) -> None:
        assert watch.timetable is not None
        # Only once, or the beats of two releases would take turns at it for as long as both run.
        if not watch.has_stored_times and row.times != watch.timetable.times:
            watch.has_stored_times = self._rows.change_times(row.name, watch.timetable.times)
            watch.check_at = now if watch.has_stored_times else now + _LOOK_AGAIN
            return
        watch.has_stored_times = True
        if row.last_tick > now + _MINUTE:
            logger.warning(
                "The last tick of the schedule %r, at %s, is ahead of the database's clock. "
                "Nothing is sent for it until then, unless you delete its row in the table beat_entry.",
                row.name,
                row.last_tick,
            )
        due = watch.timetable.due(row, now)
        watch.is_up_to_date = due.tick is None or self._record(watch.entry, row, due)
        watch.check_at = min(due.next_check, now + (_MINUTE if watch.is_up_to_date else _LOOK_AGAIN))
        watch.retry_after = _FIRST_RETRY

    def _record(self, entry: Any, row: EntryRow, due: Due) -> bool:
        """False if another beat has taken the tick."""
        assert due.tick is not None
        task = None if due.is_too_late else storable(entry.task)
        with self._rows.recording(row, due.tick, task, due.rest_until) as transaction:
            if transaction is None:
                return False
            if task is not None:
                # Celery counts expires and countdown from the app's time.
                with publishing_on(transaction), using_clock(self.app, self._now):
                    self._send(entry, row.name)
        if task is None:
            logger.warning(
                "The tick of the schedule %r at %s is not sent: it is past beat_cron_starting_deadline.",
                row.name,
                due.tick,
            )
            return True
        logger.info("Scheduler: Sending due task %s (%s)", row.name, entry.task)
        if row.task not in (None, task, *names_of(self.app.tasks.get(entry.task))):
            logger.warning(
                "The schedule %r has sent %s, and before that %s. Unless a deploy has changed it, two apps "
                "that are both named %r take each other's ticks. Give each app its own name.",
                row.name,
                task,
                row.task,
                self._rows.app,
            )
        return True

    def _send(self, entry: Any, stored_name: str) -> None:
        """Goes through Celery's ``apply_entry``, which monitors such as Sentry's wrap.

        Those report the entry's name, which may hold arguments. The method swallows the error of the send,
        and logs a tick that may yet roll back.
        """
        shown, apply_async, errors = copy.copy(entry), self.apply_async, []
        shown.options = {**entry.options, "headers": dict(entry.options.get("headers") or {})}
        if not (str(entry.name).isprintable() and storable(str(entry.name)) == stored_name):
            shown.name = stored_name

        def send(sent: Any, *args: Any, **kwargs: Any) -> Any:
            sent.name = entry.name
            try:
                return apply_async(sent, *args, **kwargs)
            except Exception as error:
                errors.append(error)
                return None

        def is_not_premature(record: logging.LogRecord) -> bool:
            return record.funcName != "apply_entry" or record.levelno > logging.INFO

        logger.addFilter(is_not_premature)
        try:
            with overriding(self, "apply_async", send):
                self.apply_entry(shown)
        finally:
            logger.removeFilter(is_not_premature)
        if errors:
            raise errors[0]

    def _retry_later(self, name: str, watch: _Watch, error: BaseException) -> None:
        """The tick stays due, for this beat and for any other."""
        if isinstance(error, beat.SchedulingError):
            # Its text has Celery's name for the entry, which can hold the arguments.
            error = error.__context__ or error
        # Raises in an outage, which is no fault of the entry's, so that the others do not each wait for it.
        now = self._rows.now()
        logger.error(
            "The schedule %r (%s) failed, and is tried again in %g s: %s: %s",
            name,
            watch.entry.task,
            watch.retry_after.total_seconds(),
            type(error).__name__,
            error,
            exc_info=None if isinstance(error, WorkhorseError) else error,
        )
        watch.check_at = now + watch.retry_after
        watch.retry_after = min(2 * watch.retry_after, _MINUTE)
