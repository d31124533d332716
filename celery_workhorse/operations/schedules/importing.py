"""Taking over another scheduler's entries: their calls and times, and their last runs."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from kombu.exceptions import KombuError

from celery_workhorse.beat import beat_entries, last_runs, schedules, stored_rows, stored_times
from celery_workhorse.beat.beat_entries import storable
from celery_workhorse.beat.entries import rows_of
from celery_workhorse.beat.timetables import timetable_of
from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import audit
from celery_workhorse.db.connection import Connection
from celery_workhorse.db.errors import ConnectionLost, SchemaError
from celery_workhorse.operations import decoding, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.schedules import sql
from celery_workhorse.operations.schedules.other_schedulers import Entry
from celery_workhorse.task.sending import ScheduledCall, scheduled_call

# In one transaction.
_BATCH = 200

# Every scheduler adds this by itself where the result backend needs it.
_CLEAN_UP = "celery.backend_cleanup"


class Left(NamedTuple):
    name: str
    reason: str


class Report(NamedTuple):
    stored: list[str]
    # Of those, the ones that were disabled.
    paused: list[str]
    # Entries of beat_schedule, of which only the last runs are taken.
    in_code: list[str]
    # The app has set these itself since, and they stay as they are.
    kept: list[str]
    left: list[Left]


def take_over(admin: Admin, source: str, entries: Iterable[Entry], *, dry_run: bool) -> Report:
    """It can be repeated: a last run never goes back behind a tick that was sent from here."""
    run, remaining = _Run(admin, dry_run), iter(entries)
    while batch := list(itertools.islice(remaining, _BATCH)):
        prepared = [one for entry in batch if (one := run.prepare(entry))]
        if prepared and not dry_run:
            with statements.transaction(admin.database) as connection:
                for entry, new in prepared:
                    run.write(connection, entry, new)
                audit.record(connection, admin.actor, "import_schedules", source, entries=len(prepared))
    return run.report


class _Run:
    def __init__(self, admin: Admin, dry_run: bool) -> None:
        self._app, self._dry_run = admin.app, dry_run
        self._in_code = {
            entry.name: (name, entry) for name, entry in last_runs.entries_in_code(admin.app).items()
        }
        self._app_name = rows_of(admin.app).app
        statement = "SELECT name FROM workhorse.schedule WHERE app = $1 AND NOT imported"
        self._set_by_app = {name for (name,) in statements.read(admin.database, statement, self._app_name)}
        self.report = Report([], [], [], [], [])

    def prepare(self, entry: Entry) -> tuple[Entry, stored_rows.NewSchedule | None] | None:
        """None if there is nothing to write."""
        report = self.report
        if entry.name in self._in_code:
            report.in_code.append(self._in_code[entry.name][0])
            return entry, None
        if entry.name in self._set_by_app:
            report.kept.append(entry.name)
        elif entry.name != _CLEAN_UP:
            new = entry.obstacle or self._checked(entry)
            if not isinstance(new, str):
                report.stored.append(entry.name)
                report.paused.extend([] if entry.is_enabled else [entry.name])
                return entry, new
            # Celery names an unnamed entry by its call, which may hold a secret.
            task = entry.signature.get("task") or entry.name.partition("(")[0]
            report.left.append(Left(f"{task}(...)" if entry.name.startswith(f"{task}(") else entry.name, new))
        return None

    def _checked(self, entry: Entry) -> stored_rows.NewSchedule | str:
        # The entry may have been written for any version, as when its own scheduler sends it.
        token = scheduled_call.set(ScheduledCall(entry.signature["task"], entry.name, in_code=False))
        try:
            return schedules.prepare(
                self._app, entry.name, entry.signature, entry.schedule, entry.timezone, dry_run=self._dry_run
            )
        except (ConnectionLost, SchemaError):
            raise
        except WorkhorseError as error:
            return str(error)
        except (KombuError, ValueError, *decoding.MALFORMED) as error:
            return f"Its arguments do not fit its task ({type(error).__name__})."
        finally:
            scheduled_call.reset(token)

    def write(self, connection: Connection, entry: Entry, new: stored_rows.NewSchedule | None) -> None:
        counts_from, next_tick = entry.last_run or entry.since, None
        if new is None:
            name, in_code = self._in_code[entry.name]
            task, times = storable(in_code.task), timetable_of(in_code.schedule).times
        elif stored_rows.write(connection, new, imported=True):
            name, task, times = new.name, new.sends, new.fixed_times
            next_tick = counts_from and stored_times.parse(self._app, new.times).timetable.first_after(
                counts_from
            )
        else:
            return
        if counts_from or new is None:
            sent, key = task if entry.last_run else None, (self._app_name, name)
            beat_entries.import_tick(connection, key, sent, times, counts_from or self._app.now(), next_tick)
        if not entry.is_enabled:
            sql.pause(connection, self._app_name, name)
