import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from celery_workhorse.db import leases, schema, schema_scripts, sql_files
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import SchemaError
from celery_workhorse.db.options import Options
from tests.support import libpq_url
from tests.support.site import ROOT
from tests.system.broker.tasks import MODULE

_FUNCTIONS = "SELECT proname FROM pg_proc WHERE pronamespace = 'workhorse'::regnamespace"
_A_WEEK_LATER = "UPDATE workhorse.function_revision SET installed_at = installed_at - interval '8 days'"


@contextlib.contextmanager
def another_release(url, revision, release):
    """A connection of a release whose functions have another text."""
    sql_files.qualify.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sql_files, "revision", lambda: revision)
            for module in (schema, schema_scripts):
                patch.setattr(module, "RELEASE", release)
            with contextlib.closing(Database.at(url).connect(check_schema=False)) as connection:
                schema.ensure(connection, install=True)
                yield connection
    finally:
        sql_files.qualify.cache_clear()


def test_the_release_is_the_packages_version():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'\nversion = "{schema.dotted(schema_scripts.RELEASE)}.' in project


def test_processes_that_start_together_install_it_once(database_url):
    def migrate(_):
        with contextlib.closing(Database.at(database_url).connect(check_schema=False)) as connection:
            return schema.migrate(connection)

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(migrate, range(6))) == [False] * 5 + [True]


def test_another_schema_name_leaves_the_default_one_alone(database_url, sql):
    Database.at(database_url, Options(schema="My-Jobs")).check()
    schemas = "SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information|public)'"
    assert sql.execute(schemas).fetchall() == [("My-Jobs",)]
    in_public = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    assert sql.execute(in_public).fetchone() == (0,)


def test_without_auto_migrate_the_error_gives_the_command(database_url):
    with pytest.raises(SchemaError, match=r"is not installed.*workhorse migrate"):
        Database.at(database_url, Options(auto_migrate=False)).check()


def test_a_schema_from_a_later_release_is_accepted_unless_it_needs_that_release(database_url, sql):
    sql.execute(schema_scripts.script("workhorse"))
    sql.execute("INSERT INTO workhorse.schema_migration VALUES (9998)")
    assert Database.at(database_url).run("SELECT count(*) FROM workhorse.message") == [(0,)]

    sql.execute("INSERT INTO workhorse.schema_migration (version, oldest_release) VALUES (9999, '{7,10}')")
    with pytest.raises(SchemaError, match=r"needs release 7\.10 .* Upgrade the package"):
        Database.at(database_url, Options(poll_seconds=2)).check()


def test_a_version_that_no_release_has_left_is_refused(database_url, sql):
    sql.execute("CREATE SCHEMA workhorse; CREATE TABLE workhorse.schema_migration AS SELECT 12 AS version")
    with pytest.raises(SchemaError, match="No release has left a schema at version 12"):
        Database.at(database_url).check()


def test_two_releases_use_their_own_functions_until_the_earlier_ones_are_unused(database_url, sql):
    database, holder = Database.at(database_url), "00000000-0000-0000-0000-000000000001"
    leases.register(database, holder, "old", ["celery"], {}, 3600)
    ours = {name for (name,) in sql.execute(_FUNCTIONS)}

    with another_release(database_url, "0000aaaa", (9, 0)) as later:
        assert schema.drop_unused_functions(later) == [
            "Kept the functions of release 0.3, which a live worker uses."
        ]
    assert leases.renew(database, holder, ["celery"], stopping=False).held
    leases.unregister(database, holder, wake=False)

    with another_release(database_url, "0000aaaa", (9, 0)) as later:
        assert "for its producers" in schema.drop_unused_functions(later)[0]
        sql.execute(_A_WEEK_LATER)
        assert schema.drop_unused_functions(later) == ["Removed the functions of release 0.3."]
    left = {name for (name,) in sql.execute(_FUNCTIONS)}
    assert (len(left), left & ours) == (len(ours), {*sql_files.PUBLIC_FUNCTIONS, "tag_buckets", "id_buckets"})
    assert sql.execute("SELECT workhorse.enqueue('echo', '{}', task_id => 'id')").fetchone() == ("id",)

    # A rollback installs its functions again, and leaves the later release's views and functions alone.
    with contextlib.closing(database.connect(check_schema=False)) as connection:
        schema.ensure(connection, install=True)
        sql.execute(_A_WEEK_LATER)
        assert schema.drop_unused_functions(connection) == []
    assert {name for (name,) in sql.execute(_FUNCTIONS)} == left | ours
    assert "_0000aaaa" in sql.execute("SELECT pg_get_viewdef('workhorse.tasks_view')").fetchone()[0]


def test_a_new_revision_keeps_the_grants_where_functions_are_not_public(database_url, sql):
    role = f"user_of_{sql.info.dbname}"
    sql.execute(f"CREATE ROLE {role} LOGIN; ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON ROUTINES FROM PUBLIC")
    Database.at(database_url).check()
    sql.execute(
        f"GRANT USAGE ON SCHEMA workhorse TO {role}; GRANT SELECT ON workhorse.stats_view TO {role}; "
        f"GRANT EXECUTE ON ALL ROUTINES IN SCHEMA workhorse TO {role}"
    )
    with another_release(database_url, "0000aaaa", (9, 0)):
        pass
    with psycopg.connect(libpq_url(database_url), user=role) as connection:
        assert connection.execute("SELECT * FROM workhorse.stats_view").fetchall() == []
        assert connection.execute("SELECT workhorse.enqueue('echo', '{}')").fetchone()


def test_every_table_can_be_in_a_publication_and_nothing_needs_md5(database_url, sql):
    Database.at(database_url).check()
    sql.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    tables = sql.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse'").fetchall()
    assert len(tables) > 30
    for (table,) in tables:
        sql.execute(f"DELETE FROM workhorse.{table}")
    assert "md5" not in schema_scripts.script("workhorse").lower()


def test_a_child_keeps_to_its_own_release_when_the_package_is_upgraded_in_place(site):
    installed = shutil.copytree(ROOT / "celery_workhorse", site.folder / "celery_workhorse")
    site.cwd, site.environment["PYTHONPATH"] = site.folder, str(ROOT)
    site.worker(MODULE)
    (installed / "db/functions/start.sql").write_text("-- The next release's, which has other arguments.\n")
    (installed / "db/tables/9999.sql").write_text("CREATE TABLE workhorse.of_the_next_release ();\n")
    assert site.app(MODULE).tasks["add"].delay(1, 2).get(timeout=30) == 3
    assert site.count("function_revision") == 1
    assert site.count("schema_migration WHERE version = 9999") == 0
