"""All that is known of one task, in any state."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from celery_workhorse.contracts.headers import VERSION, version_name
from celery_workhorse.contracts.signatures import Signature
from celery_workhorse.contracts.tags import from_column
from celery_workhorse.db import contracts, history
from celery_workhorse.operations import redacted_fields
from celery_workhorse.operations.audit import audit_log
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters import dead_letters, failed_chords_sql
from celery_workhorse.operations.dead_letters import sql as stored_letters
from celery_workhorse.operations.errors import NotFound
from celery_workhorse.operations.redacted_outcomes import Outcome
from celery_workhorse.operations.stored_rows import Result
from celery_workhorse.operations.tasks import canvas_search, task_states, tasks
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks.canvas import Canvas, Step
from celery_workhorse.operations.tasks.progress import Progress, progress_of
from celery_workhorse.operations.tasks.tasks import Task
from celery_workhorse.operations.text import counted

_MOST_ATTEMPTS = 100


class DeadLetterInfo(NamedTuple):
    reason: str
    died_at: datetime
    error: str | None
    traceback: str | None
    letter_id: int
    error_type: str | None
    # Whether it has failed a chord that is kept, so that a redrive can resume it.
    chord_is_kept: bool


class ShownAttempt(NamedTuple):
    attempt: int
    worker: str | None
    enqueued_at: datetime
    started_at: datetime | None
    finished_at: datetime
    outcome: str
    error_type: str | None
    release: str | None


class Action(NamedTuple):
    at: datetime
    actor: str
    action: str


class TaskDetail(NamedTuple):
    """``task.state`` may also be "dead", "pending", "unknown" or an attempt's outcome."""

    task: Task
    call: redacted_fields.Call | None
    dead_letter: DeadLetterInfo | None
    result: Outcome | None
    # Those that have ended, oldest first.
    attempts: list[ShownAttempt]
    # None for a task that stands alone.
    canvas: Canvas | None
    # None once it has ended: a task that stores no result leaves its last report behind.
    progress: Progress | None = None
    # What operators have done to it, oldest first.
    actions: Sequence[Action] = ()


def show(admin: Admin, task_id: str, *, search_all: bool = False, near: str | None = None) -> TaskDetail:
    """Without ``search_all``, its canvas is looked for only in ``near`` and at a long queue's ends."""
    found = _recorded(admin, task_id) or _recorded(admin, task_id := task_id.strip())
    search = canvas_search.around(admin, task_id, search_all=search_all, near=near)
    if found is None and task_id in search.signatures:
        found = _pending(admin, task_id, search.signatures[task_id], search.canvas)
    elif found and found.task.enqueued_at is None:
        found = _placed_in_canvas(admin, task_id, found, search)
    if found is None:
        unsent = "a later step of a chain that is not sent yet, in a " + (
            "compressed message" if search.canvas.searched_all else "part of the queue that was not searched"
        )
        raise NotFound(
            f"There is no message, dead letter, history or result with the id {task_id!r}. The task may "
            f"have ended before the history begins, or be {unsent}.",
            searched_all=search.canvas.searched_all,
        )
    actions = [Action(one.at, one.actor, one.action) for one in audit_log.of_task(admin, task_id)]
    return found._replace(canvas=search.canvas if len(search.canvas.steps) > 1 else None, actions=actions)


def is_recorded(admin: Admin, task_id: str) -> bool:
    """By the indexes alone, so not for a step that is still to be sent."""
    return _recorded(admin, task_id) is not None


def show_dead(admin: Admin, task_id: str, *, search_all: bool = False) -> TaskDetail:
    detail = show(admin, task_id, search_all=search_all)
    if detail.dead_letter is None:
        raise NotFound(f"There is no dead letter with the id {task_id!r}. Its state is: {detail.task.state}.")
    return detail


def _reader(admin: Admin, task_id: str) -> redacted_fields.Reader:
    return redacted_fields.Reader(admin, task_id, lambda other: stored.result(admin.results, other))


