"""What Celery and Kombu load for a ``workhorse://`` URL. The one place where the adapters meet."""

import functools
import time
import weakref
from typing import Any

from celery import signals

# Importing it applies the patches for contracts, which a producer needs even if it has no task.
from celery_workhorse import task  # noqa: F401
from celery_workhorse.broker import outbox
from celery_workhorse.broker.transport import Transport
from celery_workhorse.db import audit, housekeeping, outages, snapshots, totals
from celery_workhorse.db.database import Database
from celery_workhorse.results.backend import Backend
from celery_workhorse.worker import dead_letters, history

__all__ = ["Backend", "Transport"]

_housekeepers: weakref.WeakKeyDictionary[Any, housekeeping.Housekeeper] = weakref.WeakKeyDictionary()


def start_housekeeping(sender: Any, **_: Any) -> None:
    app = sender.app
    own: list[housekeeping.Job] = []
    shared: list[housekeeping.Job] = []
    is_on_duty: housekeeping.Job = bool
    transport = app.connection_for_read().transport
    if isinstance(transport, Transport):
        database = transport.database
        is_on_duty = functools.partial(housekeeping.is_on_duty, database, sender.hostname)
        own.append(_RetentionWriter(database, sender))
        shared += [
            functools.partial(housekeeping.count_attempts, database),
            functools.partial(housekeeping.prune_broker, database),
            functools.partial(totals.tidy, database),
            functools.partial(audit.prune, database),
            functools.partial(housekeeping.prune_keys, database),
            functools.partial(history.redact_again, database),
            snapshots.BlockerWarning(database),
        ]
        if database.options.auto_migrate:
            housekeeping.build_indexes_in_background(database)
    if isinstance(app.backend, Backend):
        # Each worker does this, since those on duty may have another app, with another result backend.
        own.append(functools.partial(housekeeping.prune_results, app.backend.database))
    if own:
        _housekeepers[sender.controller] = housekeeping.Housekeeper(own, shared, is_on_duty)
        _housekeepers[sender.controller].start()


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


def stop_housekeeping(sender: Any, **_: Any) -> None:
    if housekeeper := _housekeepers.pop(sender, None):
        housekeeper.stop()


def wait_out_outages(**_: Any) -> None:
    Database.waits_out_outages = True


def note_whether_stopping(signal: Any, **_: Any) -> None:
    outages.set_stopping(signal is not signals.worker_ready)


outbox.unroutable_handlers.append(dead_letters.end_unroutable)

# An import from the layer above, so that the URL alone is enough to apply the patches.
import celery_workhorse.patches.broker  # noqa: E402, F401
