"""Which tasks a worker will run to their end, whatever becomes of its connection.

Celery has no public answer. Handing back a claim whose task runs on would deliver it twice.
"""

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

from celery.concurrency.asynpool import AsynPool, _get_job_writer
from celery.worker import state
from kombu.asynchronous import get_event_loop

from celery_workhorse.db.connection import wait_for_sockets

# An idle child takes a task within moments; this only bounds the wait for one that is stuck.
_HANDOVER_SECONDS = 2.0


def unstoppable_requests(pool: Any) -> list[Any]:
    processes = getattr(pool, "_pool", None)
    if not isinstance(processes, AsynPool):
        # Threads and greenlets keep their backlog when the consumer starts over.
        # A copy of the references, since those threads change the set meanwhile.
        return [request for reference in state.reserved_requests.data.copy() if (request := reference())]
    _await_handovers(processes)
    return list(state.active_requests)


@contextlib.contextmanager
def keeping_running_jobs(pool: Any) -> Iterator[None]:
    """Celery 5.5 forgets them at a lost connection, so their late acks would never come."""
    processes: Any = getattr(pool, "_pool", None)
    jobs = dict(processes._cache) if isinstance(processes, AsynPool) else {}
    yield
    for number, job in jobs.items():
        if job._accepted and not job.ready() and number not in processes._cache:
            processes._cache[number] = job
            if job._write_to and job._write_to._is_alive():
                processes._busy_workers.add(job._write_to.inqW_fd)


def withdraw(pool: Any, request: Any) -> None:
    """Forget a task that could not be pickled for a child. The pool had already made a job of it."""
    for job in list(pool._pool._cache.values()):
        if job.correlation_id == request.id and not getattr(job, "_payload", None):
            job.discard()
    state.task_ready(request)


def was_revoked_or_cancelled(request: Any) -> bool:
    """Whether it was revoked or cancelled, so that the error which ended it is no failure."""
    return bool(request._already_revoked or request._already_cancelled)


def knows_request(message: Any) -> bool:
    return any(request.message is message for request in list(state.requests.values()))


def _await_handovers(processes: Any) -> None:
    """A task that was written to a child runs, though the worker has not yet read the child's word on it."""
    for job in list(processes._cache.values()):
        # Celery would complete a write that has begun only after it has forgotten the job.
        if job._write_to and (writer := _get_job_writer(job)) in processes._active_writers:
            processes._flush_writer(job._write_to, writer)
    give_up_at = time.monotonic() + _HANDOVER_SECONDS
    while time.monotonic() < give_up_at and (
        any(job._write_to and not job._accepted for job in list(processes._cache.values()))
        # A pool that shuts down would take the rest of such a report for a new one, and hang.
        or any(map(_half_read, list(processes._fileno_to_outq)))
    ):
        for fd in wait_for_sockets(list(processes._fileno_to_outq), (), 0.05):
            _read(processes, fd)


def _half_read(fd: int) -> Generator[Any, Any, Any] | None:
    """The event loop's reader of a child's report, if it has had only a part of it."""
    hub = get_event_loop()
    reader = ((hub and hub.readers.get(fd)) or (None,))[0]
    return reader if isinstance(reader, Generator) else None


def _read(processes: Any, fd: int) -> None:
    if (reader := _half_read(fd)) is None:
        processes.handle_result_event(fd)
        return
    try:
        next(reader, None)
    except (OSError, EOFError):
        get_event_loop().remove_reader(fd)


def revoked_at(task_id: str) -> float:
    """When the worker heard that the id was revoked, by ``time.monotonic``."""
    heard_at: float = state.revoked._data.get(task_id, (0.0,))[0]
    # One that was learnt from another machine has that machine's clock.
    return heard_at if heard_at <= time.monotonic() else 0.0


def has_follow_ups(request: Any) -> bool:
    context = request._context
    return bool(context.chain or context.callbacks or context.chord)


def read_reports(pool: Any, seconds: float) -> None:
    """Take in what prefork children have sent, without waiting for the event loop to do so."""
    processes = getattr(pool, "_pool", None)
    give_up_at = time.monotonic() + seconds
    while isinstance(processes, AsynPool) and time.monotonic() < give_up_at:
        ready = wait_for_sockets(list(processes._fileno_to_outq), (), 0)
        if not ready:
            return
        for fd in ready:
            _read(processes, fd)
