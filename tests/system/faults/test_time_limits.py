"""What a running task has outlives a reconnect, and no outage counts towards its time limits."""

import contextlib
import os
import signal
import time

import psutil
import pytest
from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import chord
from celery.exceptions import SoftTimeLimitExceeded

from celery_workhorse.db.url import connection_parameters
from tests.support import wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.faults.helpers import wait_for_pong, wait_until_empty
from tests.system.faults.servers import Proxy, drop_connections
from tests.system.faults.tasks import MODULE, SPAWN


def reconnect(site, worker):
    count = worker.log.count("Connected to")
    assert drop_connections(site)
    worker.wait_for_log("Connected to", count=count + 1)


def let_pass(seconds):
    """The time is the condition: a limit that counted it would have been passed."""
    time.sleep(seconds)


@pytest.mark.parametrize(
    ("pool", "limit", "error"),
    [
        ("prefork", "time_limit", TimeLimitExceeded),
        pytest.param("prefork", "soft_time_limit", SoftTimeLimitExceeded, marks=pytest.mark.faults),
        pytest.param("gevent", "time_limit", TimeLimitExceeded, marks=pytest.mark.faults),
    ],
)
def test_a_time_limit_outlives_a_reconnect_and_frees_the_slot(site, pool, limit, error):
    worker, alone = site.worker(MODULE, f"--pool={pool}"), site.app(MODULE).tasks["alone"]
    hanging = alone.apply_async(["hangs"], **{limit: 4})
    wait_until(lambda: runs(site, "hangs"))
    open_gate(site, "next")
    following = alone.delay("next")

    reconnect(site, worker)

    with pytest.raises(error):
        hanging.get(timeout=30)
    assert following.get(timeout=30) == "next"
    assert len(runs(site, "hangs")) == 1


@pytest.mark.faults
def test_the_workers_own_limits_apply_the_soft_one_first(site):
    worker = site.worker(MODULE, "--soft-time-limit=1", "--time-limit=2")
    with pytest.raises(TimeLimitExceeded, match="2"):
        site.app(MODULE).tasks["stubborn"].delay("stubborn").get(timeout=30)
    assert runs(site, "stubborn") == ["SoftTimeLimitExceeded"]
    # The result is stored before this is logged.
    wait_until(lambda: "Hard time limit" in worker.log)
    assert worker.log.index("Soft time limit (1.0s)") < worker.log.index("Hard time limit (2.0s)")


def test_a_running_task_keeps_its_slot_and_key_through_a_reconnect_and_can_still_be_terminated(site):
    worker, app = site.worker(MODULE), site.app(MODULE)
    alone = app.tasks["alone"]
    running = alone.apply_async(["running"], unique_key="key")
    wait_until(lambda: runs(site, "running"))
    open_gate(site, "next")
    following = alone.delay("next")

    reconnect(site, worker)
    wait_for_pong(app, worker)

    assert alone.apply_async(["repeat"], unique_key="key").id == running.id
    assert site.query("SELECT hostname, claimed FROM workhorse.workers_view") == [(worker.hostname, 1)]
    assert not runs(site, "next")
    running.revoke(terminate=True)
    assert following.get(timeout=30) == "next"
    assert site.query("SELECT outcome FROM workhorse.attempts_view WHERE task_id = %s", running.id) == [
        ("revoked",)
    ]


@pytest.mark.faults
@pytest.mark.parametrize("pool", ["prefork", SPAWN, "gevent"])
def test_an_outage_longer_than_the_limits_fails_no_task_that_ends_sends_or_starts_in_it(
    server, own_site, pool
):
    site, app = own_site, own_site.app(MODULE)
    site.settings.update(task_time_limit=5, task_soft_time_limit=4, worker_pool_start_method="fork")
    if pool == "spawn":
        pool, site.settings["worker_pool_start_method"] = "prefork", "spawn"
    worker = site.worker(MODULE, f"--pool={pool}", "--concurrency=3")
    gated, echo = app.tasks["gated"], app.tasks["echo"]
    assert echo.delay(1).get(timeout=60) == 1
    results = [
        chord([gated.s("outage")], echo.s()).delay(),
        (gated.s("outage") | echo.s()).delay(),
        app.tasks["send_later"].delay("outage"),
        echo.delay("outage"),
    ]
    wait_until(lambda: len(runs(site, "outage")) == 3, 60)

    server.stop()
    open_gate(site, "outage")
    worker.wait_for_log("Trying again.")
    let_pass(6)
    server.start()

    assert [result.get(timeout=90) for result in results] == [["outage"], "outage", "outage", "outage"]
    wait_until_empty(site)
    assert (site.count("dead_letter"), len(runs(site, "outage")), runs(site, "sent")) == (0, 3, ["once"])


@pytest.mark.faults
def test_no_limit_is_applied_to_a_task_that_has_ended_while_its_worker_stood_still(site):
    worker = site.worker(MODULE, "--soft-time-limit=1", "--time-limit=2")
    app = site.app(MODULE)
    result = app.tasks["gated"].delay("late")
    wait_until(lambda: runs(site, "late"))
    os.kill(worker.pid, signal.SIGSTOP)
    let_pass(2.5)
    open_gate(site, "late")
    let_pass(0.5)
    os.kill(worker.pid, signal.SIGCONT)

    assert result.get(timeout=30) == "late"
    assert app.tasks["echo"].delay(1).get(timeout=30) == 1
    assert "time limit" not in worker.log


@pytest.mark.faults
def test_a_task_that_is_half_written_to_its_child_at_a_reconnect_runs_once(site):
    worker = site.worker(MODULE, "--concurrency=1", task_acks_late=True)
    (child,) = psutil.Process(worker.pid).children()
    child.suspend()
    result = site.app(MODULE).tasks["note"].delay("large", "x" * 10**6)
    worker.wait_for_log("received")
    assert drop_connections(site)
    let_pass(3)
    child.resume()

    assert len(result.get(timeout=30)) == 10**6
    wait_until_empty(site)
    assert len(runs(site, "large")) == 1


@pytest.mark.faults
def test_a_task_that_ends_while_its_worker_is_cut_off_for_a_lease_is_not_announced(postgres, site):
    site.settings["broker_transport_options"] = {"lease_seconds": 3}
    with contextlib.closing(Proxy(postgres)) as proxy:
        url = proxy.url(connection_parameters(site.url)["dbname"])
        cut_off = site.worker(MODULE, "--task-events", broker_url=url, result_backend=url)
        result = site.app(MODULE).tasks["gated"].delay("cut off")
        wait_until(lambda: runs(site, "cut off"))
        site.worker(MODULE)
        proxy.fall_silent()
        open_gate(site, "cut off")
        with pytest.raises(WorkerLostError):
            result.get(timeout=60)
        proxy.resume()
        cut_off.wait_for_log("has lost its claim")


@pytest.mark.faults
@pytest.mark.parametrize("start_method", ["fork", SPAWN])
def test_a_child_gives_up_waiting_when_its_worker_shuts_down(server, own_site, start_method):
    own_site.settings.update(task_acks_late=True, worker_pool_start_method=start_method)
    worker = own_site.worker(MODULE)
    own_site.app(MODULE).tasks["send_later"].delay("outage")
    wait_until(lambda: runs(own_site, "outage"), 60)
    server.stop()
    open_gate(own_site, "outage")
    worker.wait_for_log("Trying again.")
    assert worker.stop(45) == 0
