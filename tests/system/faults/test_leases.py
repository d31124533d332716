"""Long tasks, dead workers and stopped workers."""

import signal

import pytest
from celery import group

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import (
    LEASE_SECONDS,
    claimed,
    every_pool,
    every_pool_and_prefork_in_make_test,
    late_ack,
    wait_for_pong,
    wait_until_empty,
)
from tests.system.faults.servers import drop_connections

pytestmark = pytest.mark.faults

LONG = 5 * LEASE_SECONDS


def holder_of(site, result):
    rows = site.query("SELECT consumer FROM workhorse.message WHERE task_id = %s", result.id)
    return rows[0][0] if rows else None


@pytest.mark.parametrize("pool", ["prefork", "solo", "threads", "gevent", "eventlet"])
def test_a_task_and_a_countdown_that_outlast_many_leases_each_run_once(site, pool):
    late_ack(site)
    for _ in range(2):
        site.worker(MODULE, f"--pool={pool}")
    app = site.app(MODULE)
    # It never yields, so under gevent and eventlet no greenlet could renew the lease.
    long = app.tasks["block"].delay("long", LONG)
    later = app.tasks["note"].apply_async(["later"], countdown=LONG)

    long.get(timeout=60), later.get(timeout=60)
    wait_until_empty(site)
    assert (len(runs(site, "long")), len(runs(site, "later"))) == (1, 1)


@every_pool
def test_a_long_task_runs_once_through_a_warm_shutdown(site, pool):
    late_ack(site)
    leaving = site.worker(MODULE, f"--pool={pool}", "-c1")
    app = site.app(MODULE)
    long = app.tasks["nap"].delay("long", LONG)
    wait_until(lambda: runs(site, "long"))
    prefetched = app.tasks["note"].delay("prefetched")
    site.worker(MODULE, f"--pool={pool}")

    assert leaving.stop() == 0
    long.get(timeout=30), prefetched.get(timeout=30)
    wait_until_empty(site)
    assert (len(runs(site, "long")), len(runs(site, "prefetched"))) == (1, 1)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_killed_workers_claims_return_as_its_lease_ends(site, pool):
    late_ack(site, lease_seconds=8)
    arguments = (f"--pool={pool}", "--hostname=same@test")
    first = site.worker(MODULE, *arguments)
    results = group(site.app(MODULE).tasks["gated"].s("killed") for _ in range(2)).delay()
    wait_until(lambda: len(runs(site, "killed")) == 2)

    first.kill()
    ((expires_at, lease_left),) = site.query("SELECT expires_at, expires_at - now() FROM workhorse.consumer")
    site.worker(MODULE, *arguments)
    ((restarted_at,),) = site.query("SELECT now()")
    wait_until(lambda: len(runs(site, "killed")) == 4)

    assert lease_left.total_seconds() <= 8
    for claimed_at, losses in site.query("SELECT claimed_at, losses FROM workhorse.message WHERE losses > 0"):
        assert claimed_at >= expires_at
        # Sooner than the next heartbeat would have come.
        assert (claimed_at - max(expires_at, restarted_at)).total_seconds() < 8 / 3
        assert losses == 1
    assert site.count("message WHERE losses > 0") == 2
    open_gate(site, "killed")
    assert results.get(timeout=30) == ["killed"] * 2


@every_pool_and_prefork_in_make_test
def test_a_worker_that_was_stopped_past_its_lease_cannot_ack_the_new_claim(site, pool):
    late_ack(site)
    stale = site.worker(MODULE, f"--pool={pool}")
    app = site.app(MODULE)
    result = app.tasks["gated_by_run"].delay("fenced")
    wait_until(lambda: runs(site, "fenced"))
    old_claim = holder_of(site, result)

    stale.signal_all(signal.SIGSTOP)
    site.worker(MODULE, f"--pool={pool}")
    wait_until(lambda: len(runs(site, "fenced")) == 2)
    new_claim = holder_of(site, result)
    open_gate(site, "fenced1")
    stale.signal_all(signal.SIGCONT)
    stale.wait_for_log("succeeded")
    wait_for_pong(app, stale)
    assert stale.stop() == 0

    assert holder_of(site, result) == new_claim != old_claim
    open_gate(site, "fenced2")
    wait_until_empty(site)
    assert len(runs(site, "fenced")) == 2


def test_a_task_that_its_worker_claims_again_while_it_still_runs_is_not_stranded(site):
    late_ack(site)
    worker = site.worker(MODULE, "-c1", worker_enable_prefetch_count_reduction=False)
    result = site.app(MODULE).tasks["gated"].delay("twice")
    wait_until(lambda: runs(site, "twice"))
    site.query("DELETE FROM workhorse.consumer")
    worker.wait_for_log("Connected to", count=2)
    wait_until(lambda: f"{result.id}] received" in worker.log.rpartition("Connected to")[2])

    drop_connections(site)
    worker.wait_for_log("Connected to", count=3)
    open_gate(site, "twice")
    wait_until_empty(site)


def test_a_locked_claim_of_a_dead_worker_does_not_stall_the_living(site, sql):
    """As when a worker is stopped while the server, in mid-transaction, is sending it a large reply."""
    late_ack(site)
    dead = site.worker(MODULE)
    app = site.app(MODULE)
    locked, free = app.tasks["gated"].delay("locked"), app.tasks["gated"].delay("free")
    wait_until(lambda: runs(site, "locked") and runs(site, "free"))
    dead.kill()
    open_gate(site, "locked"), open_gate(site, "free")

    with sql.transaction():
        sql.execute("SELECT FROM workhorse.message WHERE task_id = %s FOR UPDATE", [locked.id])
        living = site.worker(MODULE)
        assert free.get(timeout=30) == "free"
    assert locked.get(timeout=60) == "locked"
    assert "Cannot renew" not in living.wait_for_log("succeeded", count=2)


def test_a_cold_shutdown_hands_back_the_running_task_without_blame(site):
    late_ack(site, lease_seconds=600)
    worker = site.worker(MODULE)
    result = site.app(MODULE).tasks["gated"].delay("cold")
    wait_until(lambda: runs(site, "cold"))

    worker.popen.send_signal(signal.SIGQUIT)
    worker.popen.wait(60)
    assert claimed(site) == site.count("dead_letter") == site.count("message WHERE losses > 0") == 0
    open_gate(site, "cold")
    site.worker(MODULE)
    wait_until(lambda: result.state == "SUCCESS" or len(runs(site, "cold")) == 2)
    assert result.get(timeout=30) == "cold"
