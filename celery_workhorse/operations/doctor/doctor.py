"""Troubles, each with its cure."""

import collections
import contextlib
from collections.abc import Iterator

from celery_workhorse.contracts.errors import VersionName
from celery_workhorse.db import housekeeping_failures, leases, needs, snapshots
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost
from celery_workhorse.encryption.keyring import SETTING, Keyring
from celery_workhorse.operations import statements
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.dead_letters.dead_letters import version_of
from celery_workhorse.operations.doctor import (
    beat_check,
    hold_checks,
    regression_check,
    sql,
    stall_check,
    stall_sql,
    write_checks,
    write_sql,
)
from celery_workhorse.operations.doctor.findings import Finding
from celery_workhorse.operations.errors import NextStep
from celery_workhorse.operations.keys import keys
from celery_workhorse.operations.queues import sql as queues
from celery_workhorse.operations.text import counted, duration
from celery_workhorse.operations.versions import version_references

_NOTIFICATION_SECONDS = 5

# Of each table, so that a large backlog takes only seconds. `keys list` searches them all.
_SEARCHED_ROWS = 20_000

# When it is full, every publish fails.
_NOTIFICATION_BACKLOG = 0.25


def examine(admin: Admin, *, try_writes: bool = True) -> list[Finding]:
    """Without ``try_writes`` it cannot tell whether a task can be enqueued."""
    databases = dict.fromkeys((admin.database, admin.results))
    for database in databases:
        if obstacles := _obstacles(database):
            return obstacles
    writes = [one for database in databases if try_writes for one in write_checks.writes(database)]
    found = queues.queues(admin.database)
    return [
        *writes,
        *_queues(admin, found),
        *hold_checks.held_back(admin),
        *stall_check.stalled(admin.database, found),
        *_unknown_code(admin),
        *beat_check.overdue(admin.database),
        *regression_check.worse_under_newest(admin.database),
        *_plain_secrets(admin),
        # A standby cannot listen.
        *(_notifications(admin) if try_writes and write_checks.READ_ONLY not in writes else ()),
        *_vacuum(admin),
        *(one for database in databases for one in _housekeeping(database)),
    ]


def _obstacles(database: Database) -> list[Finding]:
    """What is reported alone, because it would make the other checks fail or wait."""
    try:
        connection = database.connect(check_schema=False)
    except ConnectionLost as error:
        # Our own words, and libpq's for a server that target_session_attrs rules out.
        if "is read-only" in str(error):
            return [write_checks.READ_ONLY]
        raise
    with contextlib.closing(connection):
        if locks := write_checks.locks(connection):
            return locks
        if problem := statements.schema_problem(connection):
            return [Finding("schema", *problem)]
        missing = write_sql.missing_rights(connection)
        return [write_checks.rights(missing)] if missing.keys() & {"SELECT", "EXECUTE"} else []


def _queues(admin: Admin, found: list[queues.Queue]) -> Iterator[Finding]:
    abandoned = stall_sql.abandoned(admin.database)
    for queue in found:
        total = queue.ready + queue.scheduled + queue.blocked + abandoned.get(queue.queue, 0)
        waiting = counted(total, "message")
        if total and not queue.consumers:
            yield Finding(
                "no_consumer",
                f"The queue {queue.queue!r} holds {waiting}, and nothing consumes it.",
                "Start a worker with that queue in its -Q option, or correct the task's route.",
            )
        if queue.paused and queue.ready + queue.blocked:
            yield Finding(
                "paused",
                f"The queue {queue.queue!r} is paused, and holds {waiting}.",
                "Resume it, once the reason for the pause is gone.",
                [NextStep("resume_queue", queue=queue.queue)],
            )


