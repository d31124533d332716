"""Finding the driver's connection under a Django or SQLAlchemy one, without importing either library."""

import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import psycopg

from celery_workhorse.contrib.async_drivers import AsyncCallerConnection, Asyncpg, AsyncPsycopg
from celery_workhorse.contrib.drivers import on_driver
from celery_workhorse.db.caller_transaction import CallerConnection, ConnectionSource
from celery_workhorse.db.errors import ConfigurationError

AsyncConnectionSource = Callable[[], Awaitable[AsyncCallerConnection]]

_SQLALCHEMY_ASYNC = "sqlalchemy.ext.asyncio"


def connection_source(given: Any) -> ConnectionSource:
    """The result is called at each enqueue, because a session changes its connection at each commit."""
    if isinstance(given, psycopg.Connection) or _is_instance(given, "psycopg2.extensions", "connection"):
        return functools.partial(on_driver, given)
    if _is_instance(given, "django.utils.connection", "ConnectionProxy") and hasattr(given, "vendor"):
        given = sys.modules["django.db"].connections[given.alias]
    if _is_instance(given, "django.db.backends.base.base", "BaseDatabaseWrapper"):
        check_django(given)
        return functools.partial(django_connection, given)
    if _is_instance(given, "sqlalchemy.orm", "scoped_session"):
        given = given()
    if _is_instance(given, "sqlalchemy.orm", "Session"):
        return lambda: _sqlalchemy_connection(given.connection())
    if _is_instance(given, "sqlalchemy.engine", "Connection"):
        _check_sqlalchemy(given.dialect, is_async=False)
        return functools.partial(_sqlalchemy_connection, given)
    raise ConfigurationError(
        "`with publish_on` and finish_on take a psycopg 3 connection, a psycopg2 connection, a Django "
        f"connection, or a SQLAlchemy session or connection. This is a {_type_name(given)}. For an "
        "asynchronous session or connection, write `async with publish_on(...)`."
    )


def async_connection_source(given: Any) -> AsyncConnectionSource:
    if isinstance(given, psycopg.AsyncConnection):
        return functools.partial(_async_psycopg_connection, given)
    if _is_instance(given, _SQLALCHEMY_ASYNC, "async_scoped_session"):
        given = given()
    if _is_instance(given, _SQLALCHEMY_ASYNC, "AsyncSession"):
        return functools.partial(_async_session_connection, given)
    if _is_instance(given, _SQLALCHEMY_ASYNC, "AsyncConnection"):
        _check_sqlalchemy(given.dialect, is_async=True)
        return functools.partial(_async_sqlalchemy_connection, given)
    raise ConfigurationError(
        "`async with publish_on` takes psycopg's AsyncConnection, or SQLAlchemy's AsyncSession or "
        f"AsyncConnection. This is a {_type_name(given)}. For a synchronous session or connection, write "
        "`with publish_on(...)`."
    )


def sqlalchemy_object(given: Any) -> Any:
    """The synchronous ``Session`` or ``Connection`` that it is or stands for, if any."""
    if _is_instance(given, "sqlalchemy.orm", "scoped_session") or _is_instance(
        given, _SQLALCHEMY_ASYNC, "async_scoped_session"
    ):
        given = given()
    if _is_instance(given, _SQLALCHEMY_ASYNC, "AsyncSession"):
        return given.sync_session
    if _is_instance(given, _SQLALCHEMY_ASYNC, "AsyncConnection"):
        return given.sync_connection
    is_session = _is_instance(given, "sqlalchemy.orm", "Session")
    return given if is_session or _is_instance(given, "sqlalchemy.engine", "Connection") else None


def is_driver_connection(given: Any) -> bool:
    is_psycopg = isinstance(given, psycopg.Connection | psycopg.AsyncConnection)
    return is_psycopg or _is_instance(given, "psycopg2.extensions", "connection")


def _is_instance(value: object, module: str, name: str) -> bool:
    """A library that has not been imported cannot have made the value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def check_django(wrapper: Any) -> None:
    if wrapper.Database.__name__ not in ("psycopg", "psycopg2"):
        raise ConfigurationError(
            f"Django's database {wrapper.alias!r} uses the driver {wrapper.Database.__name__}. A task can "
            "join a transaction only on django.db.backends.postgresql, with psycopg 3 or psycopg2."
        )


def django_connection(wrapper: Any) -> CallerConnection:
    wrapper.validate_thread_sharing()
    wrapper.validate_no_broken_transaction()
    wrapper.ensure_connection()
    return on_driver(wrapper.connection, functools.partial(_django_error_handling, wrapper))


@contextlib.contextmanager
def _django_error_handling(wrapper: Any) -> Iterator[None]:
    """Raise Django's errors, and do not let an ``atomic()`` that PostgreSQL has aborted seem to commit."""
    from django.db import DatabaseError

    try:
        with wrapper.wrap_database_errors:
            yield
    except DatabaseError:
        if wrapper.in_atomic_block:
            wrapper.set_rollback(True)
        raise


def _check_sqlalchemy(dialect: Any, *, is_async: bool) -> None:
    if dialect.is_async and not is_async:
        raise ConfigurationError(
            f"The SQLAlchemy engine uses the asynchronous driver {dialect.name}+{dialect.driver}. Give its "
            "AsyncSession or AsyncConnection to `async with publish_on(...)`."
        )
    other = "asyncpg" if is_async else "psycopg2"
    if dialect.name != "postgresql" or dialect.driver not in ("psycopg", other):
        raise ConfigurationError(
            f"The SQLAlchemy engine uses the driver {dialect.name}+{dialect.driver}. A task can join a "
            f"transaction only on postgresql+psycopg or postgresql+{other}."
        )


def _begun(connection: Any) -> Any:
    """The pool's connection under SQLAlchemy's synchronous one."""
    if not connection.in_transaction():
        # Begin as a first statement would. Otherwise commit() does nothing, and the task is lost.
        connection.begin()
    return connection.connection


def _sqlalchemy_connection(connection: Any) -> CallerConnection:
    _check_sqlalchemy(connection.dialect, is_async=False)
    return on_driver(_begun(connection).driver_connection)


async def _async_psycopg_connection(connection: Any) -> AsyncCallerConnection:
    return AsyncPsycopg(connection)


async def _async_session_connection(session: Any) -> AsyncCallerConnection:
    return await _async_sqlalchemy_connection(await session.connection())


async def _async_sqlalchemy_connection(connection: Any) -> AsyncCallerConnection:
    _check_sqlalchemy(connection.dialect, is_async=True)
    pooled = await connection.run_sync(_begun)
    if connection.dialect.driver == "asyncpg":
        return Asyncpg(pooled.driver_connection, pooled.dbapi_connection, connection)
    return AsyncPsycopg(pooled.driver_connection, connection)
