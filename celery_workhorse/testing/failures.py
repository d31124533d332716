"""The tasks that have failed for good during a drain, with or without a dead letter."""

import contextlib
from collections.abc import Iterator
from typing import Any

from celery import signals

from celery_workhorse.db.database import Database
from celery_workhorse.operations.stats.totals_sql import FAILURES
from celery_workhorse.testing import sql as stored

_FAILED_ATTEMPTS = """
SELECT task, task_id, coalesce(error_type, ''), outcome FROM workhorse.attempts_view
WHERE outcome = ANY ($1) AND finished_at >= $2 ORDER BY finished_at
"""


class Failures:
    """Counts from when it is made."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_letter = stored.last_dead_letter(database)
        self._since = database.run("SELECT clock_timestamp()")[0][0]
        # The history has only an error's type, so its text is noted here, by the task's id.
        self._errors: dict[str, str] = {}

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        def note(task_id: str, exception: BaseException, einfo: Any = None, **_: Any) -> None:
            self._errors[task_id] = f"{exception!r}\n{einfo or ''}"

        signals.task_failure.connect(note)
        try:
            yield
        finally:
            signals.task_failure.disconnect(note)

    def described(self) -> list[str]:
        causes = {
            (task, task_id): self._errors.get(task_id) or f"{outcome} {error_type}".strip()
            for task, task_id, error_type, outcome in self._database.run(
                _FAILED_ATTEMPTS, list(FAILURES), self._since
            )
        }
        for task, task_id, cause in stored.failures_after(self._database, self._last_letter):
            causes[task, task_id] = cause
        return [f"{task}[{task_id}] failed: {cause}" for (task, task_id), cause in causes.items()]
