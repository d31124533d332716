"""The SQL that installs or upgrades the schema. ``migrate`` runs it, and ``migrate --sql`` prints it.

Tables and data change by the numbered files in ``tables/``. Functions, views and triggers are replaced.
"""

import functools
import re
from typing import NamedTuple

from celery_workhorse.db import sql_files
from celery_workhorse.db.sql_files import read

Release = tuple[int, ...]

# This package's version, without its last number.
RELEASE: Release = (0, 3)


class Migration(NamedTuple):
    version: int
    sql: str
    # Whether it leaves the queue's tables unlocked, so that it may take as long as they are large.
    is_online: bool
    # Set if the workers of earlier releases cannot stand beside it.
    oldest_release: Release | None


@functools.cache
def migrations() -> list[Migration]:
    found = []
    for name, sql in sql_files.folder("tables").items():
        oldest = re.match(r"-- Oldest release: (\d+)\.(\d+)\n", sql)
        release = (int(oldest[1]), int(oldest[2])) if oldest else None
        found.append(Migration(int(name[:4]), sql, name.endswith(".online"), release))
    return found


def latest_version() -> int:
    return migrations()[-1].version


@functools.cache
def indexes() -> dict[str, str]:
    statements = re.finditer(r"CREATE INDEX CONCURRENTLY (\w+)[^;]*;\n", read("indexes.sql"))
    return {statement[1]: statement[0] for statement in statements}


def begin() -> str:
    """What each transaction starts with. One process at a time gets past it."""
    return read("migrate", "begin.sql")


def transactions(after: int, *, functions: bool = True, shared: bool = True) -> list[str]:
    """The text of each transaction that a schema at version ``after`` needs.

    ``functions`` says whether this revision's are to be installed, and ``shared`` whether the views, the
    triggers and the public functions are to use them.
    """
    missing = [one for one in migrations() if one.version > after]
    code = _functions(shared=shared) if functions else ""
    if not after:
        # The tables are empty, so all is one transaction.
        every_index = "".join(indexes().values()).replace(" CONCURRENTLY", "")
        return [read("migrate", "create_schema.sql") + "".join(map(_applied, missing)) + code + every_index]
    online: list[str] = []
    while missing and missing[-1].is_online:
        online.insert(0, _applied(missing.pop()))
    if not (missing or code):
        return online
    refusal = fence = ""
    if oldest := max(filter(None, (one.oldest_release for one in missing)), default=None):
        refusal = read("migrate", "refuse_older_workers.sql").replace("{oldest}", _array(oldest))
        fence = read("migrate", "end_older_leases.sql").replace("{oldest}", _array(oldest))
    views = re.findall(r"VIEW workhorse\.(\w+)", read("views.sql"))
    lock = read("migrate", "lock_queue.sql").replace("{views}", _array(views))
    grants = read("migrate", "copy_grants.sql").replace("{revision}", sql_files.revision())
    # The first look spares the queue a stop for nothing, and the second cannot miss a worker.
    return [refusal + lock + refusal + fence + "".join(map(_applied, missing)) + code + grants, *online]


def _applied(migration: Migration) -> str:
    version, oldest = migration.version, migration.oldest_release
    columns, values = ("", "") if oldest is None else (", oldest_release", f", '{_array(oldest)}'")
    record = f"INSERT INTO workhorse.schema_migration (version{columns}) VALUES ({version}{values});\n"
    return migration.sql + record


def _functions(*, shared: bool) -> str:
    revision, own = sql_files.revision(), sql_files.own_functions()
    # With OR REPLACE, a DBA can apply the script to a database that has this revision already.
    sql = re.sub(r"(?m)^CREATE (?=FUNCTION|AGGREGATE)", "CREATE OR REPLACE ", "".join(own.values()))
    if shared:
        sql += (
            "SELECT set_config('migration.enqueue_before', "
            "ARRAY(SELECT oid FROM pg_proc WHERE proname = 'enqueue')::text, true);\n"
            + "".join(sql_files.folder("functions")[name] for name in sql_files.PUBLIC_FUNCTIONS)
            + read("migrate", "replace_enqueue.sql")
            + read("views.sql")
            + read("triggers.sql")
        )
    names = _array([f"{name}_{revision}" for name in own])
    return (
        f"{sql}INSERT INTO workhorse.function_revision (revision, package_version, functions)\n"
        f"VALUES ('{revision}', '{_array(RELEASE)}', '{names}')\n"
        "ON CONFLICT (revision) DO UPDATE SET installed_at = excluded.installed_at;\n"
    )


def _array(items: Release | list[str]) -> str:
    return f"{{{','.join(map(str, items))}}}"


def script(schema: str, after: int = 0) -> str:
    """What ``migrate`` would run on a database at version ``after``, for a DBA to read and apply."""
    steps = [f"BEGIN;\n{begin()}{sql}COMMIT;\n" for sql in transactions(after)]
    if after:
        steps += [sql.replace("CONCURRENTLY", "CONCURRENTLY IF NOT EXISTS") for sql in indexes().values()]
    return sql_files.qualify("".join(steps), schema).decode()
