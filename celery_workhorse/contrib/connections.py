"""Finding the psycopg connection under a Django or SQLAlchemy one, without importing either library."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import psycopg

from celery_workhorse.store.caller_transaction import CallerConnection, ConnectionSource
from celery_workhorse.store.errors import ConfigurationError


def connection_source(given: Any) -> ConnectionSource:
    """The result is called at each enqueue, because a session changes its connection at each commit."""
    if isinstance(given, psycopg.Connection):
        return functools.partial(CallerConnection, given)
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
        _check_sqlalchemy(given.dialect)
        return functools.partial(_sqlalchemy_connection, given)
    raise ConfigurationError(
        "publish_on and finish_on take a psycopg 3 connection, a Django connection, or a SQLAlchemy session "
        "or connection, none of them asynchronous. "
        f"This is a {type(given).__module__}.{type(given).__qualname__}."
    )


def _is_instance(value: object, module: str, name: str) -> bool:
    """A library that has not been imported cannot have made the value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def check_django(wrapper: Any) -> None:
    if wrapper.Database is not psycopg:
        raise ConfigurationError(
            f"Django's database {wrapper.alias!r} uses the driver {wrapper.Database.__name__}. A task can "
            "join a transaction only on django.db.backends.postgresql with psycopg 3."
        )


def django_connection(wrapper: Any) -> CallerConnection:
    wrapper.validate_thread_sharing()
    wrapper.validate_no_broken_transaction()
    wrapper.ensure_connection()
    return CallerConnection(wrapper.connection, functools.partial(_django_error_handling, wrapper))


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


def _check_sqlalchemy(dialect: Any) -> None:
    if (dialect.name, dialect.driver) != ("postgresql", "psycopg") or dialect.is_async:
        kind = "asynchronous " if dialect.is_async else ""
        raise ConfigurationError(
            f"The SQLAlchemy engine uses the {kind}driver {dialect.name}+{dialect.driver}. A task can join a "
            "transaction only on a synchronous engine whose URL starts with postgresql+psycopg://."
        )


def _sqlalchemy_connection(connection: Any) -> CallerConnection:
    _check_sqlalchemy(connection.dialect)
    if not connection.in_transaction():
        # Begin as a first statement would. Otherwise commit() does nothing, and the task is lost.
        connection.begin()
    return CallerConnection(connection.connection.driver_connection)
