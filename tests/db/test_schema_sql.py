"""The generated ``schema.sql``."""

import re
from pathlib import Path

import psycopg
import pytest

from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from tests.support import libpq_url
from tools import schema_sql

EVERY_OBJECT = Path(__file__).with_name("every_object.sql").read_text("utf-8")


@pytest.fixture
def installed(database_url, sql):
    Database.at(database_url).check()
    return sql


def with_every_object(connection):
    connection.execute(EVERY_OBJECT)
    return schema_sql.render(connection, schema_sql.migration_text() + EVERY_OBJECT)


def test_the_committed_file_is_up_to_date(installed):
    generated = schema_sql.render(installed, schema_sql.migration_text())
    assert schema_sql.TARGET.read_text("utf-8") == generated, "schema.sql is stale. Run `make schema`."


def test_the_newest_postgresql_gives_the_same_text(installed, monkeypatch):
    if installed.info.server_version >= 180000:
        pytest.skip("There is no older PostgreSQL here to compare with")
    monkeypatch.setenv("WORKHORSE_POSTGRES", "18")
    with Server() as server, psycopg.connect(libpq_url(server.url()), autocommit=True) as newest:
        Database.at(server.url()).check()
        Database.close_all()
        assert with_every_object(newest) == with_every_object(installed)


def dump(postgres, connection):
    path = postgres.folder / "dump.sql"
    address = libpq_url(postgres.url(connection.info.dbname))
    postgres.run("pg_dump", "--schema-only", "--file", path, address)
    # These lines hold a random key.
    return re.sub(r"(?m)^\\(un)?restrict .*", "", path.read_text("utf-8"))


def test_it_leaves_nothing_out(postgres, installed):
    """If this fails after a new schema migration, teach ``tools/schema_sql.py`` the new kind of object."""
    generated = with_every_object(installed)

    with psycopg.connect(libpq_url(postgres.create_database("from_schema_sql")), autocommit=True) as copy:
        copy.execute(generated)
        original = dump(postgres, installed)
        assert "CREATE TRIGGER sample_changed" in original
        assert dump(postgres, copy) == original


def test_it_keeps_each_objects_latest_comment(installed):
    generated = with_every_object(installed)

    assert dict(re.findall(r"-- The reason for the (\w+)\.\n.*?(sample\w*)", generated)) == {
        "table": "sample",
        "column": "sample_reason",
        "index": "sample_partial",
        "trigger": "sample_changed",
    }
    assert ("An outdated comment" in generated, "The comment that replaces it" in generated) == (False, True)