def _unknown_code(admin: Admin) -> Iterator[Finding]:
    """Also for messages that no worker has met yet, and that are therefore not blocked."""
    serving = collections.defaultdict(list)
    for worker in queues.workers(admin.database):
        for queue in worker.queues:
            serving[queue].append(worker.tasks)
    # A queue with no worker at all has its own finding.
    stuck = {
        (one.queue, one.blocked_on): one
        for one in queues.blocked(admin.database)
        if one.stuck and one.queue in serving
    }
    unknown: dict[tuple[str, str, VersionName | None], list[version_references.Tally]] = {}
    for row in sorted(version_references.tally(admin.database, dead=False), key=str):
        if row.queue is not None and row.queue in serving:
            version = version_of(row.version)
            known = [tasks[row.task] or () for tasks in serving[row.queue] if row.task in tasks]
            if not known or (version is not None and not any(version in versions for versions in known)):
                unknown.setdefault((row.queue, row.task, version if known else None), []).append(row)
    for (queue, task, version), rows in unknown.items():
        blocked = [stuck.pop((queue, str(needs.task(task, version_of(row.version)))), None) for row in rows]
        waits = [one.wait_seconds for one in blocked if one]
        # A map is blocked on the task in it, and is tallied under a name of its own.
        total = max(
            sum(row.queued + row.scheduled for row in rows), sum(one.messages for one in blocked if one)
        )
        where = f"which is in {counted(total, 'message')} there."
        where += f" They are stuck, and the first has waited {duration(max(waits))}." if waits else ""
        if version is None:
            yield Finding(
                "unknown_task",
                f"No live worker of the queue {queue!r} knows the task {task}, {where}",
                "Start a worker whose code has that task, or has it in previous_names, or cancel them.",
                [NextStep("cancel", task=task, queue=queue)],
            )
        else:
            yield Finding(
                "unknown_version",
                f"No live worker of the queue {queue!r} knows version {version} of {task}, {where}",
                "Start a worker whose code has that version. "
                "After a rollback, downgrade the calls with the newer code.",
                [NextStep("rollback", task=task)],
            )
    for one in stuck.values():
        yield Finding(
            "stuck",
            f"No live worker of the queue {one.queue!r} has the {one.blocked_on.removeprefix(needs.PREFIX)}, "
            f"which {counted(one.messages, 'message')} there must have. The first has waited "
            f"{duration(one.wait_seconds)}.",
            "Start a worker that has it, or cancel them.",
            [NextStep("list_blocked", queue=one.queue)],
        )


def _plain_secrets(admin: Admin) -> Iterator[Finding]:
    if not (Keyring.of(admin.app) or any(held for _, held in leases.key_ids_by_worker(admin.database))):
        return
    found = keys.listing(admin, lambda *_: contextlib.nullcontext(int), _SEARCHED_ROWS)
    if any(found.plain):
        yield Finding(
            "plain_secrets",
            f"Encryption is on, but sensitive values are not encrypted in at least {found.plain.in_words()}.",
            f"Give every producer {SETTING}; SQL's enqueue cannot encrypt. "
            "Then run `celery -A APP workhorse keys rotate`.",
        )


def _notifications(admin: Admin) -> Iterator[Finding]:
    database = admin.database
    if database.options.notify and not sql.notification_arrives(database, _NOTIFICATION_SECONDS):
        yield Finding(
            "notifications",
            "Notifications do not arrive through this URL, so a task can wait a whole poll before it starts.",
            "Connect workers straight to PostgreSQL, not through a pooler such as PgBouncer. To keep the "
            'pooler and its latency, set the transport option "notify" to False.',
        )
    if (used := sql.notification_backlog(database)) >= _NOTIFICATION_BACKLOG:
        yield Finding(
            "notifications",
            f"The server's notification queue is {used:.0%} full. When it is full, publishing fails.",
            "End the session that listens and does not read. The server's log names it.",
        )


def _housekeeping(database: Database) -> Iterator[Finding]:
    for failure in housekeeping_failures.current(database):
        yield Finding(
            "housekeeping",
            f"The housekeeping job {failure.job} fails on {failure.worker}: {failure.error}",
            "Remove the cause that the error names. The job is tried again within half a minute.",
        )


def _vacuum(admin: Admin) -> Iterator[Finding]:
    for blocker in snapshots.blockers(admin.database):
        yield Finding("vacuum_blocked", blocker.trouble, blocker.cure)
    if not sql.autovacuum_runs(admin.database):
        yield Finding(
            "autovacuum_off",
            "Autovacuum does not run on the message table, so it grows and claims slow down.",
            "Turn on the server's autovacuum and track_counts, and the table's autovacuum_enabled.",
        )