def _recorded(admin: Admin, task_id: str) -> TaskDetail | None:
    """Reads in the order in which a task moves, so that one which moves meanwhile is not missed."""
    reader = _reader(admin, task_id)
    task = call = dead_letter = envelope = None
    for row in stored.live(admin.database, [task_id])[-1:]:
        if content := stored.content(admin.database, row.message_id):
            (task,), envelope = tasks.live(admin, [row]), content[0]
            call = reader.call(row.task, *content)
    for letter in stored_letters.summaries(admin.database, dead_letters.with_ids([task_id]))[:1]:
        if kept := stored_letters.content(admin.database, letter.letter_id):
            if task is None:
                task, envelope = tasks.dead(letter)._replace(id=task_id), kept.envelope
                call = reader.call(letter.task, kept.envelope, kept.body)
            dead_letter = DeadLetterInfo(
                letter.reason,
                letter.died_at,
                *reader.failure(letter.task, kept),
                letter.letter_id,
                letter.error_type,
                any(failure.has_ended for failure in failed_chords_sql.failures(admin.results, [task_id])),
            )
    attempts = history.attempts_of(admin.database, task_id, _MOST_ATTEMPTS)
    result = stored.result(admin.results, task_id)
    if task is None and attempts:
        task = tasks.ended(attempts[-1])
        call = (result and reader.extended_call(result)) or reader.recorded_call(attempts[-1])
    if task is None:
        if result is None:
            return None
        task, call = _of_result(admin, task_id, result), reader.extended_call(result)
    shown = [
        ShownAttempt._make(getattr(attempt, name) for name in ShownAttempt._fields) for attempt in attempts
    ]
    outcome = reader.outcome(task.task, envelope, result) if result else None
    progress = None if task.finished_at else progress_of(outcome)
    return TaskDetail(task, call, dead_letter, outcome, shown, None, progress)


def _of_result(admin: Admin, task_id: str, result: Result) -> Task:
    state, tags = task_states.of_result(result.state), from_column(result.tags)
    if state != task_states.UNKNOWN:
        return Task(task_id, result.task, state, finished_at=result.stored_at, tags=tags)
    waiting = "It has reported its progress, but it has no message, so no worker of this broker runs it."
    return Task(task_id, result.task, state, waiting=waiting, tags=tags)


def _placed_in_canvas(
    admin: Admin, task_id: str, found: TaskDetail, search: canvas_search.Search
) -> TaskDetail:
    """For a task that has only a result. Celery stores one for each step that a failure cuts off."""
    if not (found.result and found.result.error):
        return found
    ended = _ended_badly_before(task_id, search.canvas)
    causes = [step.task for step in ended if step.task]
    if not (causes or history.is_empty(admin.database)):
        # It has no attempt, so the error may be any task's: nothing links a chain whose dead letter is gone.
        causes = [policy.task for policy in contracts.read_all(admin.database) if policy.sensitive]
    found = found._replace(result=_reader(admin, task_id).passed_on(found.result, causes))
    if not (ended and task_id in search.signatures):
        return found
    unsent = _pending(admin, task_id, search.signatures[task_id], search.canvas)
    task = unsent.task._replace(
        state=found.task.state, finished_at=found.task.finished_at, tags=found.task.tags
    )
    return found._replace(task=task, call=unsent.call)


def _ended_badly_before(task_id: str, canvas: Canvas) -> list[Step]:
    """Dead ones first, since an operator can act on those."""
    ended = (
        step for step in canvas.unfinished_before(task_id) if step.state in ("dead", "failed", "revoked")
    )
    return sorted(ended, key=lambda step: step.state != "dead")


def _pending(admin: Admin, task_id: str, signature: Signature, canvas: Canvas) -> TaskDetail:
    before = canvas.unfinished_before(task_id)
    if ended := _ended_badly_before(task_id, canvas):
        waiting = f"It is not sent, because {ended[0].task}[{ended[0].id}] before it is {ended[0].state}."
    elif before:
        others = f" and {counted(len(before) - 1, 'other task')}" if len(before) > 1 else ""
        waiting = f"It is not sent yet. It waits for {before[0].task}[{before[0].id}]{others}."
    else:
        waiting = "It is not sent yet. It waits for the steps before it."
    options = signature.get("options") or {}
    queue = options.get("queue") if isinstance(options.get("queue"), str) else None
    version = version_name(options.get(VERSION))
    task = Task(task_id, signature["task"], task_states.PENDING, version, queue, waiting=waiting)
    return TaskDetail(task, _reader(admin, task_id).unsent_call(signature), None, None, [], None)
