"""The loop of one beat: enqueue each entry that is due, in the transaction that records its tick."""

import dataclasses
import re
import time
from datetime import datetime, timedelta
from typing import Any

from celery import beat

from celery_workhorse.beat import canvases, sending, stored_calls, stored_rows, stored_times
from celery_workhorse.beat.beat_entries import (
    LONG_AGO,
    EntryRow,
    LockedSchedule,
    Sent,
    publishing_on,
    storable,
)
from celery_workhorse.beat.beats import BeatRow
from celery_workhorse.beat.entries import by_stored_name, rows_of
from celery_workhorse.beat.overrides import using_clock
from celery_workhorse.beat.sending import logger
from celery_workhorse.beat.timetables import Due, Timetable, due_of, timetable_of
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db.connection import Connection
from celery_workhorse.message import UndecodableError
from celery_workhorse.task.previous_names import names_of

# How often a beat looks for new schedules. Stored ones get as long before those in the code have a turn.
_POLL = timedelta(seconds=1)

# How often a beat says that it still has its entries, and the longest that it leaves one unchecked.
_MINUTE = timedelta(minutes=1)

_FIRST_RETRY = timedelta(seconds=1)

# The beat that is sending a tick may die before it commits.
_LOOK_AGAIN = timedelta(seconds=0.25)

# How Python words a call that does not fit its function. It quotes no value.
_CALL_ERROR = re.compile(r"[\w.<>]+\(\) (missing \d+ required|takes |got (an unexpected|multiple))")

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
    failures: int = 0


