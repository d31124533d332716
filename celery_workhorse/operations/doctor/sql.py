"""The server's settings and statistics that ``doctor`` checks."""

import contextlib
import time
import uuid

from celery_workhorse.db.connection import Connection, wait_for_sockets
from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import read

_AUTOVACUUM = """
SELECT current_setting('autovacuum')::boolean AND current_setting('track_counts')::boolean AND NOT EXISTS (
    SELECT FROM pg_class, pg_options_to_table(reloptions)
    WHERE oid = 'workhorse.message'::regclass
      AND CASE WHEN option_name = 'autovacuum_enabled' THEN NOT option_value::boolean END)
"""


def autovacuum_runs(database: Database) -> bool:
    return bool(read(database, _AUTOVACUUM)[0][0])


def notification_backlog(database: Database) -> float:
    """The part of the server's notification queue that is in use, from 0 to 1."""
    return float(read(database, "SELECT pg_notification_queue_usage()")[0][0])


def notification_arrives(database: Database, seconds: float) -> bool:
    """Listens on one connection and notifies on another, as a worker and a producer do."""
    channel = f"workhorse_doctor_{uuid.uuid4().hex}"
    with contextlib.closing(database.connect()) as listener:
        # Workers do not listen behind a pooler, and a LISTEN would stay on a session that others share.
        if not listener.direct:
            return False
        listener.run(f"LISTEN {channel}")
        database.run("SELECT FROM pg_notify($1, '')", channel)
        return _hears(listener, seconds)


def _hears(listener: Connection, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while wait_for_sockets((listener.fd,), (), max(0, deadline - time.monotonic())):
        listener.receive()
        if any(listener.notifications()):
            return True
    return False
