"""One list of live and finished tasks. Each task is listed from the first table that still has it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from celery_workhorse.db import history
from celery_workhorse.operations import paging, scans
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import sql as stored_letters
from celery_workhorse.operations.tasks import records, task_states
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks.records import Task

_NO_MESSAGE = "(SELECT true FROM workhorse.message WHERE task_id = t.task_id LIMIT 1) IS NULL"
_NO_ATTEMPT = "(SELECT true FROM workhorse.attempt WHERE task_id = t.task_id LIMIT 1) IS NULL"
_NO_LETTER = "(SELECT true FROM workhorse.dead_letter WHERE task_id = t.task_id LIMIT 1) IS NULL"


class _Found(NamedTuple):
    # Each with its cursor.
    tasks: list[tuple[str, Task]]
    # Set if the time ran out first.
    stopped_at: str | None = None


class _Part(Protocol):
    def find(self, after: str | None, descending: bool, limit: int, quick: bool) -> _Found: ...

    def total(self) -> scans.Total: ...


class _ById(NamedTuple):
    admin: Admin
    rows: scans.Rows
    # Leaves out those that have gone meanwhile.
    read: Callable[[list[int]], dict[int, Task]]

    def find(self, after: str | None, descending: bool, limit: int, quick: bool) -> _Found:
        tasks: list[tuple[str, Task]] = []
        start = paging.row_id(after)
        while True:
            wanted = limit - len(tasks)
            ids, stopped_at = scans.find(
                self.admin.database,
                self.rows,
                after=start,
                descending=descending,
                limit=wanted,
                to_the_end=not quick,
            )
            read = self.read(ids)
            tasks += [(str(row_id), read[row_id]) for row_id in ids if row_id in read]
            if len(ids) < wanted or len(tasks) == limit:
                return _Found(tasks, None if stopped_at is None else str(stopped_at))
            start = ids[-1]

    def total(self) -> scans.Total:
        return scans.total(self.admin.database, self.rows)


class _Results(NamedTuple):
    admin: Admin
    chosen: stored.Filter
    conditions: Sequence[str]

    def find(self, after: str | None, descending: bool, limit: int, quick: bool) -> _Found:
        where = self.chosen.results(task_states.RESULT_STATES.values(), *self.conditions)
        rows = stored.result_page(
            self.admin.results, where, after=paging.timed_key(after), descending=descending, limit=limit
        )
        return _Found(
            [(paging.timed_cursor(row.stored_at, row.task_id), records.finished(row)) for row in rows]
        )

    def total(self) -> scans.Total:
        where = self.chosen.results(task_states.RESULT_STATES.values(), *self.conditions)
        return scans.Total(stored.count_results(self.admin.results, where), True)


def _parts(admin: Admin, chosen: stored.Filter) -> dict[str, _Part]:
    database = admin.database

    def live(ids: list[int]) -> dict[int, Task]:
        rows = stored.live_by_message(database, ids)
        return {row.message_id: task for row, task in zip(rows, records.live(admin, rows), strict=True)}

    def ended(ids: list[int]) -> dict[int, Task]:
        return {row.id: records.ended(row) for row in history.attempts_by_id(database, ids)}

    def dead(ids: list[int]) -> dict[int, Task]:
        rows = stored_letters.summaries(database, stored_letters.Filter(letter_ids=ids))
        return {row.letter_id: records.dead(row)._replace(state="failed") for row in rows}

    letters = chosen.where("dead_letter", "task IS NOT NULL", _NO_MESSAGE, _NO_ATTEMPT)
    parts: dict[str, _Part] = {
        "live": _ById(admin, chosen.live(), live),
        "ended": _ById(admin, chosen.last_attempts(), ended),
        "dead": _ById(admin, chosen.rows_in("dead_letter", letters), dead),
    }
    # Beside a history they add only the steps that never ran, which is not worth reading them all for.
    # In another database, nothing tells which of them the history has too.
    is_wanted = history.is_empty(database) or (chosen.is_by_tag and admin.results is database)
    if is_wanted and not chosen.beyond_results():
        parts["result"] = _Results(admin, chosen, [_NO_MESSAGE, _NO_ATTEMPT, _NO_LETTER])
    return parts


def page(
    admin: Admin, chosen: stored.Filter, position: paging.Position
) -> tuple[Sequence[Task], paging.Place]:
    """Live tasks first, and each kind newest first."""
    parts, is_forward = _parts(admin, chosen), position.before is None
    names, after = list(parts if is_forward else reversed(parts)), None
    if position.cursor is not None:
        first, _, after = position.cursor.partition(".")
        if first not in parts:
            raise paging.foreign(position.cursor)
        names = names[names.index(first) :]
    found: list[tuple[str, Task]] = []
    onward = None
    for name in names:
        some = parts[name].find(after, is_forward, position.limit + 1 - len(found), position.quick)
        found, after = found + [(f"{name}.{cursor}", task) for cursor, task in some.tasks], None
        if len(found) > position.limit:
            onward = found[position.limit - 1][0]
        elif some.stopped_at is not None:
            onward = f"{name}.{some.stopped_at}"
        if onward:
            break

    def count() -> scans.Total:
        totals = [part.total() for part in parts.values()]
        return scans.Total(sum(one.rows for one in totals), all(one.is_exact for one in totals))

    back = position.cursor and (found[0][0] if found else position.cursor)
    return paging.placed([task for _, task in found[: position.limit]], position, onward, back, count)
