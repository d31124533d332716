"""Finds out whether the database takes writes, and what keeps it from doing so."""

import os
from typing import NamedTuple

from celery_workhorse.db.connection import Connection

# The modes that keep an INSERT, UPDATE or DELETE waiting. A request that is not granted yet does so too.
_LOCKS = """
SELECT DISTINCT ON (l.virtualtransaction) l.virtualtransaction, c.relname::text, l.pid,
    concat_ws(', ', 'role ' || a.usename, 'application ' || nullif(a.application_name, '')),
    CASE WHEN l.granted THEN '{}' ELSE pg_blocking_pids(l.pid) END
FROM pg_locks l JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_stat_activity a USING (pid)
WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
  AND c.relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
  AND l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
ORDER BY l.virtualtransaction, l.granted, c.relkind <> 'r', c.relname
"""

# Only `migrate` writes schema_migration, and only SQL's own producers call enqueue.
_MISSING_RIGHTS = """
SELECT privilege, array_agg(name ORDER BY name <> 'message', name) FROM (
    SELECT privilege, relname::text, relnamespace
    FROM pg_class, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) privilege
    WHERE relkind IN ('r', 'v') AND (privilege = 'SELECT' OR relkind = 'r' AND relname <> 'schema_migration')
      AND NOT has_table_privilege(oid, privilege)
    UNION ALL
    SELECT 'EXECUTE', proname::text, pronamespace FROM pg_proc
    WHERE proname NOT LIKE '%enqueue' AND NOT has_function_privilege(oid, 'EXECUTE')
) missing (privilege, name, namespace)
WHERE namespace = (SELECT oid FROM pg_namespace WHERE nspname = $1) GROUP BY 1 ORDER BY 1
"""

# Each insert is what a producer does. No worker sees the rows, because their own transaction deletes them.
_INSERT = "INSERT INTO workhorse.message (queue, envelope, body) VALUES ('', '{}', $1) RETURNING id"
_DELETE = "DELETE FROM workhorse.message WHERE id = ANY ($1)"

# One body that is stored in its row, and one that is stored apart.
_BODY_BYTES = (1000, 20_000)

# About 4 MB, which the server must put in a temporary file. A table's free pages would hide a full disk.
_SPILL = "SELECT count(*) FROM unnest(array_fill(repeat('x', 1000), ARRAY[4000]))"


class Lock(NamedTuple):
    transaction: str
    table: str
    # None for a prepared transaction.
    pid: int | None
    description: str
    # The processes that it waits for, if it has only asked for the lock.
    waits_for: list[int]


def locks(connection: Connection) -> list[Lock]:
    return [Lock._make(row) for row in connection.run(_LOCKS, connection.schema)]


def missing_rights(connection: Connection) -> dict[str, list[str]]:
    """For each right, the tables or functions on which this role lacks it."""
    return {row[0]: row[1] for row in connection.run(_MISSING_RIGHTS, connection.schema)}


def is_read_only(connection: Connection) -> bool:
    return bool(connection.run("SELECT current_setting('transaction_read_only')::boolean")[0][0])


def required_standbys(connection: Connection) -> str:
    return str(connection.run("SELECT current_setting('synchronous_standby_names')")[0][0])


def write_temporary_file(connection: Connection) -> None:
    with connection.transaction():
        connection.run("SET LOCAL work_mem = '64kB'")
        connection.run(_SPILL)


def write_messages(connection: Connection) -> None:
    """In a transaction. It leaves nothing, but its commit waits for the disk and for standbys."""
    ids = [connection.run(_INSERT, os.urandom(size))[0][0] for size in _BODY_BYTES]
    connection.run(_DELETE, ids)
