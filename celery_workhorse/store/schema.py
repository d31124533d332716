"""Schema migrations: numbered SQL files, append-only, applied in order under a lock."""

import functools
from importlib import resources

from celery_workhorse.store.connection import Connection, qualify
from celery_workhorse.store.errors import SchemaError, StatementError

_INSUFFICIENT_PRIVILEGE = "42501"
_OLDEST_SERVER = 150000

# Building an index on a large table is silent for longer than any statement at run time.
_DEADLINE_SECONDS = 3600

_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended('workhorse.schema_migration', 0))"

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


def latest_version() -> int:
    return max(migrations())


def installed_version(connection: Connection) -> int:
    if not connection.run(_IS_INSTALLED, connection.schema):
        return 0
    return int(connection.run("SELECT coalesce(max(version), 0) FROM workhorse.schema_migration")[0][0])


def _steps(after: int) -> str:
    return _PRELUDE + "".join(
        f"\n{sql}\nINSERT INTO workhorse.schema_migration (version) VALUES ({version});\n"
        for version, sql in migrations().items()
        if version > after
    )


def script(schema: str, after: int = 0) -> str:
    """What ``migrate`` would run on a database at version ``after``, for a DBA to read and apply."""
    return qualify(f"BEGIN;\n{_LOCK};\n{_steps(after)}COMMIT;\n", schema).decode()


def migrate(connection: Connection) -> list[int]:
    """Apply what is missing, all or nothing, and return the versions applied."""
    server, name = connection.run(
        "SELECT current_setting('server_version_num')::integer, current_setting('server_version')"
    )[0]
    if server < _OLDEST_SERVER:
        raise SchemaError(f"PostgreSQL 15 or later is needed; this server is {name}.")
    with connection.transaction(), connection.allowing(_DEADLINE_SECONDS):
        connection.run(_LOCK)
        installed = installed_version(connection)
        missing = [version for version in migrations() if version > installed]
        if missing:
            connection.run_script(_steps(installed))
    return missing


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
    if installed >= latest_version():
        return
    obstacle = "auto_migrate is off"
    if install:
        try:
            migrate(connection)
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
