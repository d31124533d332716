"""Checks a database's schema, brings it up to date, and removes the functions that nothing uses any more."""

import contextlib
from typing import NamedTuple

from celery_workhorse.db import schema_scripts, sql_files
from celery_workhorse.db.connection import Connection
from celery_workhorse.db.errors import SchemaError, StatementError
from celery_workhorse.db.schema_scripts import RELEASE, Release, latest_version

_INSUFFICIENT_PRIVILEGE, _OBJECT_IN_USE, _HAS_DEPENDENTS = "42501", "55006", "2BP01"
_OLDEST_SERVER = 150000

# Building an index on a large table is silent for longer than any statement at run time.
_DEADLINE_SECONDS = 3600

# A producer has no lease, so nothing tells whether one still runs the last release. It gets this long.
KEPT_DAYS = 7

# Not to_regclass: its cache can miss a table that was created while this session waited for the lock.
_TABLES = """
SELECT tablename::text FROM pg_tables
WHERE schemaname = $1 AND tablename IN ('schema_migration', 'function_revision')
"""

_REVISIONS = """
SELECT (SELECT max(oldest_release) FROM workhorse.schema_migration),
    max(package_version), (bool_or(revision = $1)) IS TRUE
FROM workhorse.function_revision
"""

# The last column is how many days ago another revision took its place.
_REPLACED = """
SELECT revision, package_version, EXISTS (
        SELECT FROM workhorse.consumer WHERE function_revision = r.revision AND expires_at > now()),
    (SELECT date_part('epoch', now() - min(installed_at)) / 86400 FROM workhorse.function_revision later
     WHERE later.installed_at > r.installed_at)
FROM workhorse.function_revision r WHERE revision <> $1 AND package_version <= $2 ORDER BY installed_at
"""

_DROP_REVISION = """
WITH dropped AS (DELETE FROM workhorse.function_revision WHERE revision = $1 RETURNING functions)
SELECT 'DROP ROUTINE ' || string_agg(format('%I(%s)', proname, oidvectortypes(proargtypes)), ', ')
FROM dropped, pg_proc WHERE proname = ANY (functions) AND pronamespace = quote_ident($2)::regnamespace
"""

_VALID_INDEXES = """
SELECT relname::text FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
WHERE indisvalid AND relnamespace = quote_ident($1)::regnamespace
"""

_TRY_INDEX_LOCK = "SELECT pg_try_advisory_xact_lock(hashtextextended('workhorse.index_build', 0))"


class Installed(NamedTuple):
    version: int = 0
    # The oldest release that may use the schema, and the newest that has installed its functions.
    oldest_release: Release | None = None
    newest_release: Release | None = None
    has_functions: bool = False

    @property
    def is_behind(self) -> bool:
        return self.version < latest_version() or not self.has_functions

    @property
    def shortfall(self) -> str:
        """For a schema that is behind, the end of a sentence that begins with its name."""
        if self.version < latest_version():
            return (
                f"is at version {self.version} of {latest_version()}" if self.version else "is not installed"
            )
        return "lacks the functions of this release"


def installed(connection: Connection) -> Installed:
    """Raises SchemaError if a later release has shut this one out."""
    tables = {name for (name,) in connection.run(_TABLES, connection.schema)}
    if "schema_migration" not in tables:
        return Installed()
    version = connection.run("SELECT coalesce(max(version), 0) FROM workhorse.schema_migration")[0][0]
    if "function_revision" not in tables:
        return Installed(version)
    oldest, newest, has_functions = connection.run(_REVISIONS, sql_files.revision())[0]
    if oldest and tuple(oldest) > RELEASE:
        raise SchemaError(
            f'The schema "{connection.schema}" needs release {dotted(oldest)} of celery-workhorse or a later '
            f"one, and this is {dotted(RELEASE)}. Upgrade the package."
        )
    return Installed(version, oldest and tuple(oldest), newest and tuple(newest), has_functions)


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


def ensure(connection: Connection, *, install: bool) -> None:
    try:
        found = installed(connection)
    except StatementError as error:
        if error.sqlstate != _INSUFFICIENT_PRIVILEGE:
            raise
        raise SchemaError(
            f'This role cannot read the schema "{connection.schema}" ({error}). Grant it USAGE on the '
            "schema, and SELECT, INSERT, UPDATE and DELETE on its tables."
        ) from None
    if not found.is_behind:
        return
    obstacle = "auto_migrate is off"
    if install:
        try:
            # Not the indexes: a build would wait for the caller's own transaction. A worker builds them.
            migrate(connection)
        except StatementError as error:
            if error.sqlstate != _INSUFFICIENT_PRIVILEGE:
                raise
            obstacle = f"this role may not change it ({error})"
        else:
            return
    raise SchemaError(
        f'The schema "{connection.schema}" {found.shortfall}, and {obstacle}. Run `celery -A APP workhorse '
        "migrate` as the database's owner, or give the output of `celery -A APP workhorse migrate --sql` to "
        "your DBA."
    )


