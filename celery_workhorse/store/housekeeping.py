"""Clean-up in small batches, on a thread of the worker, so that it needs no beat."""

import logging
import threading
from collections.abc import Callable, Sequence

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.store.database import Database

logger = logging.getLogger(__name__)

# Deleting this many rows holds their locks for a few milliseconds.
BATCH = 1000

_ROUND_SECONDS = 15.0

# Between the batches of a backlog: still 10,000 rows a second or more, and most of the time for tasks.
_BATCH_PAUSE_SECONDS = 0.05


def prune_broker(database: Database, dead_letter_days: float | None) -> bool:
    """True when there is more to do."""
    return bool(database.run("SELECT workhorse.tidy_broker($1, $2)", dead_letter_days, BATCH)[0][0])


def prune_results(database: Database) -> bool:
    """True when there is more to do."""
    return bool(database.run("SELECT workhorse.tidy_results($1)", BATCH)[0][0])


class Housekeeper(threading.Thread):
    def __init__(self, jobs: Sequence[Callable[[], bool]]) -> None:
        super().__init__(name="workhorse-housekeeper", daemon=True)
        self._jobs = jobs
        self._stopping = threading.Event()

    def run(self) -> None:
        pause = _BATCH_PAUSE_SECONDS
        while not self._stopping.wait(pause):
            unfinished = [self._attempt(job) for job in self._jobs]
            pause = _BATCH_PAUSE_SECONDS if any(unfinished) else _ROUND_SECONDS

    def stop(self) -> None:
        self._stopping.set()

    def _attempt(self, job: Callable[[], bool]) -> bool:
        try:
            return job()
        except WorkhorseError as error:
            logger.warning("Housekeeping is put off until its next round: %s", error)
            return False
