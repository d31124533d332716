import asyncio

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord, group

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs

pytestmark = pytest.mark.parametrize("pool", ["prefork", "solo", "threads", "gevent"])


def test_a_pool_runs_tasks_and_canvases_answers_a_ping_and_leaves_nothing(site, pool):
    worker = site.worker(MODULE, f"--pool={pool}", task_acks_late=True)
    app = site.app(MODULE)
    add, total = app.tasks["add"], app.tasks["total"]

    assert add.delay(1, 2).get(timeout=20) == 3
    assert (add.s(1, 2) | add.s(3)).delay().get(timeout=20) == 6
    assert group(add.s(n, n) for n in range(50)).delay().get(timeout=20) == list(range(0, 100, 2))
    assert chord([add.s(n, n) for n in range(50)], total.s()).delay().get(timeout=20) == 2450
    assert wait_until(lambda: app.control.ping([worker.hostname])) == [{worker.hostname: {"ok": "pong"}}]

    assert worker.stop() == 0
    assert site.count("message WHERE task IS NOT NULL") == 0
    assert site.count("consumer") == site.count("dead_letter") == site.count("chord_part") == 0
    log = worker.wait_for_log("succeeded", count=104)
    assert "ERROR" not in log
    assert "WARNING" not in log


def test_a_task_that_raises_past_exception_fails_and_is_kept(site, pool):
    site.worker(MODULE, f"--pool={pool}", task_acks_late=True)
    app = site.app(MODULE)
    cancelled = asyncio.CancelledError if pool == "prefork" else WorkerLostError
    for kind, expected in {
        "cancel": cancelled,
        "exit": WorkerLostError,
        "interrupt": WorkerLostError,
    }.items():
        assert type(app.tasks["abort"].delay(kind).get(timeout=20, propagate=False)) is expected
    wait_until(lambda: site.count("dead_letter") == 3)
    assert site.count("message WHERE task IS NOT NULL") == 0
    assert app.tasks["add"].delay(1, 2).get(timeout=20) == 3


def test_a_warm_shutdown_under_load_neither_loses_nor_repeats_a_task(site, pool):
    app = site.app(MODULE)
    results = group(app.tasks["note"].s("load", n) for n in range(600)).delay()

    first = site.worker(MODULE, f"--pool={pool}", task_acks_late=True)
    wait_until(lambda: len(runs(site, "load")) > 30)
    assert first.stop() == 0
    assert site.count("message WHERE consumer IS NOT NULL") == 0
    site.worker(MODULE, f"--pool={pool}", task_acks_late=True)

    results.get(timeout=60)
    assert sorted(map(int, runs(site, "load"))) == list(range(600))


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_running_task_is_shown_as_started(site, pool, acks_late):
    worker = site.worker(MODULE, f"--pool={pool}", task_acks_late=acks_late)
    result = site.app(MODULE).tasks["gated"].delay("running")

    shown = "SELECT task_id, state, worker FROM workhorse.tasks_view WHERE started_at IS NOT NULL"
    assert wait_until(lambda: site.query(shown)) == [(result.id, "claimed", worker.hostname)]
    open_gate(site, "running")
    assert result.get(timeout=20) == "running"
