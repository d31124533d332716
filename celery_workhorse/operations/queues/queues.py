"""The state of the whole broker, and pausing a queue."""

from typing import NamedTuple

from celery_workhorse.db import audit
from celery_workhorse.operations import statements
from celery_workhorse.operations.audit import sql
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import NextStep, NotFound
from celery_workhorse.operations.holding.held_keys import HeldKeys, held_keys
from celery_workhorse.operations.holding.pauses import Pause, in_force
from celery_workhorse.operations.queues import flow_status
from celery_workhorse.operations.queues import sql as stored

_RECENT_ACTIONS = 5
_MOST_LOST_WORKERS = 50


class Limited(NamedTuple):
    """The messages of a queue that wait behind one limit."""

    queue: str
    messages: int
    # These three are of the one that has waited longest.
    wait_seconds: float
    first_id: str | None
    waits_for: str


class LostWorkers(NamedTuple):
    latest: list[stored.LostWorker]
    total: int


class Status(NamedTuple):
    queues: list[stored.Queue]
    workers: list[stored.Worker]
    recent_actions: list[sql.Action]
    blocked: list[stored.Blocked]
    limited: list[Limited]
    lost_workers: LostWorkers
    pauses: list[Pause]
    held_keys: HeldKeys


def status(admin: Admin) -> Status:
    return Status(
        listing(admin),
        workers(admin),
        recent_actions(admin),
        blocked(admin),
        limited(admin),
        lost_workers(admin),
        in_force(admin),
        held_keys(admin),
    )


def recent_actions(admin: Admin) -> list[sql.Action]:
    return sql.latest(admin.database, _RECENT_ACTIONS)


def listing(admin: Admin) -> list[stored.Queue]:
    return stored.queues(admin.database)


def blocked(admin: Admin) -> list[stored.Blocked]:
    return stored.blocked(admin.database)


def limited(admin: Admin) -> list[Limited]:
    """A queue's own ``wait_seconds`` leaves these out, because more workers would not shorten their wait."""
    backlogs = stored.limit_backlogs(admin.database)
    firsts = [one.first_message_id for one in backlogs]
    limits = flow_status.limits_of(admin.database, firsts) if firsts else {}
    return [
        Limited(queue, messages, seconds, task_id, flow_status.reason(limits[message_id]))
        for queue, messages, seconds, message_id, task_id in backlogs
    ]


def lost_workers(admin: Admin) -> LostWorkers:
    """Those of the last hour."""
    return LostWorkers(*stored.lost_workers(admin.database, _MOST_LOST_WORKERS))


def workers(admin: Admin) -> list[stored.Worker]:
    """Without Celery's own tasks, which every worker has."""
    return [
        worker._replace(
            tasks={name: versions for name, versions in sorted(worker.tasks.items()) if name[:7] != "celery."}
        )
        for worker in stored.workers(admin.database)
    ]


def set_paused(admin: Admin, queue: str, paused: bool) -> bool:
    """False if it was so already. A paused queue still takes messages; claimed ones still run."""
    with statements.transaction(admin.database) as connection:
        if not stored.exists(connection, queue):
            raise NotFound(f"There is no queue {queue!r}.", next_steps=[NextStep("list_queues")])
        changed = stored.set_paused(connection, queue, paused)
        if changed:
            audit.record(connection, admin.actor, "pause" if paused else "resume", queue)
            if not paused and admin.database.options.notify:
                stored.wake(connection, queue)
    return changed
