"""Asynchronous connections of each kind, and waiting without blocking the loop."""

import asyncio
import contextlib
import time

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from celery_workhorse.db.url import connection_parameters
from tests.support import libpq_url

KINDS = [
    "psycopg",
    "session on psycopg",
    "session on asyncpg",
    "connection on psycopg",
    "connection on asyncpg",
]

every_kind = pytest.mark.parametrize("kind", KINDS)
every_driver = pytest.mark.parametrize("kind", KINDS[:3])


def engine_for(driver, url, **options):
    parameters = connection_parameters(url)
    address = sqlalchemy.URL.create(
        f"postgresql+{driver}",
        parameters["user"],
        database=parameters["dbname"],
        query={"host": parameters["host"], "port": parameters["port"]},
    )
    return create_async_engine(address, **options)


@contextlib.asynccontextmanager
async def connect(kind, url, *, autocommit=False):
    """Whatever has not been committed at the block's end is rolled back."""
    if kind == "psycopg":
        connection = await psycopg.AsyncConnection.connect(libpq_url(url), autocommit=autocommit)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(connection.close)
            yield connection
        return
    shape, _, driver = kind.partition(" on ")
    engine = engine_for(driver, url, **({"isolation_level": "AUTOCOMMIT"} if autocommit else {}))
    try:
        async with AsyncSession(engine) if shape == "session" else engine.connect() as made:
            yield made
    finally:
        await engine.dispose()


def execute(connection, statement):
    is_psycopg = isinstance(connection, psycopg.AsyncConnection)
    return connection.execute(statement if is_psycopg else sqlalchemy.text(statement))


def transaction(connection):
    return connection.transaction() if isinstance(connection, psycopg.AsyncConnection) else connection.begin()


def savepoint(connection):
    is_psycopg = isinstance(connection, psycopg.AsyncConnection)
    return connection.transaction() if is_psycopg else connection.begin_nested()


async def until(condition, seconds=30):
    """``wait_until`` for a coroutine. Each pause is also a turn of the loop."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {condition}"
        await asyncio.sleep(0.02)
    return value


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    # Until its caller next yields, asyncio holds the error that it has thrown into it, and the error's
    # traceback holds every frame of the cancelled task.
    await asyncio.sleep(0)


@contextlib.contextmanager
def locked(site, table):
    """Every statement on the table stalls until the block ends."""
    with psycopg.connect(libpq_url(site.url)) as connection:
        connection.execute(f"LOCK workhorse.{table}")
        yield


def stalled(site):
    """How many statements wait for a lock. A worker's own do not count."""
    query = (
        "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' "
        "AND application_name <> 'worker'"
    )
    return len(site.query(query))


def tables_holding(site, text):
    """The package's tables that have it in any row, as text or as bytes."""
    tables = site.query("SELECT tablename FROM pg_tables WHERE schemaname = 'workhorse'")
    search = " UNION ".join(
        f"SELECT '{name}' FROM workhorse.{name} r, wanted WHERE strpos(r::text, form) > 0"
        for (name,) in tables
    )
    rows = site.query(f"WITH wanted (form) AS (VALUES (%s), (%s)) {search}", text, text.encode().hex())
    return [name for (name,) in rows]
