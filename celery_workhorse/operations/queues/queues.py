"""The state of the whole broker, and pausing a queue."""

from typing import NamedTuple

from celery_workhorse.db import audit
from celery_workhorse.operations import statements
from celery_workhorse.operations.audit import sql
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.errors import NotFound
from celery_workhorse.operations.queues import sql as stored
from celery_workhorse.operations.text import command

_RECENT_ACTIONS = 5


class Status(NamedTuple):
    queues: list[stored.Queue]
    workers: list[stored.Worker]
    recent_actions: list[sql.Action]
    blocked: list[stored.Blocked]


def status(admin: Admin) -> Status:
    return Status(listing(admin), workers(admin), recent_actions(admin), blocked(admin))


def recent_actions(admin: Admin) -> list[sql.Action]:
    return sql.latest(admin.database, _RECENT_ACTIONS)


def listing(admin: Admin) -> list[stored.Queue]:
    return stored.queues(admin.database)


def blocked(admin: Admin) -> list[stored.Blocked]:
    return stored.blocked(admin.database)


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
            raise NotFound(f"There is no queue {queue!r}. {command('queues', 'list')} names them all.")
        changed = stored.set_paused(connection, queue, paused)
        if changed:
            audit.record(connection, admin.actor, "pause" if paused else "resume", queue)
            if not paused and admin.database.options.notify:
                stored.wake(connection, queue)
    return changed
