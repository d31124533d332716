"""Schedules that the app makes at run time."""

import unicodedata
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any, NamedTuple, TypeVar

from celery import current_app

from celery_workhorse.beat import stored_calls, stored_rows, stored_times
from celery_workhorse.beat.beat_entries import LAST_SENT, storable
from celery_workhorse.beat.entries import rows_of
from celery_workhorse.broker.destinations import retry_until_reachable
from celery_workhorse.db import caller_transaction
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConfigurationError

T = TypeVar("T")

# With the app's name, it fits in one entry of an index.
_NAME_BYTES = 1000

_LIST = f"""
SELECT s.name, sends, spec, seconds, timezone, paused, {LAST_SENT},
    CASE WHEN NOT paused THEN next_tick END, error
FROM workhorse.schedule s JOIN workhorse.beat_entry e ON e.schedule_id = s.id
WHERE s.app = $1 AND starts_with(s.name, $2) ORDER BY s.name
"""


class StoredSchedule(NamedTuple):
    name: str
    # Of a canvas, its first task.
    task: str
    # A cron string or an interval, as ``set_schedule`` takes it.
    schedule: str | timedelta
    timezone: str | None
    paused: bool
    last_tick: datetime | None
    next_tick: datetime | None
    # Why its tick cannot be sent.
    error: str | None


def set_schedule(
    name: str,
    signature: Mapping[str, Any],
    schedule: Any,
    *,
    timezone: str | tzinfo | None = None,
    app: Any = None,
) -> None:
    """Have beat send a signature or a canvas by a cron string, a ``crontab``, seconds or a ``timedelta``.

    It replaces a schedule of that name, and keeps its last tick and its pause. The time zone is by default
    the app's, and the app is by default the signature's. It joins the transaction of ``publish_on``.

    Each tick has new task ids, and is routed and limited as a new call is. If no beat has ever had the app's
    name, any beat that has the first task sends it. If a deploy adds the schedule's name to the code, the
    gate refuses, and beat sends only the stored one.
    """
    app = _app(app or getattr(signature, "app", None))
    database = rows_of(app, "set_schedule").database
    new = prepare(app, name, signature, schedule, timezone)
    _run(database, lambda runner: stored_rows.write(runner, new))


def delete_schedule(name: str, *, app: Any = None) -> bool:
    """Returns False if the app has no stored schedule of that name. It joins ``publish_on``."""
    rows = rows_of(_app(app), "delete_schedule")
    _check_name(name)
    return _run(rows.database, lambda runner: stored_rows.delete(runner, rows.app, name))


def list_schedules(*, prefix: str = "", app: Any = None) -> list[StoredSchedule]:
    """The app's stored schedules whose names start with ``prefix``, in the order of their names."""
    rows = rows_of(_app(app), "list_schedules")
    found = retry_until_reachable(rows.database, lambda: rows.database.run(_LIST, rows.app, prefix))
    return [
        StoredSchedule(
            name, task, spec or timedelta(seconds=seconds), zone, paused, _utc(at), _utc(due), error
        )
        for name, task, spec, seconds, zone, paused, at, due, error in found
    ]


def prepare(
    app: Any, name: str, signature: Any, schedule: Any, zone: Any, *, dry_run: bool = False
) -> stored_rows.NewSchedule:
    """Makes every check, and stores no schedule. A ``dry_run`` stores no contract either."""
    rows = rows_of(app)
    _check_name(name)
    times = stored_times.times_of(app, schedule, zone)
    timetable = stored_times.parse(app, times).timetable
    now, is_in_code = retry_until_reachable(
        rows.database, lambda: stored_rows.now_and_is_in_code(rows.database, rows.app, storable(name))
    )
    if is_in_code or name in (app.conf.beat_schedule or ()):
        raise ConfigurationError(f"An entry of beat_schedule has the name {name!r}. Choose another.")
    try:
        first_tick = timetable.first_after(now.astimezone(timezone.utc))
    except ConfigurationError:
        raise ConfigurationError(f"The cron string {times.spec!r} never fires: no date matches it.") from None
    checked = stored_calls.checked(app, None if dry_run else rows.database, signature)
    return stored_rows.NewSchedule(
        rows.app,
        name,
        stored_calls.versions_in(checked),
        stored_calls.tags_in(app, rows.database, checked),
        stored_calls.encode(app, checked, stored_calls.serializer_of(app, checked)),
        stored_calls.first_task(checked),
        times,
        timetable.times,
        now,
        first_tick,
    )


def _app(given: Any) -> Any:
    app = given or current_app
    # A cache must not take the proxy for the app that it stands for at the moment.
    return app._get_current_object() if app is current_app else app


def _check_name(name: object) -> None:
    if (
        not (isinstance(name, str) and name.strip())
        or len(name.encode(errors="replace")) > _NAME_BYTES
        or any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    ):
        raise ConfigurationError(
            f"The name of a schedule must be text of 1 to {_NAME_BYTES:,} bytes without control characters, "
            f"not {name!r:.100}."
        )


def _run(database: Database, action: Callable[[Runner], T]) -> T:
    if (transaction := caller_transaction.current_transaction(database)) is not None:
        return action(transaction)
    return retry_until_reachable(database, lambda: action(database))


def _utc(moment: datetime | None) -> datetime | None:
    return moment and moment.astimezone(timezone.utc)
