"""Cancelling live tasks. A worker then ends each as revoked, with its chain and its chord."""

from collections.abc import Sequence

from celery_workhorse.db import revocations
from celery_workhorse.operations import scans, selections, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import NextStep, NotFound, Refused
from celery_workhorse.operations.selections import Progress, Selection
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import task_detail, task_states, tasks
from celery_workhorse.operations.text import counted

STATES = (*stored.LIVE_STATES, task_states.ANY)

_ESTIMATE_MARGIN = 1.5


def find(admin: Admin, task_ids: Sequence[str]) -> list[tasks.Task]:
    """Raises unless each of the tasks is live, so that a typo changes nothing."""
    either = [*task_ids, *(given.strip() for given in task_ids)]
    rows = {row.task_id: row for row in stored.live(admin.database, either)}
    ids = dict.fromkeys(given if given in rows else given.strip() for given in task_ids)
    if (missing := next((task_id for task_id in ids if task_id not in rows), None)) is not None:
        try:
            state = task_detail.show(admin, missing).task.state
        except NotFound as error:
            raise NotFound(f"{error} Nothing was cancelled.") from None
        raise Refused(
            f"The task {missing!r} is not queued; its state is: {state}. Nothing was cancelled.",
            next_steps=[NextStep("discard", missing)] if state == "dead" else [],
        )
    return tasks.live(admin, [rows[task_id] for task_id in ids])


def cancel_ids(admin: Admin, task_ids: Sequence[str], of: Selection | None = None) -> None:
    """In one transaction. A running task stops at its next checkpoint."""
    with statements.transaction(admin.database) as connection:
        revocations.revoke(connection, task_ids, wake=admin.database.options.notify)
        selections.record(admin, connection, "cancel", list(task_ids), of)
    # Its start would find the revocation too, but this shows a prefetched task as revoked at once.
    if claimed := [row.task_id for row in stored.live(admin.database, task_ids) if row.state == "claimed"]:
        admin.app.control.revoke(claimed)


def rows_of(chosen: tasks.Filter) -> scans.Rows:
    """The matching tasks that are not cancelled yet. A running one only if the filter asks for that."""
    chosen.check(state=STATES)
    return chosen.cancellable()


def require_no_more(admin: Admin, selection: Selection) -> None:
    """A task's state changes, so a filter on it can match more tasks than were counted for a confirmation."""
    rows = selection.rows._replace(where=selection.rows.between(0, selection.through))
    most = selection.total * (1 if selection.total_is_exact else _ESTIMATE_MARGIN)
    if (now := scans.count(admin.database, rows)[0]) > most:
        raise Refused(
            f"The filter matched {counted(selection.total, 'task')} when it was counted, and now matches "
            f"{now:,}. Nothing was cancelled."
        )


def cancel(admin: Admin, chosen: tasks.Filter, selection: Selection, progress: Progress = int) -> int:
    """Each batch is one transaction, so an interrupted run can be repeated."""
    total = 0
    for batch in selections.batches(admin, selection, progress):
        rows = stored.live_by_message(admin.database, batch)
        rows = [row for row in rows if row.started_at is None or chosen.names_running_tasks]
        if ids := [row.task_id for row in rows if row.task_id is not None]:
            cancel_ids(admin, list(dict.fromkeys(ids)), selection)
        total += len(ids)
    return total
