"""Trouble with the database is never the task's failure, and no write takes effect twice."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group
from kombu.exceptions import OperationalError

from celery_workhorse.contrib.django import database_url
from celery_workhorse.db import housekeeping
from celery_workhorse.db.database import Database
from celery_workhorse.db.housekeeping_failures import FailureLog
from celery_workhorse.db.url import connection_parameters
from tests.support import wait_until
from tests.support.operating import new_role, url_only
from tests.support.site import Site
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.tasks import MODULE, attempts, wait_until_ended
from tests.system.faults.helpers import wait_until_empty
from tests.system.faults.servers import Proxy, commits_waiting_for_standby, pgbouncer, stalled_standby

pytestmark = pytest.mark.faults

_ALL_ROWS = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA workhorse"


def database_name(site):
    return connection_parameters(site.url)["dbname"]


def test_a_publish_that_waits_for_a_standby_past_its_deadline_enqueues_once(own_site):
    site = own_site
    site.settings["broker_transport_options"] = {"lease_seconds": 10}
    site.worker(MODULE, task_acks_late=True)
    note = site.app(MODULE).tasks["note"]
    note.delay("first").get(timeout=20)

    with ThreadPoolExecutor(1) as caller:
        with stalled_standby(site):
            sending = caller.submit(note.delay, "stalled")
            wait_until(lambda: commits_waiting_for_standby(site))
            # The fault itself: more than twice the deadline of 5 s.
            time.sleep(12)
        result = sending.result(60)
    result.get(timeout=60)
    wait_until_empty(site)
    assert (len(runs(site, "stalled")), attempts(site, result.id)) == (1, [(1, "succeeded", None)])


@pytest.mark.parametrize("acks_late", [False, True])
def test_an_ending_that_waits_for_a_standby_past_its_deadline_happens_once(own_site, acks_late):
    site = own_site
    site.settings.update(broker_transport_options={"lease_seconds": 10}, task_acks_late=acks_late)
    site.worker(MODULE)
    app = site.app(MODULE)
    results = [
        app.tasks["gated"].delay("held"),
        (app.tasks["gated"].si("held") | app.tasks["note"].si("next")).delay(),
    ]
    wait_until(lambda: len(runs(site, "held")) == 2)

    with stalled_standby(site):
        open_gate(site, "held")
        wait_until(lambda: commits_waiting_for_standby(site))
        time.sleep(12)
    assert [result.get(timeout=60) for result in results] == ["held", None]
    wait_until_empty(site)
    assert (len(runs(site, "held")), len(runs(site, "next")), site.count("dead_letter")) == (2, 1, 0)


@pytest.mark.parametrize(
    "setting", [pytest.param("statement_timeout", marks=pytest.mark.usual), "lock_timeout"]
)
def test_a_timeout_of_the_servers_turns_no_success_into_a_failure(site, sql, setting):
    site.query(f"ALTER DATABASE {database_name(site)} SET {setting} = '1s'")
    worker = site.worker(MODULE, "--concurrency=3")
    app = site.app(MODULE)
    gated, echo = app.tasks["gated"].si("locked"), app.tasks["echo"].s()
    results = [signature.delay() for signature in (gated, gated | echo, chord([gated], echo))]
    wait_until(lambda: len(runs(site, "locked")) == 3)

    with sql.transaction():
        sql.execute("LOCK workhorse.message, workhorse.result, workhorse.chord")
        open_gate(site, "locked")
        worker.wait_for_log(f"due to {setting.replace('_', ' ')}", count=2)
    assert [result.get(timeout=60) for result in results] == ["locked", "locked", ["locked"]]
    assert (len(runs(site, "locked")), site.count("dead_letter")) == (3, 0)


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
def test_a_chord_ends_once_behind_pgbouncer_whatever_the_default_isolation(postgres, site, isolation):
    site.query(f"ALTER DATABASE {database_name(site)} SET default_transaction_isolation = '{isolation}'")
    with pgbouncer(postgres, database_name(site), pool_size=5) as url:
        site.settings.update(broker_url=url, result_backend=url)
        workers = [site.worker(MODULE, "--concurrency=4", "--loglevel=WARNING") for _ in range(2)]
        app = site.app(MODULE)
        body = app.tasks["total"].s() | app.tasks["note"].si("body")
        chord([app.tasks["echo"].s(n) for n in range(200)], body).delay().get(timeout=90)
        wait_until_empty(site)
        assert [worker.stop() for worker in workers] == [0, 0]
    assert (len(runs(site, "body")), site.count("attempt"), site.count("dead_letter")) == (1, 202, 0)


def test_djangos_assume_role_holds_behind_pgbouncer(postgres, site):
    Database.at(site.url).check()
    role = connection_parameters(new_role(site, _ALL_ROWS))["user"]
    with pgbouncer(postgres, database_name(site), pool_size=1) as url:
        given = connection_parameters(url)
        settings = {name.upper(): given[name] for name in ("user", "host", "port")}
        settings.update(ENGINE="postgresql", NAME=given["dbname"], OPTIONS={"assume_role": role})
        database = Database.at(database_url(settings))

        assert database.run("SELECT current_user::text") == [(role,)]
        with database.transaction() as connection:
            assert connection.run("SELECT current_user::text") == [(role,)]
        assert Database.at(url).run("SELECT current_user::text") == [("postgres",)]


@pytest.mark.usual
def test_a_task_that_publishes_to_a_database_that_does_not_exist_fails(site):
    site.worker(MODULE)
    url = site.url.replace(f"/{database_name(site)}", "/no_such_database")
    with pytest.raises(OperationalError, match='"no_such_database" does not exist'):
        site.app(MODULE).tasks["publish_to"].delay(url).get(timeout=60)


def test_large_messages_drain_over_a_link_that_is_slower_than_the_deadline_allows_for(postgres, site):
    """The prefetch of 200 MB would take 20 s, and the deadline is 5 s."""
    app = site.app(MODULE)
    results = group(app.tasks["length"].s("x" * 5_000_000) for _ in range(40)).delay()
    with contextlib.closing(Proxy(postgres, bytes_per_second=10_000_000)) as link:
        options = {
            "broker_url": link.url(database_name(site)),
            "broker_transport_options": {"lease_seconds": 10},
        }
        worker = site.worker(MODULE, "--pool=threads", "--concurrency=50", **options)
        assert results.get(timeout=90) == [5_000_000] * 40
        assert worker.stop() == 0
    assert (site.count("attempt"), "deadline" in worker.log) == (40, False)


def test_tasks_end_though_the_role_has_fewer_connections_than_the_worker_has_processes(site):
    Database.at(site.url).check()
    url = new_role(site, _ALL_ROWS)
    site.query(f"ALTER ROLE {connection_parameters(url)['user']} CONNECTION LIMIT 5")
    site.worker(MODULE, "--concurrency=8", broker_url=url, result_backend=url)
    app = site.app(MODULE)
    results = [(app.tasks["gated"].si("slots") | app.tasks["echo"].s()).delay() for _ in range(8)]
    wait_until(lambda: len(runs(site, "slots")) == 8)
    open_gate(site, "slots")

    assert [result.get(timeout=60) for result in results] == ["slots"] * 8
    assert len(runs(site, "slots")) == 8


@pytest.mark.usual
def test_an_error_text_that_the_databases_encoding_lacks_is_kept(postgres, sql, tmp_path):
    sql.execute("CREATE DATABASE latin ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    with contextlib.closing(Site(postgres.url("latin"), tmp_path)) as site:
        site.worker(MODULE)
        app = site.app(MODULE)
        result = app.tasks["fail_with"].delay([ord(letter) for letter in "é☃\0"])
        wait_until_ended(site, result.id)

        assert str(result.get(timeout=1, propagate=False)) == "é☃\0"
        assert "☃" in url_only(site).json("dead", "show", result.id)["dead_letter"]["error"]
        assert app.tasks["echo"].delay("☃").get(timeout=20) == "☃"


@pytest.mark.usual
def test_housekeeping_outlives_an_error_that_is_not_the_databases(site, caplog):
    rounds = []
    jobs = {"divide": lambda: 1 / 0, "count": lambda: rounds.append(1) or len(rounds) < 3}
    keeper = housekeeping.Housekeeper(FailureLog(site.app().backend.database, "ann"), jobs, {})
    keeper.start()
    wait_until(lambda: len(rounds) == 3)
    keeper.stop()
    assert "ZeroDivisionError" in caplog.text


def test_result_backend_always_retry_waits_for_the_server(server, own_site, caplog):
    app = own_site.app(result_backend_always_retry=True, result_backend_max_sleep_between_retries_ms=200)
    app.backend.store_result("id", 1, "SUCCESS")
    server.stop("fast")
    with ThreadPoolExecutor(1) as caller:
        reading = caller.submit(lambda: app.AsyncResult("id").state)
        wait_until(lambda: caplog.text.count("Trying again.") >= 3 or reading.done())
        server.start()
        assert reading.result(30) == "SUCCESS"
