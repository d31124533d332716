"""Listing tasks in any state."""

from typing import NamedTuple

from celery_workhorse.db import history
from celery_workhorse.operations import paging
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.tasks import any_state, task_states
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks.records import Task, dead, ended, finished, live
from celery_workhorse.operations.tasks.sql import Filter

__all__ = ["Filter", "Task", "dead", "ended", "live"]


class Page(NamedTuple):
    tasks: list[Task]
    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


def page(admin: Admin, chosen: Filter, position: paging.Position) -> Page:
    """Live tasks oldest first; finished ones newest first."""
    chosen.check(state=task_states.STATES)
    if chosen.state == task_states.ANY:
        found, place = any_state.page(admin, chosen, position)
        return Page(list(found), *place)
    if chosen.state is None or chosen.state not in task_states.OUTCOMES:
        ids, place = paging.ids(admin.database, chosen.live(), position, newest_first=False)
        return Page(live(admin, stored.live_by_message(admin.database, ids)), *place)
    if history.is_empty(admin.database):
        return _page_of_results(admin, chosen, chosen.state, position)
    rows = chosen.ended(task_states.OUTCOMES[chosen.state])
    ids, place = paging.ids(admin.database, rows, position, newest_first=True)
    return Page([ended(attempt) for attempt in history.attempts_by_id(admin.database, ids)], *place)


def _page_of_results(admin: Admin, chosen: Filter, state: str, position: paging.Position) -> Page:
    if field := chosen.beyond_results():
        raise BadRequest(
            f"The history is empty, and a result records no {field}. So finished tasks can be "
            "filtered only by name, tag and time.",
            field=field,
        )
    wanted = [task_states.RESULT_STATES[state]]
    found = stored.result_page(
        admin.results,
        chosen.results(wanted),
        after=paging.timed_key(position.cursor),
        descending=position.before is None,
        limit=position.limit + 1,
    )
    results, place = paging.cut(
        found,
        position,
        lambda row: paging.timed_cursor(row.stored_at, row.task_id),
        lambda: stored.count_results(admin.results, chosen.results(wanted)),
    )
    return Page([finished(row) for row in results], *place)
