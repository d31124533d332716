"""Listing tasks, showing one, and cancelling."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery import states

from celery_workhorse.admin import dead_letters, paging, redacted_fields
from celery_workhorse.admin.context import Admin
from celery_workhorse.admin.dead_letters import version_of
from celery_workhorse.admin.errors import BadRequest, NotFound, Refused
from celery_workhorse.admin.text import command
from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.store import history, revocations
from celery_workhorse.store.admin import dead_letters as stored_letters
from celery_workhorse.store.admin import statements
from celery_workhorse.store.admin import tasks as stored

_FINISHED = {"succeeded": states.SUCCESS, "failed": states.FAILURE, "revoked": states.REVOKED}
_STATE_OF = {state: name for name, state in _FINISHED.items()}

STATES = (*stored.LIVE_STATES, *_FINISHED)

# The state of a task whose last attempt had this outcome. Any other outcome is a state too.
_STATE_AFTER = {"expired": "revoked", **dict.fromkeys(("rejected", "undecodable", "worker_lost"), "failed")}

_MOST_ATTEMPTS = 100


class Filter(NamedTuple):
    task: str | None = None
    queue: str | None = None
    # None: every live state.
    state: str | None = None
    version: str | None = None


class Task(NamedTuple):
    """A result does not record its task's message, so a finished task has only some of these."""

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


class Page(NamedTuple):
    tasks: list[Task]
    next: str | None


class DeadLetterInfo(NamedTuple):
    reason: str
    died_at: datetime
    error: str | None
    traceback: str | None


class Attempt(NamedTuple):
    attempt: int
    worker: str | None
    enqueued_at: datetime
    started_at: datetime | None
    finished_at: datetime
    outcome: str
    error_type: str | None


class TaskDetail(NamedTuple):
    """``task.state`` may also be "dead", an outcome, or "running" if only its result says that it runs."""

    task: Task
    call: redacted_fields.Call | None
    dead_letter: DeadLetterInfo | None
    result: redacted_fields.Outcome | None
    # Those that have ended, oldest first.
    attempts: list[Attempt]


def page(admin: Admin, chosen: Filter, after: str | None = None, limit: int = paging.DEFAULT_LIMIT) -> Page:
    """Live tasks oldest first; finished ones newest first."""
    if chosen.state not in (None, *STATES):
        raise BadRequest(f"{chosen.state!r} is not a state. They are: {', '.join(STATES)}.")
    if chosen.state is None or chosen.state not in _FINISHED:
        found = stored.live_page(
            admin.database, **chosen._asdict(), after=paging.row_id(after), limit=limit + 1
        )
        rows, cursor = paging.cut(found, limit, lambda row: row.message_id)
        return Page([_live(row) for row in rows], cursor)
    if chosen.queue is not None or chosen.version is not None:
        raise BadRequest(
            "A result records no queue and no version, so finished tasks can be filtered only by name. "
            "Dead letters have both."
        )
    ended = stored.finished_page(
        admin.results,
        task=chosen.task,
        state=_FINISHED[chosen.state],
        after=paging.timed_key(after),
        limit=limit + 1,
    )
    results, cursor = paging.cut(ended, limit, lambda row: paging.timed_cursor(row.stored_at, row.task_id))
    return Page(
        [Task(row.task_id, row.task, chosen.state, finished_at=row.stored_at) for row in results], cursor
    )


def _live(row: stored.LiveTask) -> Task:
    return Task(
        row.task_id,
        row.task,
        row.state,
        version_of(row.version),
        row.queue,
        row.priority,
        row.enqueued_at,
        row.due_at,
        None,
        row.worker,
        row.deferrals,
        row.cancelled,
        row.started_at,
        row.blocked_on,
    )