class Scheduler(beat.Scheduler):  # type: ignore[misc]
    """Sends the entries in the code and the stored ones, each tick once among all beats.

    It notices a changed stored schedule within two seconds, and waits out an outage. If a beat freezes in a
    tick, another sends it after ``lease_seconds``, or 10 seconds if that is more, so a ``BeatLazyFunc`` must
    return within that time.

    An entry without a name is known by its arguments or, if they may be sensitive, by its position. A changed
    interval counts from the last tick. A crontab's new time that has passed is made up for only if no beat
    ran then. A removed entry that comes back within a day gets a missed tick.
    """

    max_interval = _MINUTE.total_seconds()

    def __init__(self, app: Any, *args: Any, **kwargs: Any) -> None:
        self._rows = rows_of(app)
        self._own_row = BeatRow(self._rows.database, self._rows.app)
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
        tasks = [name for name in self.app.tasks if not name.startswith("celery.") and name.isascii()]
        now, stored_at, requested = self._rows.look(tasks, _POLL)
        self._clock_reading = (now, time.monotonic())
        self._follow_schedule(now)
        self._own_row.renew(list(self._watches), now)
        self._check_entries_in_code(now, requested)
        if stored_at is not None and stored_at <= now:
            stored_at = now if self._check_stored_schedules(tasks, now) else now + _LOOK_AGAIN
        return min([stored_at or now + _POLL, *(watch.check_at for watch in self._watches.values())])

    def _check_entries_in_code(self, now: datetime, requested: list[str]) -> None:
        times, errors = {}, {}
        for name, watch in self._watches.items():
            # A longer wait means that the database's clock has been put back.
            if name in requested or not now < watch.check_at <= now + _MINUTE:
                watch.is_up_to_date = False
                try:
                    watch.timetable = watch.timetable or timetable_of(watch.entry.schedule)
                except Exception as error:
                    errors[name] = error
                times[name] = watch.timetable.times if watch.timetable else ""
        rows = {row.name: row for row in self._rows.read_or_add(times, now)} if times else {}
        for name in filter(rows.__contains__, times):
            watch = self._watches[name]
            try:
                if name in errors:
                    raise errors[name]
                self._check(watch, rows[name], now)
            except Exception as error:
                watch.check_at = self._retry_later(rows[name], str(watch.entry.task), watch.failures, error)
                watch.failures += 1
        if self._marked_seen_at is None or abs(now - self._marked_seen_at) >= _MINUTE:
            not_due = [name for name, watch in self._watches.items() if watch.is_up_to_date]
            self._rows.mark_seen_and_prune(list(self._watches), not_due, now)
            self._marked_seen_at = now

    def _follow_schedule(self, now: datetime) -> None:
        """A subclass or a signal's receiver may have added, replaced or removed an entry."""
        old = self._watches
        self._watches = {
            name: old[name] if name in old and old[name].entry is entry else _Watch(entry, now)
            for name, entry in by_stored_name(self.schedule).items()
        }

    def _check(self, watch: _Watch, row: EntryRow, now: datetime) -> None:
        assert watch.timetable is not None
        if row.schedule_id is not None:
            logger.error(
                "The entry %r in the code is not sent, since a stored schedule has that name.", row.name
            )
            watch.check_at = now + _MINUTE
            return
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
        due = due_of(watch.timetable, row, now)
        watch.is_up_to_date = self._record_in_code(watch, row, due)
        watch.check_at = min(due.next_check, now + (_MINUTE if watch.is_up_to_date else _LOOK_AGAIN))
        watch.failures = 0

    def _record_in_code(self, watch: _Watch, row: EntryRow, due: Due) -> bool:
        """False if another beat has taken the tick."""
        entry, task = watch.entry, storable(str(watch.entry.task))
        assert watch.timetable is not None
        if due.tick is None and row.requested_at is None:
            self._rows.describe(row, task, watch.timetable.described, due.next_check)
            return True
        row = row._replace(sends=task, described=watch.timetable.described)
        with self._rows.database.transaction() as transaction:
            if not self._rows.lock(transaction, row):
                return False
            self._record(transaction, entry if _is_to_be_sent(row, due) else None, row, due)
        _log_tick(row, due, entry.task)
        if _is_to_be_sent(row, due) and row.task not in (
            None,
            task,
            *names_of(self.app.tasks.get(entry.task)),
        ):
            logger.warning(
                "The schedule %r has sent %s, and before that %s. Unless a deploy has changed it, two apps "
                "that are both named %r take each other's ticks. Give each app its own name.",
                row.name,
                task,
                row.task,
                self._rows.app,
            )
        return True

    def _check_stored_schedules(self, tasks: list[str], now: datetime) -> bool:
        """One at a time, so that beats share them. False if all that are due are locked."""
        start = after = (LONG_AGO, 0)
        deadline = time.monotonic() + _POLL.total_seconds()
        while time.monotonic() < deadline:
            locked = None
            try:
                with self._rows.database.transaction() as transaction:
                    if (locked := self._rows.lock_next_stored(transaction, tasks, now, after)) is None:
                        break
                    after, row = locked.position, locked.row
                    parsed = stored_times.parse(self.app, row.described)
                    due = due_of(parsed.timetable, row, now)
                    entry = (
                        self._entry_of(transaction, locked, parsed.schedule)
                        if _is_to_be_sent(row, due)
                        else None
                    )
                    self._record(transaction, entry, row, due)
            except Exception as error:
                if locked is None:
                    raise
                self._retry_later(locked.row, str(locked.row.sends), locked.row.failures, error)
            else:
                _log_tick(row, due, row.sends)
        return after != start

    def _entry_of(self, transaction: Connection, locked: LockedSchedule, schedule: Any) -> Any:
        signature = stored_calls.for_tick(self.app, locked.call)
        # Its producer may have lacked the task's code, or had a release without these tags.
        tags = {*locked.tags, *stored_calls.tags_in(self.app, self._rows.database, signature)}
        if len(tags) > len(locked.tags):
            stored_rows.set_tags(transaction, locked.row.app, locked.row.name, tags)
        call = {field: signature[field] for field in ("task", "args", "kwargs", "options")}
        return self.Entry(name=locked.row.name, schedule=schedule, app=self.app, **call)

    def _record(self, transaction: Connection, entry: Any, row: EntryRow, due: Due) -> None:
        """The one way in which a tick is fired. The row is locked. Without ``entry``, nothing is sent."""
        sent = None
        if entry is not None:
            # Celery counts expires and countdown from the app's time.
            with publishing_on(transaction), using_clock(self.app, self._now):
                task_ids = sending.send(self, entry, row.name)
            sent = Sent(
                storable(entry.task), self._now() if row.requested_at else due.tick or self._now(), task_ids
            )
        # Last, so that it raises if the send has hidden an error that aborted the transaction.
        self._rows.record(transaction, row, due.tick, due.next_check, due.tick and due.rest_until, sent)

    def _retry_later(self, row: EntryRow, task: str, failures: int, error: BaseException) -> datetime:
        """The tick stays due, for this beat and for any other. Returns when to try again."""
        if isinstance(error, beat.SchedulingError):
            # Its text has Celery's name for the entry, which can hold the arguments.
            error = error.__context__ or error
        wait = min(_FIRST_RETRY * 2 ** min(failures, 10), _MINUTE)
        # Raises in an outage, which is no fault of the entry's, so that the others do not each wait for it.
        retry_at = self._rows.now() + wait
        is_ours = isinstance(error, WorkhorseError | UndecodableError)
        logger.error(
            "The schedule %r (%s) failed, and is tried again in %g s: %s: %s",
            row.name,
            task,
            wait.total_seconds(),
            type(error).__name__,
            error,
            exc_info=None if is_ours else error,
        )
        # The row is shown on pages, and the text of any other error could hold a secret.
        text = str(error) if is_ours or _CALL_ERROR.match(str(error)) else "Beat's log has its text."
        shown = f"{type(error).__name__}: {text[:1000]}".encode("ascii", "backslashreplace").decode()
        self._rows.note_failure(row, storable(task), shown.replace("\0", "\\0"), retry_at)
        return retry_at


def _is_to_be_sent(row: EntryRow, due: Due) -> bool:
    return row.requested_at is not None or (due.tick is not None and not due.is_too_late)


def _log_tick(row: EntryRow, due: Due, task: object) -> None:
    if _is_to_be_sent(row, due):
        logger.info("Scheduler: Sending due task %s (%s)", row.name, task)
    elif due.is_too_late:
        logger.warning(
            "The tick of the schedule %r at %s is not sent: it is past beat_cron_starting_deadline.",
            row.name,
            due.tick,
        )
