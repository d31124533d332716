"""``async def`` tasks in a shutdown, on another broker, and where they cannot run."""

import signal
import time
import urllib.request

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_workhorse import ConfigurationError
from tests.aio.async_tasks import MODULE, notes, wait_for_note
from tests.support import free_port, wait_until

pytestmark = pytest.mark.faults

EVERY_POOL = pytest.mark.parametrize("pool", ["threads", "prefork", "solo"])


@EVERY_POOL
def test_a_warm_shutdown_waits_for_the_coroutine_and_closes_the_lifespan(site, pool):
    worker = site.worker(MODULE, f"--pool={pool}", test_lifespan=True)
    result = site.app(MODULE).tasks["until_stopping"].delay("one")
    wait_for_note(site, "one", "started")
    assert worker.stop() == 0
    assert result.get(timeout=5) == "shutdown"
    assert notes(site, "lifespan") == ["opened", "closed"]
    assert "Traceback" not in worker.log


def test_a_checkpoint_stops_it_at_a_shutdown_and_the_next_worker_goes_on(site):
    worker = site.worker(MODULE, "--pool=threads")
    site.app(MODULE).tasks["count"].delay("one")
    wait_for_note(site, "one", "saved", count=3)
    assert worker.stop() == 0
    saved = notes(site, "one").count("saved")
    site.worker(MODULE, "--pool=solo")
    wait_for_note(site, "one", f"from{saved + 1}")


@EVERY_POOL
@pytest.mark.parametrize("broker", ["workhorse", "redis"])
def test_a_cold_shutdown_runs_finally_and_hands_a_late_ack_task_back(site, pool, broker, request):
    if broker == "redis":
        site.settings["broker_url"] = request.getfixturevalue("redis_url")
    worker = site.worker(MODULE, f"--pool={pool}", test_lifespan=True)
    site.app(MODULE).tasks["hang_late"].delay("one")
    wait_for_note(site, "one", "started")
    worker.popen.send_signal(signal.SIGQUIT)
    worker.popen.wait(30)
    assert notes(site, "one") == ["started", "finally"]
    assert notes(site, "lifespan") == ["opened", "closed"]
    assert "Unrecoverable" not in worker.log
    site.worker(MODULE, "--pool=solo")
    wait_for_note(site, "one", "started", count=2)


def test_a_cold_shutdown_beside_a_plain_task_ends_every_coroutine_and_frees_its_slot(site):
    worker = site.worker(MODULE, "--pool=threads", "--concurrency=10")
    tasks = site.app(MODULE).tasks
    for task in ("hang_alone", "hang", "hang", "hang"):
        tasks[task].delay("many")
        tasks["sleep"].delay("many", 3)
    wait_for_note(site, "many", "started", count=8)
    worker.popen.send_signal(signal.SIGQUIT)
    worker.popen.wait(30)
    assert notes(site, "many").count("finally") == 4
    tasks["hang_alone"].delay("next")
    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: notes(site, "next"), 10, what="the slot, well before the lease's end")


@EVERY_POOL
def test_on_redis_it_runs_retries_and_keeps_the_workers_time_limits(site, redis_url, pool):
    site.settings.update(broker_url=redis_url, result_backend=redis_url)
    site.worker(MODULE, f"--pool={pool}", "--time-limit=2")
    tasks = site.app(MODULE).tasks
    assert (tasks["add"].s(1) | tasks["measure"].si("abc") | tasks["add"].s(2)).delay().get(timeout=30) == 5
    with pytest.raises(SoftTimeLimitExceeded):
        tasks["hang_retrying"].apply_async(["soft"], soft_time_limit=0.3).get(timeout=30)
    with pytest.raises(TimeLimitExceeded):
        tasks["hang"].delay("hard").get(timeout=30)
    assert notes(site, "soft") + notes(site, "hard") == ["started", "finally"] * 3


def test_on_redis_terminate_cancels_a_coroutine_on_threads(site, redis_url):
    site.settings.update(broker_url=redis_url, result_backend=redis_url)
    worker = site.worker(MODULE, "--pool=threads", "--concurrency=1")
    tasks = site.app(MODULE).tasks
    result = tasks["hang"].delay("one")
    wait_for_note(site, "one", "started")
    result.revoke(terminate=True)
    assert tasks["add"].delay(1).get(timeout=30) == 1
    assert notes(site, "one") == ["started", "finally"]
    with pytest.raises(TaskRevokedError):
        result.get(timeout=30)
    assert "Traceback" not in worker.log


@pytest.mark.parametrize(("pool", "how"), [("threads", "stubborn"), ("prefork", "blocks")])
def test_the_hard_limit_also_ends_one_that_ignores_its_cancellation(site, pool, how):
    site.worker(MODULE, f"--pool={pool}", "--concurrency=1")
    tasks = site.app(MODULE).tasks
    with pytest.raises(TimeLimitExceeded):
        tasks["hang_alone"].apply_async(["one"], {how: True}, time_limit=0.5).get(timeout=30)
    tasks["hang_alone"].delay("next")
    wait_for_note(site, "next", "started")


@EVERY_POOL
def test_a_blocked_loop_costs_neither_the_lease_nor_the_probes(site, pool):
    site.settings["broker_transport_options"] = {"lease_seconds": 1}
    port = free_port()
    worker = site.worker(MODULE, f"--pool={pool}", f"--probe=127.0.0.1:{port}")
    site.worker(MODULE, "--pool=solo", "--queues=other")
    result = site.app(MODULE).tasks["block"].delay("one")
    worker.wait_for_log("has blocked the event loop")
    opener, until = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 5
    while time.monotonic() < until:
        for path in ("livez", "readyz"):
            opener.open(f"http://127.0.0.1:{port}/{path}", timeout=5).close()
        time.sleep(0.2)
    (site.folder / "one").touch()
    result.get(timeout=30)
    assert notes(site, "one") == ["blocking"]


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_a_green_worker_refuses_the_tasks_of_its_queues_and_serves_others(site, pool):
    refusal = "cannot run on gevent or eventlet"
    worker = site.worker(MODULE, f"--pool={pool}", wait=False)
    worker.wait_for_log(refusal)
    assert worker.popen.wait(30) != 0
    site.worker(MODULE, f"--pool={pool}", "--queues=green")
    tasks = site.app(MODULE).tasks
    assert tasks["sleep"].apply_async(["one", 0], queue="green").get(timeout=30) is None
    with pytest.raises(ConfigurationError, match=refusal):
        tasks["add"].apply_async([1], queue="green").get(timeout=30)
