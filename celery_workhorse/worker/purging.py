"""Ends waiting tasks as revoked, in the process that purges or erases them. No errback or hook runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from celery_workhorse.broker import heartbeat
from celery_workhorse.broker.fields import signatures_in
from celery_workhorse.broker.lease import Lease
from celery_workhorse.broker.outcomes import Event
from celery_workhorse.db import purging, settings
from celery_workhorse.db.claims import Claimed
from celery_workhorse.db.database import Database
from celery_workhorse.db.endings import Claim, EncodedEnding
from celery_workhorse.task.registry import ContractRegistry
from celery_workhorse.upstream.running import configured_apps
from celery_workhorse.worker import dead_letters
from celery_workhorse.worker.ending import OpenEnding

_BATCH = 500


def end_waiting_tasks(database: Database, queue: str) -> int:
    """Returns their number. What is sent meanwhile stays."""
    if not (ids := purging.waiting_tasks(database, queue)):
        return 0
    if (app := _app_of(database)) is None:
        # Only a worker knows where their results belong.
        return sum(purging.revoke(database, batch) for batch in _batches(ids))
    return end_as_revoked(
        app, database, ids, lambda holder, some: purging.claim(database, holder, queue, some)
    )


def end_as_revoked(
    app: Any, database: Database, ids: list[int], claim: Callable[[str, list[int]], list[Claimed]]
) -> int:
    """``ids`` are in order. ``claim`` gets a lease's id and some of them, and claims the first ones."""
    # If this process dies, the lease gives back what it had not ended yet.
    lease, count = Lease(database, "", None, []), 0
    heartbeat.keep(lease)
    try:
        for batch in _batches(ids):
            while rows := claim(lease.id, batch):
                lease.write_endings(database, [one for row in rows if (one := _end(app, lease, row))])
                count, last = count + len(rows), max(row.id for row in rows)
                batch = [message_id for message_id in batch if message_id > last]
    finally:
        lease.end()
    return count


def _batches(ids: list[int]) -> Iterator[list[int]]:
    return (ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH))


def _app_of(database: Database) -> Any:
    """Kombu's connection does not know its app. None unless this process has one result backend for it."""
    apps = []
    for app in configured_apps():
        # Another app's settings may not work at all.
        with contextlib.suppress(Exception):
            # Without -A, the command line makes up an app, which says nothing of the real one's results.
            is_real = app.main != "default" or app.conf.result_backend
            if is_real and ContractRegistry.of(app).database is database:
                apps.append(app)
    return apps[0] if len({str(app.conf.result_backend) for app in apps}) == 1 else None


def _end(app: Any, lease: Lease, row: Claimed) -> EncodedEnding | None:
    """Returns the ending if it can share a statement with others, and otherwise writes it."""
    database = lease.database
    claim = Claim(row.id, lease.id, "", settings.history(app.conf).mode != "off", None)
    fields = dead_letters.fields_of(app, database, row)
    if any(map(fields.get, ("chord", "chain", "callbacks", "group"))):
        dead_letters.end(app, database, claim, row, Event.REVOKED, None, _without_errbacks)
        return None
    ending = OpenEnding(database, claim, app.tasks.get(str(row.task)), fields, Event.REVOKED)
    dead_letters.report(app, ending, fields, None)
    return None if ending.is_over else ending.ending.encode()


def _without_errbacks(fields: dict[str, Any]) -> dict[str, Any]:
    """Celery calls those of a chord's body when the chord fails."""
    for signature in signatures_in(fields):
        if isinstance(options := signature.get("options"), dict):
            options.pop("link_error", None)
    return fields
