"""What runs beside the tasks in a worker that has our broker or our result backend."""

import functools
import time
from collections.abc import Callable
from typing import Any

from celery_workhorse.broker.transport import Transport
from celery_workhorse.db import audit, housekeeping, outages, snapshots, totals
from celery_workhorse.db.database import Database
from celery_workhorse.db.housekeeping_failures import FailureLog
from celery_workhorse.protocols import is_our_backend
from celery_workhorse.upstream import pool_jobs
from celery_workhorse.worker import history

_HOUSEKEEPER = "_workhorse_housekeeper"

# By the names that `doctor` and the metrics give them.
_SHARED_JOBS: dict[str, Callable[[Database], bool | None]] = {
    "count_attempts": housekeeping.count_attempts,
    "prune_queues": housekeeping.prune_queues,
    "prune_history": housekeeping.prune_history,
    "prune_ended_tasks": housekeeping.prune_ended_tasks,
    "roll_up_totals": totals.tidy,
    "prune_audit": audit.prune,
    "prune_limits": housekeeping.prune_limits,
    "prune_pauses": housekeeping.prune_pauses,
    "prune_unique_keys": housekeeping.prune_keys,
    "redact_history": history.redact_again,
}


def on_process_start(**_: Any) -> None:
    Database.waits_out_outages = True


def notice_spawned_child() -> None:
    """With another broker, a spawned child loads this package only after its start has been signalled."""
    if pool_jobs.is_child():
        on_process_start()


def on_ready(sender: Any, **_: Any) -> None:
    """Not a bootstep: with another broker, this package is loaded only after those have been chosen."""
    on_process_start()
    outages.set_stopping(False)
    if housekeeper := _housekeeper_of(sender):
        setattr(sender.controller, _HOUSEKEEPER, housekeeper)
        housekeeper.start()


def on_shutdown(sender: Any, **_: Any) -> None:
    """Called for a shutdown's signal, with only the worker's name, and again with the worker."""
    outages.set_stopping(True)
    if housekeeper := getattr(sender, _HOUSEKEEPER, None):
        housekeeper.stop()


def _housekeeper_of(consumer: Any) -> housekeeping.Housekeeper | None:
    app = consumer.app
    own: dict[str, housekeeping.Job] = {}
    shared: dict[str, housekeeping.Job] = {}
    is_on_duty: housekeeping.Job = bool
    transport = app.connection_for_read().transport
    if isinstance(transport, Transport):
        database = transport.database
        is_on_duty = functools.partial(housekeeping.is_on_duty, database, consumer.hostname)
        own["store_retention"] = _RetentionWriter(database, consumer)
        shared = {name: functools.partial(job, database) for name, job in _SHARED_JOBS.items()}
        shared["check_vacuum"] = snapshots.BlockerWarning(database)
        if database.options.auto_migrate:
            housekeeping.build_indexes_in_background(database)
    elif is_our_backend(app.backend):
        database = app.backend.database
    else:
        return None
    if is_our_backend(app.backend):
        # Each worker does this, since those on duty may have another app, with another result backend.
        own["prune_results"] = functools.partial(housekeeping.prune_results, app.backend.database)
    return housekeeping.Housekeeper(FailureLog(database, consumer.hostname), own, shared, is_on_duty)


class _RetentionWriter:
    def __init__(self, database: Database, consumer: Any) -> None:
        self._database, self._consumer = database, consumer
        self._stored: tuple[list[str], int] | None = None

    def __call__(self) -> None:
        consumer = self._consumer
        queues = list(consumer.app.amqp.queues.consume_from)
        # Again every minute, to show that the worker is still there.
        if (now := (queues, int(time.monotonic() // 60))) != self._stored:
            housekeeping.store_retention(
                self._database, consumer.hostname, queues, consumer.dead_letter_days, consumer.history
            )
            self._stored = now