def migrate(connection: Connection) -> bool:
    """Apply the missing schema migrations and install this release's functions. False if all was there."""
    server, name = connection.run(
        "SELECT current_setting('server_version_num')::integer, current_setting('server_version')"
    )[0]
    if server < _OLDEST_SERVER:
        raise SchemaError(f"PostgreSQL 15 or later is needed; this server is {name}.")
    has_changed = False
    with connection.allowing(_DEADLINE_SECONDS):
        while _apply_next(connection):
            has_changed = True
    return has_changed


def _apply_next(connection: Connection) -> bool:
    with connection.transaction():
        connection.run_script(schema_scripts.begin())
        found = installed(connection)
        if not found.is_behind:
            return False
        check_version(found.version)
        # After a rollback, the views stay those of the later release, which may have more columns.
        shared = (found.newest_release or ()) <= RELEASE
        steps = schema_scripts.transactions(found.version, functions=not found.has_functions, shared=shared)
        try:
            connection.run_script(steps[0])
        except StatementError as error:
            if error.sqlstate != _OBJECT_IN_USE:
                raise
            raise SchemaError(
                f"{error} Stop them, and then run `celery -A APP workhorse migrate`. Producers can go on."
            ) from None
    return True


def check_version(version: int) -> None:
    """The migrations start only from a version that was released."""
    known = [0, *(one.version for one in schema_scripts.migrations())]
    if version < latest_version() and version not in known:
        raise SchemaError(
            f"No release has left a schema at version {version}. Run `workhorse migrate` with the next "
            "release after the code that installed it, and then with this one."
        )


def build_indexes(connection: Connection) -> bool:
    """Build the missing indexes without stopping the queue. This waits for all older transactions to end."""
    with connection.allowing(_DEADLINE_SECONDS):
        built = [name for name in _missing_indexes(connection) if _build_index(connection, name)]
    return bool(built)


def _missing_indexes(connection: Connection) -> list[str]:
    valid = {name for (name,) in connection.run(_VALID_INDEXES, connection.schema)}
    return [name for name in schema_scripts.indexes() if name not in valid]


def _build_index(connection: Connection, name: str) -> bool:
    """Returns False if another process is building it. Waiting for that one would deadlock with it."""
    with contextlib.closing(connection.another()) as guard, guard.transaction():
        # In a transaction of its own, because behind a pooler a lock cannot belong to the session.
        guard.run("SET LOCAL idle_in_transaction_session_timeout = 0")
        if not guard.run(_TRY_INDEX_LOCK)[0][0] or name not in _missing_indexes(guard):
            return False
        # Until its next statement, the guard would keep the last one's snapshot, and the build wait for it.
        guard.run_script("SET LOCAL jit = off")
        if connection.direct:
            connection.run_script("SET statement_timeout = 0; SET lock_timeout = 0")
        # A build that was interrupted leaves an index that is not valid.
        connection.run_script(f"DROP INDEX CONCURRENTLY IF EXISTS workhorse.{name}")
        connection.run_script(schema_scripts.indexes()[name])
    return True


def drop_unused_functions(connection: Connection) -> list[str]:
    """Those of earlier revisions. Returns a sentence for each such revision, dropped or kept."""
    sentences = []
    for revision, release, has_worker, days in connection.run(_REPLACED, sql_files.revision(), list(RELEASE)):
        whose = f"the functions of release {dotted(release)}"
        if has_worker:
            sentences.append(f"Kept {whose}, which a live worker uses.")
        elif days is None or days < KEPT_DAYS:
            sentences.append(
                f"Kept {whose} for its producers. "
                f"A `migrate` removes them once {KEPT_DAYS} days have passed since the upgrade."
            )
        elif obstacle := _drop_revision(connection, revision):
            sentences.append(f"Kept {whose}, because something else in the database uses them: {obstacle}.")
        else:
            sentences.append(f"Removed {whose}.")
    return sentences


def _drop_revision(connection: Connection, revision: str) -> StatementError | None:
    try:
        with connection.transaction():
            # With this path, the statement needs no schema in its text, which would be qualified again.
            connection.run("SELECT set_config('search_path', quote_ident($1), true)", connection.schema)
            if statement := connection.run(_DROP_REVISION, revision, connection.schema)[0][0]:
                connection.run_script(statement)
    except StatementError as error:
        if error.sqlstate != _HAS_DEPENDENTS:
            raise
        return error
    return None
