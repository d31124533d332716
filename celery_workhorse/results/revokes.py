"""A worker that hears a revoke stores the results of its tasks together. Celery takes them one by one."""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

from celery.worker import state as worker_state

from celery_workhorse.db import endings, results
from celery_workhorse.db.endings import Collector, Writes
from celery_workhorse.db.outages import retry_through_outage

logger = logging.getLogger(__name__)

# Well within a statement's deadline. Each worker skips the batches that another has stored by then.
_BATCH = 5000


def revoke(
    original: Callable[..., Any],
    state: Any,
    task_ids: Collection[Any],
    terminate: bool = False,
    *args: Any,
    **options: Any,
) -> Any:
    """Wraps Celery's ``_revoke``, which is left with the tasks that this worker holds and can stop."""
    backend = state.app.backend
    held = {task_id for task_id in task_ids if task_id in worker_state.requests}
    others = [task_id for task_id in task_ids if task_id not in held]
    if not terminate:
        # Celery 5.6 would store REVOKED for a task that goes on running.
        held = {one for one in held if worker_state.requests.get(one) not in worker_state.active_requests}
    flagged = [task_id for task_id in task_ids if task_id not in held]
    worker_state.revoked.update(flagged)
    for start in range(0, len(others), _BATCH):
        try:
            batch = [str(task_id) for task_id in others[start : start + _BATCH]]
            retry_through_outage(functools.partial(_store, backend, batch), backend.database.outage_seconds)
        except Exception as error:
            # The revoke holds all the same, and must still reach the tasks that this worker has.
            logger.warning("Could not store the results of revoked tasks: %s", error)
    if flagged:
        logger.info("Tasks flagged as revoked: %s", ", ".join(map(str, flagged)))
    reply = original(state, held, terminate, *args, **options)
    return task_ids if reply is held else reply


def _store(backend: Any, task_ids: list[str]) -> None:
    writes = Writes()
    waiting = results.not_started(backend.database, task_ids)
    with endings.collecting(Collector(backend.database, writes)):
        for task_id in waiting:
            backend.mark_as_revoked(task_id, reason="revoked")
    if writes.results:
        results.store_unless_started(backend.database, list(writes.results.values()))
