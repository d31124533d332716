"""Quicker ways for a prefork worker to give a task to a child, and to hear back from it.

Celery's own code still writes each job and reads each report. These only spare it turns of the event loop,
and changes to the loop's poller that would change nothing.
"""

import functools
import select
from typing import Any

from celery.concurrency.asynpool import SCHED_STRATEGY_FAIR


def use_quick_pipes(register: Any, pool: Any, hub: Any) -> None:
    """Wraps ``AsynPool.register_with_event_loop``, and changes only that pool."""
    reader = pool._result_handler
    reader._make_process_result = functools.partial(_read_reports_together, reader)
    pool._create_write_handlers = functools.partial(_write_jobs_at_once, pool)
    register(pool, hub)


class _ThriftyHub:
    """For each message, Celery registers a pipe that is registered, and unregisters one that is not."""

    def __init__(self, hub: Any) -> None:
        self.__dict__["_hub"] = hub

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hub, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._hub, name, value)

    def add_reader(self, fd: int, callback: Any, *args: Any) -> None:
        if self._hub.readers.get(fd) != (callback, args):
            self._hub.add_reader(fd, callback, *args)

    def remove_writer(self, fd: Any) -> None:
        if type(fd) is not int or fd in self._hub.writers:
            self._hub.remove_writer(fd)


def _read_reports_together(reader: Any, hub: Any) -> Any:
    """A short task's result is often right behind the word that it has begun."""
    read_one = type(reader)._make_process_result(reader, _ThriftyHub(hub))

    def read(fd: int) -> None:
        read_one(fd)
        # Unless Celery is in the middle of a long report, or has seen the pipe close.
        if hub.readers.get(fd) == (read, (fd,)):
            poller = select.poll()
            poller.register(fd, select.POLLIN)
            if poller.poll(0):
                read_one(fd)

    return read


def _write_jobs_at_once(pool: Any, hub: Any) -> None:
    """At each turn of its event loop, Celery registers or unregisters every child's pipe.

    It then writes a job in two pieces, of which each wakes the child. An idle child's pipe is empty, so
    Celery's own writer can be called without that look, and with one piece.
    """
    type(pool)._create_write_handlers(pool, _ThriftyHub(hub))
    if pool.sched_strategy != SCHED_STRATEGY_FAIR:
        return
    write_jobs, watch_pipes, queue_job = hub.consolidate_callback, pool.on_poll_start, pool._quick_put
    jobs, pipes, busy = pool.outbound_buffer, pool._all_inqueues, pool._busy_workers

    def write_to_idle_children() -> None:
        for pipe in pipes - busy:
            _join_pieces(jobs[0])
            write_jobs([pipe])
            if not jobs:
                break

    def put(job: Any) -> None:
        queue_job(job)
        write_to_idle_children()

    def on_poll_start() -> None:
        if jobs:
            write_to_idle_children()
        if jobs or hub.writers:
            watch_pipes()

    pool.on_poll_start, pool._quick_put = on_poll_start, put


def _join_pieces(job: Any) -> None:
    header, body, size = job._payload
    # Up to this size a pipe takes all of a write or none, as Celery's writer expects of a header.
    if len(header) + size <= select.PIPE_BUF:
        job._payload = memoryview(b"".join((header, body))), b"", 0
