"""Whether a worker is live, and whether it is ready."""

import functools
from collections.abc import Callable
from typing import Any

from celery import bootsteps
from celery.concurrency import solo
from celery.utils.imports import symbol_by_name
from celery.utils.threads import get_ident
from celery.worker import state

from celery_workhorse.broker import heartbeat
from celery_workhorse.broker.session import Session
from celery_workhorse.db import outages
from celery_workhorse.db.database import Database
from celery_workhorse.probes.watchdog import Watchdog

_TURN_SECONDS = 1.0


class WorkerHealth:
    def __init__(self, worker: Any, database: Database) -> None:
        self._worker = worker
        self._database = database
        self.watchdog = Watchdog(database.options)
        # The consumer sets these.
        self.is_connecting = False
        self.consuming: Session | None = None
        self.loop_greenlet: Any = None
        base = symbol_by_name(worker.consumer_cls)
        worker.consumer_cls = type(base.__name__, (_ReportingConsumer, base), {"health": self})

    def watch(self) -> None:
        if self._has_reason_to_stand_still():
            self.watchdog.excuse()

    def is_live(self) -> bool:
        return not self.watchdog.has_stalled or self._has_reason_to_stand_still()

    def is_ready(self) -> bool:
        session = self.consuming
        if session is None or session.closed or (session.lease and session.lease.over):
            return False
        return not (self._is_stopping() or self._has_outage()) and self.is_live()

    def _has_reason_to_stand_still(self) -> bool:
        return self.is_connecting or self._is_stopping() or self._has_outage() or self._task_holds_loop()

    def _is_stopping(self) -> bool:
        # A shutdown by remote control sends no signal.
        blueprint = getattr(self._worker, "blueprint", None)
        return outages.is_stopping() or (
            blueprint is not None and blueprint.state not in (None, bootsteps.RUN)
        )

    def _has_outage(self) -> bool:
        """The loop is not asked, because it notices nothing while a task holds it."""
        return heartbeat.is_failing(self._database) or outages.is_waiting()

    def _task_holds_loop(self) -> bool:
        if not state.active_requests:
            return False
        if self.loop_greenlet is not None:
            # Only the greenlet that is running has no frame. If that is not the loop's, it may be a task's.
            return self.loop_greenlet.gr_frame is not None
        return isinstance(self._worker.pool, solo.TaskPool)


class _ReportingConsumer:
    """Mixed into the worker's consumer class."""

    health: WorkerHealth
    connection: Any
    hub: Any
    loop: Callable[..., None]
    pool: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loop = functools.partial(self._run_loop, self.loop)

    def _run_loop(self, loop: Callable[..., None], *args: Any) -> None:
        health = self.health
        health.loop_greenlet = get_ident() if self.pool.is_green else None
        health.watchdog.note_turn()
        timer = self.hub and self.hub.call_repeatedly(_TURN_SECONDS, health.watchdog.note_turn)
        try:
            loop(*args)
        finally:
            health.consuming = None
            if timer is not None:
                timer.cancel()

    def perform_pending_operations(self) -> None:
        """A loop that has no hub calls this at each turn."""
        self.health.watchdog.note_turn()
        super().perform_pending_operations()  # type: ignore[misc]

    def on_ready(self) -> None:
        super().on_ready()  # type: ignore[misc]
        self.health.consuming = self.connection.connection

    def ensure_connected(self, conn: Any) -> Any:
        self.health.is_connecting = True
        try:
            return super().ensure_connected(conn)  # type: ignore[misc]
        finally:
            self.health.is_connecting = False
