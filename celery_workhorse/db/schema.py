"""Schema migrations: numbered SQL files, append-only, applied in order under a lock."""

import contextlib
import functools
import re
from importlib import resources

from celery_workhorse.db.connection import Connection, qualify
from celery_workhorse.db.errors import SchemaError, StatementError

_INSUFFICIENT_PRIVILEGE = "42501"
_OLDEST_SERVER = 150000

# Building an index on a large table is silent for longer than any statement at run time.
_DEADLINE_SECONDS = 3600

_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('workhorse.schema_migration', 0))"

_TRY_INDEX_LOCK = "SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.index_build', 0))"

_NO_TIMEOUTS = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0"

# CREATE SCHEMA IF NOT EXISTS needs the right to create one even where a DBA has already done so.
_PRELUDE = """\
DO $$ BEGIN
    IF to_regnamespace(rtrim('workhorse.', '.')) IS NULL THEN
        EXECUTE 'CREATE SCHEMA ' || rtrim('workhorse.', '.');
    END IF;
END $$;
CREATE TABLE IF NOT EXISTS workhorse.schema_migration (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);
"""

# Not to_regclass: its cache can miss a table that was created while this session waited for the lock.
_IS_INSTALLED = "SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_migration'"


@functools.cache
def migrations() -> dict[int, str]:
    files = (resources.files(__package__) / "migrations").iterdir()
    found = {int(file.name[:4]): file.read_text("utf-8") for file in files if file.name.endswith(".sql")}
    return dict(sorted(found.items()))


def _index_of(sql: str) -> str | None:
    """A schema migration that builds an index concurrently does nothing else, and is optional."""
    found = re.search(r"^CREATE INDEX CONCURRENTLY (\w+)", sql, re.MULTILINE)
    return found[1] if found else None


def latest_version() -> int:
    return max(migrations())


def required_version() -> int:
    return max(version for version, sql in migrations().items() if not _index_of(sql))


def _applied(connection: Connection) -> set[int]:
    if not connection.run(_IS_INSTALLED, connection.schema):
        return set()
    return {version for (version,) in connection.run("SELECT version FROM workhorse.schema_migration")}


def installed_version(connection: Connection) -> int:
    return max(_applied(connection), default=0)


def _record(version: int) -> str:
    return f"INSERT INTO workhorse.schema_migration (version) VALUES ({version});\n"


def _in_one_transaction(after: int) -> list[int]:
    """In a new schema the tables are empty, so there the indexes are a part of it too."""
    return [
        version for version, sql in migrations().items() if version > after and not (after and _index_of(sql))
    ]


def _steps(versions: list[int]) -> str:
    steps = (
        migrations()[version].replace("INDEX CONCURRENTLY", "INDEX") + _record(version)
        for version in versions
    )
    return "\n".join([_PRELUDE, *steps])


def _index_steps(version: int) -> list[str]:
    sql = migrations()[version]
    # A build that was interrupted leaves an index that is not valid.
    return [f"DROP INDEX CONCURRENTLY IF EXISTS workhorse.{_index_of(sql)};\n", sql, _record(version)]


def script(schema: str, after: int = 0) -> str:
    """What ``migrate`` would run on a database at version ``after``, for a DBA to read and apply."""
    together = _in_one_transaction(after)
    later = [version for version in migrations() if version > after and version not in together]
    indexes = "".join(step for version in later for step in _index_steps(version))
    return qualify(
        f"BEGIN;\n{_NO_TIMEOUTS};\n{_LOCK};\n{_steps(together)}COMMIT;\n{indexes}", schema
    ).decode()


def migrate(connection: Connection, *, indexes: bool = True) -> list[int]:
    """Apply what is missing, and return the versions applied. All but the indexes is one transaction."""
    server, name = connection.run(
        "SELECT current_setting('server_version_num')::integer, current_setting('server_version')"
    )[0]
    if server < _OLDEST_SERVER:
        raise SchemaError(f"PostgreSQL 15 or later is needed; this server is {name}.")
    with connection.transaction(), connection.allowing(_DEADLINE_SECONDS):
        connection.run_script(f"{_NO_TIMEOUTS}; {_LOCK}")
        missing = _in_one_transaction(installed_version(connection))
        if missing:
            connection.run_script(_steps(missing))
    return missing + (build_indexes(connection) if indexes else [])


def build_indexes(connection: Connection) -> list[int]:
    """Build the missing indexes without stopping the queue. This waits for all older transactions to end."""
    built = []
    with connection.allowing(_DEADLINE_SECONDS):
        for version, sql in migrations().items():
            if _index_of(sql) and version not in _applied(connection) and _build_index(connection, version):
                built.append(version)
    return built


def _build_index(connection: Connection, version: int) -> bool:
    """Returns False if another process is building it. Waiting for that one would deadlock with it."""
    with contextlib.closing(connection.another()) as guard, guard.transaction():
        # In a transaction of its own, because behind a pooler a lock cannot belong to the session.
        guard.run("SET LOCAL idle_in_transaction_session_timeout = 0")
        if not guard.run(_TRY_INDEX_LOCK)[0][0] or version in _applied(guard):
            return False
        # Until its next statement, the guard would keep the last one's snapshot, and the build wait for it.
        guard.run_script("SET LOCAL jit = off")
        if connection.direct:
            connection.run_script(_NO_TIMEOUTS.replace("LOCAL ", ""))
        for step in _index_steps(version):
            connection.run_script(step)
    return True


def ensure(connection: Connection, *, install: bool) -> None:
    """A newer schema passes: each migration keeps the previous release working."""
    try:
        installed = installed_version(connection)
    except StatementError as error:
        if error.sqlstate != _INSUFFICIENT_PRIVILEGE:
            raise
        raise SchemaError(
            f'This role cannot read the schema "{connection.schema}" ({error}). Grant it USAGE on the '
            "schema, and SELECT, INSERT, UPDATE and DELETE on its tables."
        ) from None
    if installed >= required_version():
        return
    obstacle = "auto_migrate is off"
    if install:
        try:
            # A build would wait for the caller's own transaction. A worker builds the indexes later.
            migrate(connection, indexes=False)
        except StatementError as error:
            if error.sqlstate != _INSUFFICIENT_PRIVILEGE:
                raise
            obstacle = f"this role may not change it ({error})"
        else:
            return
    state = f"is at version {installed} of {latest_version()}" if installed else "is not installed"
    raise SchemaError(
        f'The schema "{connection.schema}" {state}, and {obstacle}. Run `celery -A APP workhorse migrate` '
        "as the database's owner, or give the output of `celery -A APP workhorse migrate --sql` to your DBA."
    )
