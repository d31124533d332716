"""Making scheduled calls due."""

import dataclasses
from collections.abc import Sequence

from celery_workhorse.operations import scans, selections, statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import Refused
from celery_workhorse.operations.selections import Progress, Selection
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.tasks import task_detail

STATES = ("scheduled", "retrying")

# As make_ready has it, the wait is counted from the time at which a call became due.
_MAKE_DUE = """
UPDATE workhorse.message
SET due_at = NULL, made_due = true,
    enqueued_at = CASE WHEN deferrals = 0 THEN greatest(now(), enqueued_at) ELSE enqueued_at END
WHERE id = ANY ($1) AND (due_at > now() AND due_at < 'infinity') IS TRUE
RETURNING task_id, CASE WHEN $2 THEN
    pg_notify(workhorse.channel(queue), CASE WHEN limit_keys IS NULL THEN 'ready' ELSE 'limited' END) END
"""


def with_ids(admin: Admin, task_ids: Sequence[str]) -> stored.Filter:
    """Raises unless each of the tasks is scheduled, so that a typo changes nothing."""
    rows = [row for row in stored.live(admin.database, task_ids) if row.state in STATES]
    for missing in sorted(set(task_ids) - {row.task_id for row in rows})[:1]:
        state = task_detail.show(admin, missing).task.state
        raise Refused(f"The task {missing!r} is not scheduled; its state is: {state}. Nothing was changed.")
    return stored.Filter(message_ids=[row.message_id for row in rows])


def rows_of(chosen: stored.Filter) -> scans.Rows:
    chosen.check(state=STATES)
    scheduled = dataclasses.replace(chosen, state=chosen.state or "scheduled")
    return scheduled.live()._replace(filters=chosen.named())


def run_now(admin: Admin, selection: Selection, progress: Progress = int) -> int:
    """They still obey pauses and limits. Each batch is one transaction."""
    total = 0
    for batch in selections.batches(admin, selection, progress):
        with statements.transaction(admin.database) as connection:
            ids = [str(row[0]) for row in connection.run(_MAKE_DUE, batch, admin.database.options.notify)]
            selections.record(admin, connection, "run_now", ids, selection)
        total += len(ids)
    return total
