"""A quicker way for a prefork worker to give a task to a child."""

import select
from typing import Any

from celery.concurrency.asynpool import SCHED_STRATEGY_FAIR


def write_jobs_at_once(create_handlers: Any, pool: Any, hub: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps ``AsynPool._create_write_handlers``.

    At each turn of its event loop, Celery registers or unregisters every child's pipe. It then writes a job
    in two pieces, of which each wakes the child. An idle child's pipe is empty, so Celery's own writer can be
    called without that look, and with one piece.
    """
    create_handlers(pool, hub, *args, **kwargs)
    if pool.sched_strategy != SCHED_STRATEGY_FAIR:
        return
    write_jobs, watch_pipes = hub.consolidate_callback, pool.on_poll_start
    jobs, pipes, busy = pool.outbound_buffer, pool._all_inqueues, pool._busy_workers

    def on_poll_start() -> None:
        if jobs:
            for pipe in pipes - busy:
                _join_pieces(jobs[0])
                write_jobs([pipe])
                if not jobs:
                    break
        if jobs or hub.writers:
            watch_pipes()

    pool.on_poll_start = on_poll_start


def _join_pieces(job: Any) -> None:
    header, body, size = job._payload
    # Up to this size a pipe takes all of a write or none, as Celery's writer expects of a header.
    if len(header) + size <= select.PIPE_BUF:
        job._payload = memoryview(b"".join((header, body))), b"", 0
