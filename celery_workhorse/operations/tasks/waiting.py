"""Why a live task is not running, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_workhorse.db import needs
from celery_workhorse.db.pauses import PAUSED
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.holding import pauses
from celery_workhorse.operations.queues import flow_status
from celery_workhorse.operations.tasks import sql as stored
from celery_workhorse.operations.text import moment

# What tasks_view shows in the place of the limits' keys.
_LIMIT = "limit"

_POSTPONED = {
    "unique key": (
        "It waits for an earlier task with its unique key, or for an open transaction that has repeated it."
    ),
    "order": "It waits for a worker to work out the Ordered key of an earlier call, which may be the same.",
}

_AWAITING_ENDING = {
    "worker_lost": "Its worker was lost while it ran. The next worker of its queue makes it a dead letter.",
    "finish_on": "Its finish_on has committed. The next worker of its queue stores its result.",
    "unroutable": "No queue is bound to its exchange and routing key. Any worker makes it a dead letter.",
    "chord_too_large": "The results of its chord are too large for it. Any worker makes it a dead letter.",
}


class Holder(NamedTuple):
    """A task that holds a slot of a limit."""

    id: str
    worker: str


class Wait(NamedTuple):
    reason: str | None
    holders: Sequence[Holder] = ()


def waits(admin: Admin, rows: Sequence[stored.LiveTask]) -> list[Wait]:
    queues = stored.queue_states(admin.database, list({row.queue for row in rows})) if rows else {}
    limited = [row.message_id for row in rows if row.blocked_on == _LIMIT]
    limits = flow_status.limits_of(admin.database, limited) if limited else {}
    deferred = [row.message_id for row in rows if row.deferrals]
    postponed = flow_status.postponed(admin.database, deferred) if deferred else {}
    paused = pauses.of_messages(admin, [row.message_id for row in rows]) if rows else {}
    found = []
    for row in rows:
        own = limits.get(row.message_id, [])
        holders = (Holder(one.task_id, one.worker) for limit in own if limit.is_full for one in limit.holders)
        reason = _reason(
            row, queues[row.queue], own, postponed.get(row.message_id), paused.get(row.message_id)
        )
        found.append(Wait(reason, list(dict.fromkeys(holders))))
    return found


def _reason(
    row: stored.LiveTask,
    queue: stored.QueueState,
    limits: Sequence[flow_status.LimitStatus],
    postponed_for: str | None,
    pause: pauses.Pause | None,
) -> str | None:
    if row.state == "running":
        return None
    if row.is_lost:
        return "Its worker has been lost, so it is not running. The next worker that is up takes it back."
    if row.state == "claimed":
        return "A worker has claimed it, and has not yet recorded its start."
    if row.blocked_on in _AWAITING_ENDING:
        return _AWAITING_ENDING[row.blocked_on]
    sentences = []
    if row.cancelled:
        sentences.append("It is cancelled, and the next worker that claims it ends it as revoked.")
    elif pause:
        sentences.append(f"No worker starts {pause.what}: paused {pause.when}.")
    elif row.blocked_on == PAUSED:
        sentences.append("Its pause has ended, and the next worker of its queue makes it ready.")
    elif row.blocked_on and row.blocked_on.startswith(needs.PREFIX):
        sentences.append(f"It {row.blocked_on}, which the worker that claimed it lacks.")
    elif row.blocked_on == _LIMIT:
        sentences.append(f"It waits for {flow_status.reason(limits)}.")
        if free_at := max((limit.free_at for limit in limits if limit.free_at), default=None):
            sentences.append(f"The next start is allowed at {moment(free_at)}.")
    elif row.blocked_on:
        sentences.append(f"It is blocked on {row.blocked_on}.")
    elif postponed_for:
        sentences.append(_POSTPONED[postponed_for])
    elif row.state == "retrying" and row.due_at:
        sentences.append(f"It waits to retry at {moment(row.due_at)}.")
    elif row.state == "scheduled" and row.due_at:
        sentences.append(f"It is not due until {moment(row.due_at)}.")
    if queue.paused:
        sentences.append("Its queue is paused.")
    if not queue.has_consumer:
        sentences.append("No live worker consumes its queue.")
    return " ".join(sentences) or "It waits for its turn in the queue."
