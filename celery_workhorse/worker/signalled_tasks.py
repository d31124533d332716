"""Keeps the concurrency slots of a task that has been ended from outside, while its function still runs.

A revoke with ``terminate`` and a hard time limit end the task as they signal its process, which may clean up
for any time. So the slots get a time at which they are free, and that is put off until the function has
ended. If the worker dies, they come back as those of its claims do.
"""

import contextlib
import os
import threading
import time

from celery_workhorse.broker.message import Message
from celery_workhorse.db import limits
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, StatementError

_CHECK_SECONDS = 0.05


def keep_slots(message: Message, child_pid: int | None, has_returned: threading.Event) -> None:
    """Before the message's ending. ``child_pid`` is None in a pool without child processes."""
    database, lease = message.holder.database, message.lease
    assert lease is not None
    with contextlib.suppress(ConnectionLost, StatementError):
        if limits.keep_slots(database, lease.id, message.row.id, database.options.lease_seconds):
            arguments = (database, message.row.id, child_pid, has_returned)
            threading.Thread(target=_keep, args=arguments, name="workhorse-slots", daemon=True).start()


def _keep(database: Database, message_id: int, child_pid: int | None, has_returned: threading.Event) -> None:
    seconds, renewed_at = database.options.lease_seconds, time.monotonic()
    while not has_returned.wait(_CHECK_SECONDS) and (child_pid is None or _is_running(child_pid)):
        if time.monotonic() - renewed_at > seconds / 3:
            with contextlib.suppress(ConnectionLost, StatementError):
                limits.free_kept_slots(database, message_id, seconds)
                renewed_at = time.monotonic()
    with contextlib.suppress(ConnectionLost, StatementError):
        limits.free_kept_slots(database, message_id, 0)
        limits.sweep(database, wake=database.options.notify)


def _is_running(pid: int) -> bool:
    try:
        # The pool may take seconds to reap a child. Older Pythons on macOS cannot look without reaping it.
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        os.kill(pid, 0)
    except OSError:
        return False
    return True
