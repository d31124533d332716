"""Tasks that credit an account with ``finish_on``, on each driver."""

import contextlib
import functools
import os
import signal
from pathlib import Path

import psycopg
import psycopg2
import sqlalchemy

from celery_workhorse import Contract, ContractTask, Version, finish_on
from celery_workhorse.db.url import connection_parameters
from tests.contrib.django_project.drivers import use_psycopg2
from tests.support import libpq_url, wait_until
from tests.system.broker import tasks as broker_tasks

MODULE = __name__

# These use the driver that the setting test_driver names.
FRAMEWORKS = ["django", "sqlalchemy"]

_CREDIT = "INSERT INTO ledger VALUES ('{}')"


@contextlib.contextmanager
def _psycopg(url, name):
    with psycopg.connect(libpq_url(url), autocommit=True) as connection, connection.transaction():
        connection.execute(_CREDIT.format(name))
        yield connection


@contextlib.contextmanager
def _psycopg2(url, name):
    with contextlib.closing(psycopg2.connect(libpq_url(url))) as connection, connection:
        connection.cursor().execute(_CREDIT.format(name))
        yield connection


@contextlib.contextmanager
def _sqlalchemy(driver, url, name):
    from sqlalchemy.orm import Session

    engine = sqlalchemy.create_engine(
        f"postgresql+{driver}://", connect_args=connection_parameters(url), poolclass=sqlalchemy.NullPool
    )
    with Session(engine) as session, session.begin():
        session.execute(sqlalchemy.text(_CREDIT.format(name)))
        yield session


@contextlib.contextmanager
def _django(driver, url, name):
    from django.conf import settings
    from django.db import connection, transaction

    if not settings.configured:
        if driver == "psycopg2":
            use_psycopg2()
        parameters = connection_parameters(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parameters.pop("dbname")}
        settings.configure(DATABASES={"default": {**database, "OPTIONS": parameters}})
    assert connection.Database.__name__ == driver
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(_CREDIT.format(name))
        yield connection


def transaction(driver, url, name, underneath="psycopg"):
    """One that has credited the name."""
    transactions = {
        "psycopg": _psycopg,
        "psycopg2": _psycopg2,
        "django": functools.partial(_django, underneath),
        "sqlalchemy": functools.partial(_sqlalchemy, underneath),
    }
    return transactions[driver](url, name)


def register(app):
    broker_tasks.register(app)
    folder, url = Path(app.conf.test_folder), app.conf.broker_url
    underneath = app.conf.get("test_driver", "psycopg")

    def interrupt(name, how):
        if how == "wait":
            wait_until((folder / f"{name}.open").exists, 120)
        elif how == "kill_child":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "kill_worker":
            os.killpg(0, signal.SIGKILL)
        elif how == "raise":
            raise KeyError(name)

    @app.task(name="credit", bind=True, autoretry_for=(KeyError,), default_retry_delay=0)
    def credit(self, driver, name, before=None, inside=None, after=None):
        """Its first run is interrupted before finish_on, between that and the commit, or after the commit."""
        if (folder / f"{name}.runs").exists():
            before = inside = after = None
        app.tasks["note"].run(name)
        with transaction(driver, url, name, underneath) as connection:
            interrupt(name, before)
            result = finish_on(connection, {"credited": name})
            interrupt(name, inside)
        interrupt(name, after)
        return result

    @app.task(name="credit_and_hang")
    def credit_and_hang(name, statement):
        with _psycopg(url, name) as connection:
            finish_on(connection, name)
            connection.execute(statement)
            interrupt(name, "wait")

    contract = Contract(Version(1, result={"type": "object"}, sensitive_result_keys=["token"]))

    @app.task(name="credit_checked", base=ContractTask, contract=contract)
    def credit_checked(name, result):
        with _psycopg(url, name) as connection:
            return finish_on(connection, result)

    @app.task(name="misuse")
    def misuse(how):
        connection = (psycopg2 if underneath == "psycopg2" else psycopg).connect(libpq_url(url))
        connection.autocommit = how == "no_transaction"
        app.left_open = connection
        return finish_on(connection if how != "no_connection" else url, 1)
