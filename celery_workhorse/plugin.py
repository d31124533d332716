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
    chores: list[Callable[[], bool]] = []
    transport = app.connection_for_read().transport
    if isinstance(transport, Transport):
        days = sender.dead_letter_days
        chores.append(functools.partial(housekeeping.tidy_broker, transport.database, days))
    if isinstance(app.backend, Backend):
        chores.append(functools.partial(housekeeping.tidy_results, app.backend.database))
    if chores:
        _housekeepers[sender.controller] = housekeeping.Housekeeper(chores)
        _housekeepers[sender.controller].start()


def _stop_housekeeping(sender: Any, **_: Any) -> None:
    if housekeeper := _housekeepers.pop(sender, None):
        housekeeper.stop()


def _be_patient(**_: Any) -> None:
    Database.patient = True


def _start_being_patient(**_: Any) -> None:
    outages.set_stopping(False)
    _be_patient()


def _lose_patience(**_: Any) -> None:
    outages.set_stopping(True)


task.install()
broker_hooks.install(DRIVER)
flower_broker.install()
shortcuts.install(DRIVER)
signals.worker_init.connect(consumer.adapt)
signals.worker_ready.connect(_start_housekeeping)
signals.worker_shutdown.connect(_stop_housekeeping)
# Not worker_init: with another broker, this module loads only after that.
signals.worker_process_init.connect(_be_patient)
signals.worker_ready.connect(_start_being_patient)
signals.worker_shutting_down.connect(_lose_patience)
signals.worker_shutdown.connect(_lose_patience)
