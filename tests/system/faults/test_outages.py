"""Dropped connections, a restart, a silent network and a failover."""

import contextlib
import time

import pytest
from celery import chord, group
from kombu.exceptions import OperationalError

from celery_workhorse.broker import publishing
from celery_workhorse.embedded import Server
from tests.support import wait_until
from tests.support.site import Site
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import (
    claimed,
    every_pool,
    every_pool_and_prefork_in_make_test,
    late_ack,
    wait_for_pong,
    wait_until_empty,
)
from tests.system.faults.servers import Proxy, drop_connections

pytestmark = pytest.mark.faults


def assert_recovered(site, app, worker, prefetch):
    wait_for_pong(app, worker)
    # Celery gives the prefetch back step by step, as tasks finish.
    assert group(app.tasks["echo"].s(n) for n in range(20)).delay().get(timeout=60) == list(range(20))
    wait_until_empty(site)
    # All at once: with its pool full, a gevent worker's loop stands still and claims no more.
    with publishing.batch():
        results = group(app.tasks["gated"].s("refill") for _ in range(20)).delay()
    wait_until(lambda: claimed(site) == prefetch, what=f"a prefetch of {prefetch}")
    open_gate(site, "refill")
    results.get(timeout=60)
    assert site.count("dead_letter") == 0


def full_prefetch(pool):
    # Solo claims one at a time, so that idle workers get the rest.
    return 1 if pool == "solo" else 8


@every_pool
def test_a_worker_recovers_from_three_drops_in_three_seconds_one_during_mingle(site, pool):
    late_ack(site, lease_seconds=30)
    worker = site.worker(MODULE, f"--pool={pool}", "--with-mingle", "--task-events")
    app = site.app(MODULE)

    assert drop_connections(site)
    worker.wait_for_log("mingle: searching", count=2)
    assert drop_connections(site)
    time.sleep(1.5)
    drop_connections(site)

    assert_recovered(site, app, worker, full_prefetch(pool))
    assert worker.stop() == 0


@every_pool_and_prefork_in_make_test
@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_worker_recovers_from_a_restart_with_its_prefetch_full(server, own_site, pool, mode):
    site = own_site
    late_ack(site, lease_seconds=30)
    app = site.app(MODULE)
    results = group(app.tasks["gated"].s(f"task{n}") for n in range(12)).delay()
    worker = site.worker(MODULE, f"--pool={pool}")
    wait_until(lambda: claimed(site) == full_prefetch(pool) and runs(site, "task0"))

    server.stop(mode)
    # The running tasks finish while there is nowhere to store their results.
    for n in range(12):
        open_gate(site, f"task{n}")
    worker.wait_for_log("succeeded")
    server.start()

    assert results.get(timeout=90) == [f"task{n}" for n in range(12)]
    assert_recovered(site, app, worker, full_prefetch(pool))
    if mode == "fast":
        assert [len(runs(site, f"task{n}")) for n in range(12)] == [1] * 12


@pytest.mark.timeout(300)
@pytest.mark.parametrize("late", [True, False])
def test_an_outage_of_many_leases_turns_no_finished_task_into_a_failure(server, own_site, late):
    site = own_site
    late_ack(site, lease_seconds=2)
    worker = site.worker(MODULE, task_acks_late=late)
    app = site.app(MODULE)
    gated, echo = app.tasks["gated"], app.tasks["echo"]
    results = [chord([gated.s("outage")], echo.s()).delay(), (gated.s("outage") | echo.s()).delay()]
    wait_until(lambda: len(runs(site, "outage")) == 2)

    server.stop()
    open_gate(site, "outage")
    # Each of the two says so every half minute: this is longer than anything else waits.
    worker.wait_for_log("Trying again.", count=8, seconds=150)
    server.start()

    assert [result.get(timeout=90) for result in results] == [["outage"], "outage"]
    wait_until_empty(site)
    assert site.count("dead_letter") == 0


def test_a_warm_shutdown_during_an_outage_ends_and_the_task_comes_again(server, own_site):
    site = own_site
    late_ack(site)
    worker = site.worker(MODULE)
    result = site.app(MODULE).tasks["gated"].delay("unstored")
    wait_until(lambda: runs(site, "unstored"))

    server.stop()
    open_gate(site, "unstored")
    worker.stop(45)
    server.start()
    site.worker(MODULE)

    assert result.get(timeout=60) == "unstored"
    assert (len(runs(site, "unstored")), site.count("dead_letter")) == (2, 0)


@every_pool
def test_sigterm_ends_a_worker_that_is_waiting_for_the_server(server, own_site, pool):
    worker = own_site.worker(MODULE, f"--pool={pool}", "--heartbeat-interval=1")
    server.stop()
    worker.wait_for_log("Cannot connect")
    assert worker.stop() == 0


def test_a_producer_gets_an_error_in_an_outage_and_works_again_after_it(server, own_site):
    echo = own_site.app(MODULE).tasks["echo"]
    echo.delay(1)
    server.stop()
    with pytest.raises(OperationalError, match="PostgreSQL"):
        echo.delay(2)
    with pytest.raises(OperationalError, match="PostgreSQL"):
        group(echo.s(n) for n in range(2)).delay()
    with pytest.raises(OperationalError, match="PostgreSQL"):
        group([echo.s(1), echo.s(2)]).delay()
    server.start()
    echo.delay(3)
    assert own_site.count("message") == 2


