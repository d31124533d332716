"""A task as it is listed, from whichever table has it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.contracts.tags import Tags, from_column
from celery_workhorse.db import history
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.dead_letters.sql import DeadLetterSummary
from celery_workhorse.operations.queues import flow_status
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import task_states
from celery_workhorse.operations.tasks.waiting import Holder, waits

_NO_TAGS: Tags = {}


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
    tags: Tags = _NO_TAGS
    # Of the app that runs it, or that last did.
    release: str | None = None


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
            tags=from_column(row.tags),
            release=row.release,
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
        tags=from_column(last.tags),
        release=last.release,
    )


def dead(letter: DeadLetterSummary) -> Task:
    return Task(
        letter.task_id,
        letter.task,
        "dead",
        version_of(letter.version),
        letter.queue,
        enqueued_at=letter.enqueued_at,
        finished_at=letter.died_at,
        error_type=letter.error_type,
        tags=from_column(letter.tags),
        release=letter.release,
    )


def finished(result: stored.Finished) -> Task:
    state = task_states.of_result(result.state)
    return Task(
        result.task_id, result.task, state, finished_at=result.stored_at, tags=from_column(result.tags)
    )
