"""Pausing the calls of one task, or those with a tag."""

import difflib
from datetime import datetime, timedelta
from typing import NamedTuple

from celery_workhorse.contracts import tags as tag_columns
from celery_workhorse.contracts.tags import Tags
from celery_workhorse.db import audit, contracts
from celery_workhorse.db.connection import Connection, Row
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import BadRequest, NotFound, Refused
from celery_workhorse.operations.filters import Filter
from celery_workhorse.operations.holding import sql
from celery_workhorse.operations.text import moment, parse_seconds

# Each start is compared with every pause.
MOST_PAUSES = 1000

_LONGEST_SECONDS = 366 * 24 * 3600


class Pause(NamedTuple):
    id: int
    # None for any task that has the tags.
    task: str | None
    tags: dict[str, str]
    paused_by: str
    paused_at: datetime
    # None if it lasts until it is resumed.
    until: datetime | None

    @property
    def what(self) -> str:
        return described(self.task, self.tags)

    @property
    def when(self) -> str:
        end = f", until {moment(self.until)}" if self.until else ""
        return f"by {self.paused_by} at {moment(self.paused_at)}{end}"


def described(task: str | None, tags: Tags | None) -> str:
    with_tags = f" with {', '.join(tag_columns.to_column(tags) or ())}" if tags else ""
    return f"{f'the calls of {task}' if task else 'all calls'}{with_tags}"


def _pause(row: Row) -> Pause:
    return Pause(row[0], row[1], tag_columns.from_column(row[2]), *row[3:6])


def in_force(admin: Admin) -> list[Pause]:
    """The oldest first."""
    return [_pause(row) for row in sql.in_force(admin.database)]


def of_messages(admin: Admin, message_ids: list[int]) -> dict[int, Pause]:
    return {row[-1]: _pause(row) for row in sql.of_messages(admin.database, message_ids)}


def pause(admin: Admin, chosen: Filter, duration: timedelta | float | str | None) -> Pause:
    """It never shortens one that is in force, so a task cannot end what an operator has begun."""
    seconds, names, tags = _seconds(duration), _names(admin, chosen), _column(chosen)
    if chosen.task:
        _require_known(admin, chosen.task, names)
    with statements.transaction(admin.database) as connection:
        row, has_changed = sql.pause(connection, names, tags, admin.actor, seconds)
        if has_changed:
            if len(sql.in_force(connection)) > MOST_PAUSES:
                raise Refused(
                    f"There are {MOST_PAUSES:,} pauses already, which is the most. Resume some first."
                )
            until = row[5] and moment(row[5])
            _record(admin, connection, "pause_tasks", chosen, until=until)
    return _pause(row)


def resume(admin: Admin, chosen: Filter) -> bool:
    """False if no pause has this very filter."""
    names = _names(admin, chosen)
    with statements.transaction(admin.database) as connection:
        if was_paused := sql.resume(connection, names, _column(chosen)):
            _record(admin, connection, "resume_tasks", chosen)
            if admin.database.options.notify:
                sql.wake_workers(connection)
    if chosen.task and not was_paused:
        _require_known(admin, chosen.task, names)
    return was_paused


def _record(admin: Admin, connection: Connection, action: str, chosen: Filter, **detail: object) -> None:
    # A tag's value is only in the filter, where an erasure looks for it.
    subject = chosen.task or f"tasks tagged {', '.join(chosen.tags or ())}"
    audit.record(connection, admin.actor, action, subject, filter=chosen.named(), **detail)


def _column(chosen: Filter) -> list[str]:
    return sorted(tag_columns.to_column(chosen.tags) or ())


def _names(admin: Admin, chosen: Filter) -> list[str]:
    """Today's name of the task, and then the earlier ones, under which calls may still wait."""
    chosen.check()
    if not chosen.task:
        if not chosen.tags or chosen.task is not None:
            raise BadRequest(
                "Name a task, a tag or both. To stop everything, pause the queues instead.", field="task"
            )
        return []
    renamed = contracts.previous_names(admin.database)
    name = renamed.get(chosen.task, chosen.task)
    return [name, *sorted(old for old, new in renamed.items() if new == name)]


def _require_known(admin: Admin, given: str, names: list[str]) -> None:
    """A pause with a misspelt name would look as if it worked."""
    known = {*admin.app.tasks, *sql.task_names(admin.database)}
    if known.isdisjoint(names) and not sql.has_call(admin.database, names):
        own = sorted(name for name in known if not name.startswith("celery."))
        near = [name for name in own if name.endswith(f".{given}")] or difflib.get_close_matches(
            given, own, 1, cutoff=0.3
        )
        advice = f" Did you mean {near[0]!r}?" if near else ""
        raise NotFound(f"No worker and no call has had a task named {given!r}.{advice}")


def _seconds(duration: timedelta | float | str | None) -> float | None:
    seconds: object = duration
    if isinstance(duration, str):
        seconds = parse_seconds(duration.strip())
    elif isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    if duration is None:
        return None
    if isinstance(seconds, int | float) and not isinstance(seconds, bool) and 0 < seconds <= _LONGEST_SECONDS:
        return float(seconds)
    raise BadRequest(
        f"{duration!r} is not a length for a pause. Give one of up to a year, such as 90s, 15m, 1h or 2d.",
        field="for",
    )