def test_a_green_workers_remote_control_outlives_a_refused_reconnect(site):
    name = site.query("SELECT current_database()")[0][0]
    role = f"limited_{name}"
    site.query(f"CREATE ROLE {role} LOGIN; GRANT CREATE ON DATABASE {name} TO {role}")
    url = site.url.replace("postgres@", f"{role}@")
    worker = site.worker(MODULE, "--pool=gevent", "--without-gossip", broker_url=url, result_backend=url)
    app = site.app(MODULE)
    wait_for_pong(app, worker)
    # Two connections poll. Remote control has the older one, since the other is opened anew here.
    app.control.cancel_consumer("celery")
    wait_until(lambda: site.count("consumer WHERE queues = '{}'"))
    app.control.add_consumer("celery")
    polling = (
        f"SELECT pid FROM pg_stat_activity WHERE usename = '{role}' AND query ~ 'peek' ORDER BY backend_start"
    )
    sessions = wait_until(lambda: len(rows := site.query(polling)) == 2 and rows)

    site.query(f"ALTER ROLE {role} NOLOGIN")
    site.query("SELECT pg_terminate_backend(%s)", sessions[0][0])
    worker.wait_for_log("not permitted to log in")
    site.query(f"ALTER ROLE {role} LOGIN")

    wait_for_pong(app, worker)
    assert "Connection to broker lost" not in worker.log


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server)) as proxy:
        yield proxy


@every_pool
def test_a_silent_connection_meets_its_deadline_and_the_worker_reconnects(own_site, proxy, pool):
    site = own_site
    late_ack(site, lease_seconds=10)
    url = proxy.url("site")
    worker = site.worker(MODULE, f"--pool={pool}", broker_url=url, result_backend=url)
    app = site.app(MODULE)
    running = app.tasks["gated"].delay("running")
    wait_until(lambda: runs(site, "running"))

    proxy.fall_silent()
    open_gate(site, "running")
    waiting = app.tasks["add"].delay(1, 2)
    worker.wait_for_log("did not answer within the deadline")
    proxy.resume()

    assert (running.get(timeout=90), waiting.get(timeout=90)) == ("running", 3)
    wait_for_pong(app, worker)
    wait_until_empty(site)


@every_pool
def test_sigterm_ends_a_worker_whose_connections_are_silent(own_site, proxy, pool):
    site = own_site
    late_ack(site, lease_seconds=10)
    url = proxy.url("site")
    worker = site.worker(MODULE, f"--pool={pool}", "--task-events", broker_url=url, result_backend=url)
    assert site.app(MODULE).tasks["add"].delay(1, 2).get(timeout=30) == 3

    proxy.fall_silent()
    assert worker.stop(90) == 0


def test_a_producer_on_a_silent_connection_gets_an_error(own_site, proxy):
    late_ack(own_site)
    echo = own_site.app(MODULE, broker_url=proxy.url("site"), task_publish_retry=False).tasks["echo"]
    echo.delay()
    proxy.fall_silent()
    with pytest.raises(OperationalError, match="did not answer within the deadline"):
        echo.delay()


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_work_resumes_on_a_promoted_replica_that_the_url_lists(server, tmp_path, pool):
    server.create_database("site")
    replica = Server()
    url = f"workhorse://postgres@/site?host={server.folder},{replica.folder}"
    with contextlib.closing(replica), contextlib.closing(Site(url, tmp_path)) as site:
        copy = ("--host", server.folder, "--username=postgres", "--checkpoint=fast", "--write-recovery-conf")
        server.run("pg_basebackup", *copy, "--no-sync", "--pgdata", replica.folder)
        (replica.folder / ".s.PGSQL.5432.lock").unlink()
        replica.start()
        site.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
        site.query("SELECT pg_reload_conf()")
        wait_until(lambda: site.query("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"))
        late_ack(site, lease_seconds=6)
        worker = site.worker(MODULE, f"--pool={pool}")
        app = site.app(MODULE)
        members = [app.tasks["gated"].s("failover"), *(app.tasks["nap"].s("nap", 0.05) for _ in range(100))]
        result = chord(members, app.tasks["note"].si("body")).delay()
        wait_until(lambda: len(runs(site, "nap")) > 10)

        server.stop("immediate")
        open_gate(site, "failover")
        # Until it is promoted, the replica is no better than no server.
        worker.wait_for_log("read-only")
        replica.run("pg_ctl", "promote", "--wait", "-D", replica.folder)

        result.get(timeout=90)
        assert result.parent.get(timeout=30) == ["failover", *["nap"] * 100]
        assert app.tasks["add"].delay(1, 2).get(timeout=30) == 3
        wait_for_pong(app, worker)
        wait_until_empty(site)
        assert (len(runs(site, "body")), site.count("dead_letter")) == (1, 0)


def test_a_server_that_turns_read_only_counts_as_lost(own_site):
    site = own_site
    late_ack(site)
    worker = site.worker(MODULE)
    app = site.app(MODULE)
    result = app.tasks["gated"].delay("frozen")
    wait_until(lambda: runs(site, "frozen"))

    site.query("ALTER SYSTEM SET default_transaction_read_only = on")
    site.query("SELECT pg_reload_conf()")
    worker.wait_for_log("read-only")
    open_gate(site, "frozen")
    worker.wait_for_log("succeeded")
    assert site.count("result WHERE state = 'SUCCESS'") == 0
    site.query("ALTER SYSTEM RESET default_transaction_read_only")
    site.query("SELECT pg_reload_conf()")

    assert result.get(timeout=60) == "frozen"
    assert app.tasks["add"].delay(1, 2).get(timeout=60) == 3
    assert site.count("dead_letter") == 0
