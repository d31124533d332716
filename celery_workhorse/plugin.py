"""What Celery and Kombu load for a ``workhorse://`` URL. The one place where the adapters meet."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from celery import signals

# Importing it applies the patches for contracts, which a producer needs even if it has no task.
from celery_workhorse import task  # noqa: F401
from celery_workhorse.backend.backend import Backend
from celery_workhorse.store import housekeeping, outages
from celery_workhorse.store.database import Database
from celery_workhorse.transport.transport import Transport
from celery_workhorse.upstream import patches

__all__ = ["Backend", "Transport"]

_housekeepers: weakref.WeakKeyDictionary[Any, housekeeping.Housekeeper] = weakref.WeakKeyDictionary()


def start_housekeeping(sender: Any, **_: Any) -> None:
    app = sender.app
    jobs: list[Callable[[], bool]] = []
    transport = app.connection_for_read().transport
    if isinstance(transport, Transport):
        days = sender.dead_letter_days
        jobs.append(functools.partial(housekeeping.prune_broker, transport.database, days))
    if isinstance(app.backend, Backend):
        jobs.append(functools.partial(housekeeping.prune_results, app.backend.database))
    if jobs:
        _housekeepers[sender.controller] = housekeeping.Housekeeper(jobs)
        _housekeepers[sender.controller].start()


def stop_housekeeping(sender: Any, **_: Any) -> None:
    if housekeeper := _housekeepers.pop(sender, None):
        housekeeper.stop()


def wait_out_outages(**_: Any) -> None:
    Database.waits_out_outages = True


def note_whether_stopping(signal: Any, **_: Any) -> None:
    outages.set_stopping(signal is not signals.worker_ready)


patches.install(patches.BROKER)
