"""``doctor``'s checks of whether a task can be enqueued."""

import contextlib
import time
from collections.abc import Iterator

from celery_workhorse.db.connection import Connection
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import ConnectionLost, StatementError
from celery_workhorse.operations.doctor import write_sql
from celery_workhorse.operations.doctor.findings import Finding

# A schema migration holds its locks for less than this.
_LOCK_SECONDS = 2

# No healthy server takes this long over one small commit.
_WRITE_SECONDS = 5

_OVER_TEMP_FILE_LIMIT = "53400"

READ_ONLY = Finding(
    "read_only",
    "The database is read-only, so no task can be enqueued or run.",
    "If this server is a standby, point the URL at the primary. If not, turn default_transaction_read_only "
    "off for the role, the database and the server. Some hosts turn it on when the disk is nearly full.",
)


def locks(connection: Connection) -> list[Finding]:
    held = write_sql.locks(connection)
    deadline = time.monotonic() + _LOCK_SECONDS
    while held and time.monotonic() < deadline:
        time.sleep(0.1)
        earlier = {lock.transaction for lock in held}
        held = [lock for lock in write_sql.locks(connection) if lock.transaction in earlier]
    return [_lock_finding(lock) for lock in held]


def _lock_finding(lock: write_sql.Lock) -> Finding:
    if lock.pid is None:
        return Finding(
            "locked",
            f"A prepared transaction has locked {lock.table}, so every write to it waits.",
            "Find it in pg_prepared_xacts, and end it with COMMIT PREPARED or ROLLBACK PREPARED.",
        )
    verb = f"waits behind process {lock.waits_for[0]} to lock" if lock.waits_for else "has locked"
    return Finding(
        "locked",
        f"Process {lock.pid} ({lock.description}) {verb} {lock.table}, so every write to it waits.",
        f"Let it finish, or end it: SELECT pg_terminate_backend({lock.pid});",
    )


def rights(missing: dict[str, list[str]]) -> Finding:
    lacks = "; ".join(
        f"{right} on {', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''}"
        for right, names in missing.items()
    )
    return Finding(
        "rights",
        f"The URL's role lacks rights that producers and workers need: {lacks}.",
        "Grant it SELECT, INSERT, UPDATE and DELETE on the schema's tables, and EXECUTE on its functions. "
        "If this role is only for looking, run `doctor` with the app's own URL.",
    )


def writes(database: Database) -> Iterator[Finding]:
    """On a new connection, which has the role's and the database's latest settings."""
    with contextlib.closing(database.connect(_WRITE_SECONDS)) as connection:
        if write_sql.is_read_only(connection):
            yield READ_ONLY
            return
        if connection.is_scarce:
            yield Finding(
                "connections",
                "Hardly a connection is free, so new producers and workers are refused.",
                "Close idle sessions, raise max_connections or the role's limit, or use a pooler.",
            )
        if missing := write_sql.missing_rights(connection):
            yield rights(missing)
        elif finding := _enqueue(connection):
            yield finding
    # A write that fails may have ended that connection.
    with contextlib.closing(database.connect(_WRITE_SECONDS)) as connection:
        yield from _disk(connection)


def _enqueue(connection: Connection) -> Finding | None:
    standbys = write_sql.required_standbys(connection)
    committing_since = None
    try:
        with connection.transaction():
            write_sql.write_messages(connection)
            committing_since = time.monotonic()
    except (ConnectionLost, StatementError) as error:
        if standbys and committing_since and time.monotonic() - committing_since >= _WRITE_SECONDS:
            return Finding(
                "standby_stalled",
                f"A commit has waited {_WRITE_SECONDS} seconds for a synchronous standby ({standbys}), "
                "and so does every enqueue.",
                "Bring that standby back, or take it out of synchronous_standby_names.",
            )
        return Finding(
            "enqueue_fails",
            f"A trial enqueue failed. {error}",
            "Look at the server's disk space and its log.",
        )
    return None


def _disk(connection: Connection) -> Iterator[Finding]:
    try:
        write_sql.write_temporary_file(connection)
    except (ConnectionLost, StatementError) as error:
        if not (isinstance(error, StatementError) and error.sqlstate == _OVER_TEMP_FILE_LIMIT):
            yield Finding(
                "disk_full",
                f"The server could not write 4 MB, so enqueues fail once a table must grow. {error}",
                "Free some space on the server's disk, or enlarge it.",
            )
