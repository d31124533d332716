"""Taking over from another scheduler where it stopped."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from celery_workhorse.beat.beat_entries import import_tick, storable
from celery_workhorse.beat.entries import by_stored_name, rows_of
from celery_workhorse.beat.scheduler import Scheduler
from celery_workhorse.beat.timetables import timetable_of
from celery_workhorse.db.errors import ConfigurationError


def entries_in_code(app: Any) -> dict[str, Any]:
    """By their stored names."""
    # As beat does at its start, since a module of tasks may add entries.
    app.loader.import_default_modules()
    app.finalize()
    return by_stored_name(Scheduler(app).schedule)


def import_last_runs(app: Any, last_runs: Mapping[str, datetime]) -> list[str]:
    """Store when another scheduler last sent each entry, by the entry's name. Run it while no beat runs.

    Returns the names that were stored. Those that ``beat_schedule`` does not have are left out.
    """
    rows, entries = rows_of(app), entries_in_code(app)
    known = {name: entry for name, entry in entries.items() if entry.name in last_runs}
    for name, entry in known.items():
        last_run = last_runs[entry.name]
        if not isinstance(last_run, datetime) or last_run.utcoffset() is None:
            raise ConfigurationError(
                f"The last run of {name!r} must be a datetime with a time zone, not {last_run!r}. "
                "Nothing was imported."
            )
    for name, entry in known.items():
        times = timetable_of(entry.schedule).times
        import_tick(rows.database, (rows.app, name), storable(entry.task), times, last_runs[entry.name])
    return [entry.name for entry in known.values()]
