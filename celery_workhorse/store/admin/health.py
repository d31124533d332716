"""The server's settings and statistics that ``doctor`` checks."""

import contextlib
import time
import uuid
from typing import NamedTuple

from celery_workhorse.store.admin.statements import read
from celery_workhorse.store.connection import Connection, wait_for_sockets
from celery_workhorse.store.database import Database

# Never the session's query: its text can quote a value. A snapshot holds back only its own
# database, or all of them if it is a standby's; a transaction that has written holds back all.
_BLOCKERS = """
SELECT * FROM (
    SELECT CASE WHEN pid IN (SELECT pid FROM pg_stat_replication) THEN 'standby' ELSE 'session' END,
        pid::text,
        concat_ws(', ', 'role ' || usename, 'database ' || datname,
            'application ' || nullif(application_name, '')),
        greatest(age(backend_xid), age(backend_xmin)), date_part('epoch', now() - xact_start)
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker'
      AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
      AND (backend_xid IS NOT NULL
           OR backend_xmin IS NOT NULL AND (datname <> current_database()) IS NOT TRUE)
    UNION ALL
    SELECT 'prepared', gid, 'database ' || database, age(transaction), date_part('epoch', now() - prepared)
    FROM pg_prepared_xacts
    UNION ALL
    -- A standby that uses a slot reports its snapshots there, and not in its process.
    SELECT CASE WHEN active THEN 'standby' ELSE 'slot' END, coalesce(active_pid::text, slot_name),
        CASE WHEN active THEN 'slot ' || slot_name ELSE slot_type END, age(xmin), NULL
    FROM pg_replication_slots WHERE xmin IS NOT NULL
) holder (kind, name, description, transactions, seconds)
WHERE transactions >= $1 OR seconds >= $2
ORDER BY transactions DESC LIMIT 10
"""

_AUTOVACUUM = """
SELECT current_setting('autovacuum')::boolean AND current_setting('track_counts')::boolean AND NOT EXISTS (
    SELECT FROM pg_class, pg_options_to_table(reloptions)
    WHERE oid = 'workhorse.message'::regclass
      AND CASE WHEN option_name = 'autovacuum_enabled' THEN NOT option_value::boolean END)
"""


class Blocker(NamedTuple):
    # session, standby, prepared or slot.
    kind: str
    name: str
    description: str
    transactions: int
    # None where this role may not see it.
    seconds: float | None


def vacuum_blockers(database: Database, transactions: int, seconds: float) -> list[Blocker]:
    return [Blocker._make(row) for row in read(database, _BLOCKERS, transactions, seconds)]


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
