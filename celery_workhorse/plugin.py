"""What Celery and Kombu load for a ``workhorse://`` URL. The one place where the adapters meet."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from celery import signals

from celery_workhorse import task
from celery_workhorse.backend.backend import Backend
from celery_workhorse.store import housekeeping, outages
from celery_workhorse.store.database import Database
from celery_workhorse.transport import consumer
from celery_workhorse.transport.transport import DRIVER, Transport
from celery_workhorse.upstream import broker_hooks, flower_broker, shortcuts

__all__ = ["Backend", "Transport"]

_housekeepers: weakref.WeakKeyDictionary[Any, housekeeping.Housekeeper] = weakref.WeakKeyDictionary()


def _start_housekeeping(sender: Any, **_: Any) -> None:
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


def _stop_housekeeping(sender: Any, **_: Any) -> None:
    if housekeeper := _housekeepers.pop(sender, None):
        housekeeper.stop()


def _wait_out_outages(**_: Any) -> None:
    Database.waits_out_outages = True


def _on_worker_ready(**_: Any) -> None:
    outages.set_stopping(False)
    _wait_out_outages()


def _on_worker_stopping(**_: Any) -> None:
    outages.set_stopping(True)


task.install()
broker_hooks.install(DRIVER)
flower_broker.install()
shortcuts.install(DRIVER)
signals.worker_init.connect(consumer.adapt)
signals.worker_ready.connect(_start_housekeeping)
signals.worker_shutdown.connect(_stop_housekeeping)
# Not worker_init: with another broker, this module loads only after that.
signals.worker_process_init.connect(_wait_out_outages)
signals.worker_ready.connect(_on_worker_ready)
signals.worker_shutting_down.connect(_on_worker_stopping)
signals.worker_shutdown.connect(_on_worker_stopping)
