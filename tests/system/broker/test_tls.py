import contextlib

import pytest
from celery import group

from celery_workhorse.db.database import Database
from tests.support.tls import behind_tls
from tests.system.broker.tasks import MODULE


@pytest.fixture
def tls_url(postgres, site):
    with behind_tls(postgres, site.query("SELECT current_database()")[0][0], site.folder) as url:
        yield url


def test_a_reply_that_ends_in_a_large_record_arrives(tls_url):
    """An older libpq leaves the end of such a record inside OpenSSL, where no poll sees it."""
    for rows, size in [(3, 9500), (3, 10_500), (5, 6000), (5, 6400), (8, 8000)]:
        # A new one each time, because libpq's buffer only grows.
        with contextlib.closing(Database.at(tls_url).connect()) as connection:
            reply = connection.run("SELECT repeat('x', $1) FROM generate_series(1, $2)", size, rows)
        assert reply == [("x" * size,)] * rows


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_tasks_and_results_of_any_size_pass(site, tls_url, pool):
    site.settings.update(broker_url=tls_url, result_backend=tls_url)
    echo = site.app(MODULE).tasks["echo"]
    values = ["x" * size for size in (*range(0, 12_000, 250), 1_000_000)]
    sent = group(echo.s(value) for value in values).delay()

    worker = site.worker(MODULE, f"--pool={pool}")

    assert sent.get(timeout=60) == values
    assert worker.stop() == 0
    log = worker.wait_for_log("succeeded", count=len(values))
    assert "deadline" not in log
    assert "ERROR" not in log
