"""Whether a beat is live, and whether it is ready, with any scheduler."""

import functools
from collections.abc import Callable
from typing import Any

from celery_workhorse.db.database import Database
from celery_workhorse.probes.watchdog import Watchdog

# Celery's own schedulers may sleep this long before they notice that an outage is over.
_RECONNECT_SECONDS = 32.0


class BeatHealth:
    def __init__(self, service: Any, database: Database) -> None:
        self._database = database
        self._watchdog = Watchdog(database.options)
        self._has_ticked = self._is_stopping = self._reaches_database = False
        scheduler = service.scheduler
        scheduler.tick = functools.partial(self._tick, scheduler.tick)
        scheduler.apply_entry = functools.partial(self._apply_entry, scheduler.apply_entry)
        scheduler.close = functools.partial(self._close, scheduler.close)

    def watch(self) -> None:
        """It asks the database itself, because a beat may sleep for minutes."""
        try:
            self._database.run("SELECT")
        except Exception:
            self._reaches_database = False
            self._watchdog.excuse(_RECONNECT_SECONDS)
        else:
            self._reaches_database = True

    def is_live(self) -> bool:
        return self._is_stopping or not self._watchdog.has_stalled

    def is_ready(self) -> bool:
        return self._has_ticked and self._reaches_database and not self._is_stopping and self.is_live()

    def _tick(self, tick: Callable[..., float | None], *args: Any, **kwargs: Any) -> float | None:
        self._watchdog.note_turn()
        sleep_seconds = tick(*args, **kwargs)
        self._watchdog.note_turn(max(sleep_seconds or 0.0, 0.0))
        self._has_ticked = True
        return sleep_seconds

    def _apply_entry(self, apply_entry: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # One tick may send thousands of entries.
        self._watchdog.note_turn()
        return apply_entry(*args, **kwargs)

    def _close(self, close: Callable[[], None]) -> None:
        self._is_stopping = True
        close()