def show(admin: Admin, task_id: str) -> TaskDetail:
    """Reads in the order in which a task moves, so that one which moves meanwhile is not missed."""
    resolve = admin.header_resolver()
    task = call = dead_letter = envelope = None
    for row in stored.live(admin.database, [task_id])[-1:]:
        if content := stored.content(admin.database, row.message_id):
            task, envelope = _live(row), content[0]
            call = redacted_fields.call(row.task, *content, resolve)
    for letter in stored_letters.page(admin.database, dead_letters.with_ids([task_id]), before=None, limit=1):
        if kept := stored_letters.content(admin.database, letter.letter_id):
            if task is None:
                version, envelope = version_of(letter.version), kept.envelope
                task = Task(task_id, letter.task, "dead", version, letter.queue, None, letter.enqueued_at)
                task = task._replace(finished_at=letter.died_at)
                call = redacted_fields.call(letter.task, kept.envelope, kept.body, resolve)
            contract_headers = redacted_fields.headers_of(letter.task, kept.envelope, resolve)
            dead_letter = DeadLetterInfo(
                letter.reason,
                letter.died_at,
                *redacted_fields.failure(kept.error, kept.traceback, contract_headers),
            )
    attempts = history.attempts_of(admin.database, task_id, _MOST_ATTEMPTS)
    result = stored.result(admin.results, task_id)
    if task is None and attempts:
        task = _ended(task_id, attempts[-1])
        call = (result and redacted_fields.extended_call(result, resolve)) or redacted_fields.recorded_call(
            attempts[-1], resolve
        )
    if task is None:
        if result is None:
            raise NotFound(
                f"There is no message, dead letter, history or result with the id {task_id!r}. The task may "
                "be a later step of a chain that is not sent yet, or it ended before the history begins."
            )
        state = _STATE_OF.get(result.state, "running")
        task = Task(task_id, result.task, state, finished_at=result.stored_at if state in _FINISHED else None)
        call = redacted_fields.extended_call(result, resolve)
    outcome = result and redacted_fields.outcome(
        result, redacted_fields.headers_of(task.task, envelope, resolve)
    )
    shown = [Attempt._make(getattr(attempt, name) for name in Attempt._fields) for attempt in attempts]
    return TaskDetail(task, call, dead_letter, outcome or None, shown)


def _ended(task_id: str, last: history.Attempt) -> Task:
    return Task(
        task_id,
        last.task,
        _STATE_AFTER.get(last.outcome, last.outcome),
        version_of(last.contract_version),
        last.queue,
        enqueued_at=last.enqueued_at,
        started_at=last.started_at,
        finished_at=last.finished_at,
        worker=last.worker,
    )


def show_dead(admin: Admin, task_id: str) -> TaskDetail:
    detail = show(admin, task_id)
    if detail.dead_letter is None:
        raise NotFound(f"There is no dead letter with the id {task_id!r}. Its state is: {detail.task.state}.")
    return detail


def cancel(admin: Admin, task_ids: Sequence[str]) -> list[Task]:
    """All or none. A worker ends each as revoked, with its chord. One that has begun is not stopped."""
    with statements.transaction(admin.database) as connection:
        rows = {row.task_id: row for row in stored.live(connection, task_ids)}
        missing = [task_id for task_id in task_ids if task_id not in rows]
        if not missing:
            revocations.revoke(connection, task_ids)
            dead_letters.record(admin, connection, "cancel", list(dict.fromkeys(task_ids)))
    if missing:
        try:
            state = show(admin, missing[0]).task.state
        except NotFound as error:
            raise NotFound(f"{error} Nothing was cancelled.") from None
        cure = (
            f" {command('dead', 'discard', missing[0])} removes its dead letter." if state == "dead" else ""
        )
        raise Refused(
            f"The task {missing[0]!r} is not queued; its state is: {state}. Nothing was cancelled.{cure}"
        )
    # Read again: a claim may have come before the revocation did. A worker looks only as it claims.
    if claimed := [row.task_id for row in stored.live(admin.database, task_ids) if row.state == "claimed"]:
        admin.app.control.revoke(claimed)
    return [_live(row)._replace(cancelled=True) for row in rows.values()]
