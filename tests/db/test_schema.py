import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_workhorse.db import schema
from celery_workhorse.db.database import Database
from celery_workhorse.db.errors import SchemaError
from celery_workhorse.db.options import Options


def test_migrations_are_numbered_without_a_gap():
    assert list(schema.migrations()) == list(range(1, schema.latest_version() + 1))


def test_processes_that_start_together_install_it_once(database_url):
    def migrate(_):
        with contextlib.closing(Database.at(database_url).connect(check_schema=False)) as connection:
            return schema.migrate(connection)

    with ThreadPoolExecutor(6) as pool:
        applied = sorted(pool.map(migrate, range(6)))
    assert applied == [[]] * 5 + [list(schema.migrations())]


def test_another_schema_name_leaves_the_default_one_alone(database_url, sql):
    Database.at(database_url, Options(schema="My-Jobs")).check()
    schemas = "SELECT nspname FROM pg_namespace WHERE nspname !~ '^(pg_|information|public)'"
    assert sql.execute(schemas).fetchall() == [("My-Jobs",)]
    in_public = "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"
    assert sql.execute(in_public).fetchone() == (0,)


def test_without_auto_migrate_the_error_gives_the_command(database_url):
    with pytest.raises(SchemaError, match=r"is not installed.*workhorse migrate"):
        Database.at(database_url, Options(auto_migrate=False)).check()


def test_a_schema_from_a_later_release_is_accepted(database_url, sql):
    sql.execute(schema.script("workhorse"))
    sql.execute("INSERT INTO workhorse.schema_migration VALUES (9999)")
    assert Database.at(database_url).run("SELECT count(*) FROM workhorse.message") == [(0,)]
