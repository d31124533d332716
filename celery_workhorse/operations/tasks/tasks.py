"""Listing tasks in any state."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db import history
from celery_workhorse.operations import paging, selections
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.errors import BadRequest
from celery_workhorse.operations.queues import flow_status
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import task_states
from celery_workhorse.operations.tasks.sql import Filter
from celery_workhorse.operations.tasks.waiting import Holder, waits

__all__ = ["Filter"]


class Task(NamedTuple):
    id: str | None
    task: str | None
    state: str
    version: VersionName | None = None
    queue: str | None = None
    priority: int | None = None
    enqueued_at: datetime | None = None
    due_at: datetime | None = None
    finished_at: datetime | None = None
    worker: str | None = None
    deferrals: int = 0
    cancelled: bool = False
    started_at: datetime | None = None
    blocked_on: str | None = None
    message_id: int | None = None
    error_type: str | None = None
    # Why it is not running, in words, and the tasks that hold the slots that it waits for.
    waiting: str | None = None
    holders: Sequence[Holder] = ()
    # "unique" or "debounced" while it holds a key, so that another such call is a repeat of it.
    holds_key: str | None = None


class Page(NamedTuple):
    tasks: list[Task]
    next: str | None
    previous: str | None
    total: int
    total_is_exact: bool


def page(admin: Admin, chosen: Filter, position: paging.Position) -> Page:
    """Live tasks oldest first; finished ones newest first."""
    selections.check_filters(chosen._asdict(), state=task_states.STATES)
    if chosen.state is None or chosen.state not in task_states.OUTCOMES:
        ids, place = paging.ids(admin.database, chosen.live(), position, newest_first=False)
        return Page(live(admin, stored.live_by_message(admin.database, ids)), *place)
    if history.is_empty(admin.database):
        return _page_of_results(admin, chosen, chosen.state, position)
    rows = chosen.ended(task_states.OUTCOMES[chosen.state])
    ids, place = paging.ids(admin.database, rows, position, newest_first=True)
    return Page([ended(attempt) for attempt in history.attempts_by_id(admin.database, ids)], *place)


def _page_of_results(admin: Admin, chosen: Filter, state: str, position: paging.Position) -> Page:
    if chosen.queue is not None or chosen.version is not None:
        raise BadRequest(
            "The history is empty, and a result records no queue and no version. So finished tasks can be "
            "filtered only by name.",
            field="queue" if chosen.queue is not None else "version",
        )
    result_state = task_states.RESULT_STATES[state]
    found = stored.result_page(
        admin.results,
        task=chosen.task,
        state=result_state,
        after=paging.timed_key(position.cursor),
        descending=position.before is None,
        limit=position.limit + 1,
    )
    results, place = paging.cut(
        found,
        position,
        lambda row: paging.timed_cursor(row.stored_at, row.task_id),
        lambda: stored.count_results(admin.results, task=chosen.task, state=result_state),
    )
    return Page([Task(row.task_id, row.task, state, finished_at=row.stored_at) for row in results], *place)


def live(admin: Admin, rows: Sequence[stored.LiveTask]) -> list[Task]:
    keys = flow_status.unique_keys_held(admin.database, [row.message_id for row in rows])
    return [
        Task(
            row.task_id,
            row.task,
            row.state,
            version_of(row.version),
            row.queue,
            row.priority,
            row.enqueued_at,
            row.due_at,
            worker=row.worker,
            deferrals=row.deferrals,
            cancelled=row.cancelled,
            started_at=row.started_at,
            blocked_on=row.blocked_on,
            message_id=row.message_id,
            waiting=wait.reason,
            holders=wait.holders,
            holds_key=keys.get(row.message_id),
        )
        for row, wait in zip(rows, waits(admin, rows), strict=True)
    ]


def ended(last: history.RecordedAttempt) -> Task:
    return Task(
        last.task_id,
        last.task,
        task_states.after(last.outcome),
        version_of(last.contract_version),
        last.queue,
        enqueued_at=last.enqueued_at,
        started_at=last.started_at,
        finished_at=last.finished_at,
        worker=last.worker,
        error_type=last.error_type,
    )
