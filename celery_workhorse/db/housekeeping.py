"""Clean-up in small batches, on a thread of the worker, so that it needs no beat."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db import limits, pauses, schema, unique_keys
from celery_workhorse.db.database import Database
from celery_workhorse.db.housekeeping_failures import FailureLog
from celery_workhorse.db.settings import History

logger = logging.getLogger(__name__)

# Does one small batch of work, and returns True if there is more.
Job = Callable[[], bool | None]

# Deleting this many rows holds their locks for a few milliseconds.
BATCH = 1000

_ROUND_SECONDS = 15.0

# The workers that are not on duty may be hundreds, so they sit out every other round.
_OFF_DUTY_ROUNDS = 2

# If no worker has counted attempts for a long time, there can be millions.
_COUNT_SECONDS = 300

# Between the batches of a backlog: still 10,000 rows a second or more, and most of the time for tasks.
_BATCH_PAUSE_SECONDS = 0.05


_KEEP = """
INSERT INTO workhorse.retention (queue, hostname, dead_letter_days, history_days, history_rows)
SELECT DISTINCT unnest($1::text[]), $2, $3::float8, $4::float8, $5::bigint ORDER BY 1
ON CONFLICT (queue, hostname) DO UPDATE
SET dead_letter_days = excluded.dead_letter_days, history_days = excluded.history_days,
    history_rows = excluded.history_rows, seen_at = now()
"""

# A producer retries a publish within seconds of the server's return, and no task ends while that is away.
_PRUNE_ENDED_TASKS = """
DELETE FROM workhorse.ended_task WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM workhorse.ended_task WHERE finished_at < now() - interval '1 hour'
    ORDER BY finished_at LIMIT $1 FOR UPDATE SKIP LOCKED))
RETURNING 1
"""

# The newest, since after an upgrade those know every job. The second stands in while the first is stopped.
_IS_ON_DUTY = """
SELECT count(*) < 2 FROM workhorse.consumer WHERE tasks IS NOT NULL AND expires_at > now() AND started_at > (
    SELECT coalesce(max(started_at), '-infinity') FROM workhorse.consumer WHERE hostname = $1 AND pid = $2)
"""


def is_on_duty(database: Database, hostname: str) -> bool:
    """Two workers do the jobs that are for the whole database, so that its cost does not grow with them."""
    return bool(database.run(_IS_ON_DUTY, hostname, os.getpid(), prepare=True)[0][0])


def store_retention(
    database: Database, hostname: str, queues: Sequence[str], dead_letter_days: float | None, history: History
) -> None:
    """Store this worker's retention settings. Pruning follows the longest of any worker's."""
    database.run(
        _KEEP, list(queues), hostname, dead_letter_days or math.inf, history.days, history.rows, prepare=True
    )


def count_attempts(database: Database) -> None:
    with database.transaction() as connection, connection.allowing(_COUNT_SECONDS):
        connection.run("SELECT FROM workhorse.count_attempts()")


def prune_queues(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return bool(database.run("SELECT workhorse.prune_queues($1)", BATCH)[0][0])


def prune_history(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return bool(database.run("SELECT workhorse.prune_history($1)", BATCH)[0][0])


def prune_ended_tasks(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return len(database.run(_PRUNE_ENDED_TASKS, BATCH)) == BATCH


def prune_limits(database: Database) -> None:
    limits.prune(database, wake=database.options.notify)


def prune_pauses(database: Database) -> None:
    pauses.prune(database)


def prune_keys(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return unique_keys.prune(database, BATCH)


def prune_results(database: Database) -> bool:
    """Delete one batch. Returns True if more rows are due."""
    return bool(database.run("SELECT workhorse.prune_results($1)", BATCH, prepare=True)[0][0])


def build_indexes_in_background(database: Database) -> None:
    """On a thread of its own, because a build waits for every older transaction in the database."""

    def build() -> None:
        try:
            with contextlib.closing(database.connect()) as connection:
                schema.build_indexes(connection)
        except WorkhorseError as error:
            logger.warning("Could not build an index; run `celery workhorse migrate`: %s", error)

    threading.Thread(target=build, name="workhorse-indexes", daemon=True).start()


class Housekeeper(threading.Thread):
    """Jobs are by name. It does the ``shared`` ones only in the rounds for which ``is_on_duty`` is true."""

    def __init__(
        self, failures: FailureLog, own: Mapping[str, Job], shared: Mapping[str, Job], is_on_duty: Job = bool
    ) -> None:
        super().__init__(name="workhorse-housekeeper", daemon=True)
        self._failures, self._own, self._shared, self._is_on_duty = failures, own, shared, is_on_duty
        self._stopping = threading.Event()

    def run(self) -> None:
        pause, round_at = _BATCH_PAUSE_SECONDS, 0.0
        unfinished: Mapping[str, Job] = {}
        while not self._stopping.wait(pause):
            if not unfinished or time.monotonic() >= round_at:
                # If there is no telling, it is better that too many workers do the jobs than none.
                on_duty = not self._shared or self._attempt("choose_workers", self._is_on_duty) is not False
                round_at = time.monotonic() + _ROUND_SECONDS * (1 if on_duty else _OFF_DUTY_ROUNDS)
                unfinished = {**self._own, **(self._shared if on_duty else {})}
            unfinished = {name: job for name, job in unfinished.items() if self._attempt(name, job)}
            pause = _BATCH_PAUSE_SECONDS if unfinished else max(0, round_at - time.monotonic())

    def stop(self) -> None:
        self._stopping.set()

    def _attempt(self, name: str, job: Job) -> bool | None:
        """None if the job has failed."""
        try:
            answer = bool(job())
        except Exception as error:
            if isinstance(error, WorkhorseError):
                logger.warning("Housekeeping is put off until its next round: %s: %s", name, error)
            else:
                logger.exception("Housekeeping failed, and will be tried again in its next round: %s", name)
            self._failures.note_failure(name, error)
            return None
        self._failures.note_success(name)
        return answer
