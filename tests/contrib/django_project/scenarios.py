"""Each runs in a process of its own, because Django is set up once and for all."""

import asyncio
import contextlib
import sys

import django
import psycopg
import pytest
from asgiref.sync import sync_to_async
from django.db import OperationalError, connection, connections, transaction
from django.test import Client

from celery_workhorse import ContractValidationError, SizeLimitError, WorkhorseError, aio, publish_on
from tests.contrib.django_project.tasks import app, echo, remind, second_try, ship
from tests.support import libpq_url


def queued():
    with psycopg.connect(libpq_url(app.conf.result_backend)) as observer:
        return [row[0] for row in observer.execute("SELECT task_id FROM jobs.message ORDER BY id")]


@contextlib.contextmanager
def rolled_back(using=None):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic(using):
        yield
        raise ZeroDivisionError


def without_the_app_only_publish_on_joins():
    with rolled_back():
        apart = echo.delay()
        with publish_on(connection):
            echo.delay()
    with transaction.atomic(), publish_on(connections["default"]):
        joined = ship.delay(1)
        assert queued() == [apart.id]
    assert queued() == [apart.id, joined.id]

    with pytest.raises(WorkhorseError, match="'cache' uses the driver sqlite3"):
        publish_on(connections["cache"]).__enter__()


def atomic_blocks_and_savepoints():
    outside = echo.delay()
    with transaction.atomic():
        first = ship.delay(1)
        with rolled_back():
            ship.delay(2)
        with pytest.raises(ContractValidationError):
            ship.delay("three")
        last = app.send_task("echo", ["not-for-the-query-log"])
        assert queued() == [outside.id]
    assert queued() == [outside.id, first.id, last.id]
    assert "SAVEPOINT" in str(connection.queries)
    assert "publish" not in str(connection.queries)
    assert "INSERT" not in str(connection.queries)

    with rolled_back(), publish_on(None):
        alert = echo.delay()
    with rolled_back("cache"):
        unrelated = echo.delay()
    assert queued()[3:] == [alert.id, unrelated.id]


def a_rollback_frees_a_unique_key():
    with rolled_back():
        dropped = remind.delay(1)
    with transaction.atomic():
        first, repeat = remind.delay(1), remind.delay(1, note="again")
        with rolled_back():
            in_savepoint = remind.delay(2)
        second = remind.delay(2)
        remind.delay_on_commit(2)
    with rolled_back():
        remind.delay(1)
    later = remind.delay(1)
    results = (dropped, first, repeat, in_savepoint, second, later)
    assert [result.duplicate for result in results] == [False, False, True, False, False, True]
    assert queued() == [first.id, second.id]
    assert first.id == repeat.id == later.id != dropped.id


def django_task_and_namespaced_settings():
    with transaction.atomic():
        ship.delay_on_commit(1)
        echo.delay_on_commit()
    with rolled_back():
        ship.delay_on_commit(2)
    assert len(queued()) == 2
    with pytest.raises(SizeLimitError, match="the limit is 500"):
        echo.delay("x" * 600)


def asynchronous_code():
    def enqueue():
        with rolled_back():
            echo.delay()
        with transaction.atomic():
            result = echo.delay()
        connection.close()
        return result

    result = asyncio.run(sync_to_async(enqueue)())
    assert queued() == [result.id]

    awaited = asyncio.run(aio.enqueue(ship.s(1)))
    assert queued() == [result.id, awaited.id]


def a_failed_statement_is_djangos_error_and_dooms_the_block():
    earlier = echo.delay()
    committed = []
    with psycopg.connect(libpq_url(app.conf.result_backend)) as other, transaction.atomic():
        other.execute("LOCK jobs.message")
        transaction.on_commit(lambda: committed.append(True))
        connection.cursor().execute("SET LOCAL lock_timeout = 1")
        with pytest.raises(OperationalError, match="lock timeout"):
            echo.delay()
    assert not committed
    assert queued() == [earlier.id]


def on_psycopg2():
    assert connection.Database.__name__ == "psycopg2"
    for scenario in (
        atomic_blocks_and_savepoints,
        a_rollback_frees_a_unique_key,
        django_task_and_namespaced_settings,
        asynchronous_code,
        a_failed_statement_is_djangos_error_and_dooms_the_block,
    ):
        scenario()
        connection.cursor().execute("DELETE FROM jobs.message")


def another_broker():
    with transaction.atomic(), pytest.raises(WorkhorseError, match="The broker is redis"):
        echo.delay()


def requests_and_a_worker():
    connection.cursor().execute("CREATE TABLE orders (number integer PRIMARY KEY)")
    client = Client(raise_request_exception=False)
    accepted, repeated = client.get("/order/7"), client.get("/order/7")
    assert (accepted.status_code, repeated.status_code) == (200, 500)
    assert ship.AsyncResult(accepted.content.decode()).get(timeout=60) == 1
    assert second_try.delay().get(timeout=60) == 1
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM jobs.result WHERE task = 'ship'")
        assert cursor.fetchone() == (1,)


if __name__ == "__main__":
    django.setup()
    globals()[sys.argv[1]]()
