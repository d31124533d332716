"""Which jobs of housekeeping are failing. Workers write that down, for ``doctor`` and the metrics."""

import contextlib
from typing import NamedTuple

from celery_workhorse.contracts.errors import WorkhorseError
from celery_workhorse.db.connection import Runner
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, StatementError

_ERROR_CHARACTERS = 300

_NOTE = """
INSERT INTO workhorse.housekeeping_failure (job, worker, error) VALUES ($1, $2, $3)
ON CONFLICT (job) DO UPDATE SET worker = excluded.worker, error = excluded.error, failed_at = now()
"""

# An older failure is that of a worker which has gone. One try of a job can take five minutes.
_CURRENT = """
SELECT job, worker, error FROM workhorse.housekeeping_failure
WHERE failed_at > now() - interval '10 minutes' ORDER BY job
"""


class Failure(NamedTuple):
    job: str
    worker: str
    error: str


def current(runner: Runner) -> list[Failure]:
    return [Failure._make(row) for row in runner.run(_CURRENT)]


class FailureLog:
    """One worker's. It never raises, since the database may be why a job has failed."""

    def __init__(self, database: Database, worker: str) -> None:
        self._database, self._worker = database, worker
        self._failed: set[str] = set()
        # The jobs whose rows it has removed, so that a healthy round costs no statement.
        self._cleared: set[str] = set()

    def note_failure(self, job: str, error: Exception) -> None:
        is_repeated = job in self._failed
        self._failed.add(job)
        self._cleared.discard(job)
        # One lost connection is an outage. Two in a row, with a server that answers, is a job that times out.
        if is_repeated or not isinstance(error, ConnectionLost):
            with contextlib.suppress(WorkhorseError):
                self._database.run(_NOTE, job, self._worker, _described(error))

    def note_success(self, job: str) -> None:
        self._failed.discard(job)
        if job not in self._cleared:
            with contextlib.suppress(WorkhorseError):
                self._database.run("DELETE FROM workhorse.housekeeping_failure WHERE job = $1", job)
                self._cleared.add(job)


def _described(error: Exception) -> str:
    """Only the server's words are kept. Any other error could quote a task's arguments."""
    if not isinstance(error, ConnectionLost | StatementError):
        return f"{type(error).__name__}; the worker's log has the traceback"
    return " ".join(str(error).split())[:_ERROR_CHARACTERS].encode("ascii", "backslashreplace").decode()
