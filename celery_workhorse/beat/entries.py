"""Which row belongs to which entry of ``beat_schedule``. Every beat of an app must find the same one."""

import collections
import json
from collections.abc import Mapping
from typing import Any

from celery_workhorse.beat import canvases
from celery_workhorse.beat.beat_entries import BeatEntries, storable
from celery_workhorse.db.errors import ConfigurationError
from celery_workhorse.task.beat import may_be_sensitive
from celery_workhorse.task.registry import database_of


def rows_of(app: Any, user: str = "celery_workhorse.beat:Scheduler") -> BeatEntries:
    """Opens no connection."""
    with app.connection_for_write() as connection:
        database = database_of(connection)
        if database is None:
            raise ConfigurationError(
                f"{user} needs a workhorse:// broker, in whose database beats record "
                f"each tick, but the broker is {connection.transport.driver_type}. Change broker_url, or "
                "choose another beat_scheduler and run only one beat."
            )
    return BeatEntries(database, storable(str(app.main or "")))


def by_stored_name(schedule: Mapping[str, Any]) -> dict[str, Any]:
    entries = {}
    numbers = collections.Counter[str]()
    for name, entry in schedule.items():
        if _is_unnamed(str(name), entry) and not _may_be_named_by_its_call(entry):
            numbers[entry.task] += 1
            name = f"{entry.task}(...) #{numbers[entry.task]}"
        entries[storable(str(name))] = entry
    return entries


def _is_unnamed(name: str, entry: Any) -> bool:
    return name.startswith(canvases.default_name(entry) if canvases.is_canvas(entry) else f"{entry.task}(")


def _may_be_named_by_its_call(entry: Any) -> bool:
    """Celery names an unnamed entry by a repr, which may hold a secret or an object's address."""
    try:
        json.dumps([entry.args, entry.kwargs])
    except (TypeError, ValueError):
        return False
    return not (
        (entry.args or entry.kwargs) and may_be_sensitive(entry.app, entry.task, entry.args, entry.kwargs)
    )
