"""Tasks for later, and tasks that come one at a time."""

import psutil
import pytest
from celery import group

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, runs
from tests.system.faults.helpers import claimed, late_ack


@pytest.mark.faults
def test_ten_thousand_tasks_for_tomorrow_neither_delay_one_for_now_nor_reach_the_worker(site):
    late_ack(site, lease_seconds=30, poll_seconds=3600)
    worker = site.worker(MODULE)
    app = site.app(MODULE)
    echo = app.tasks["echo"]
    echo.delay().get(timeout=30)
    before = psutil.Process(worker.pid).memory_info().rss

    group([echo.s("x" * 1000).set(countdown=86400) for _ in range(10_000)]).delay()
    assert echo.delay("now").get(timeout=30) == "now"

    assert site.count("message WHERE due_at IS NOT NULL") == 10_000
    wait_until(lambda: not claimed(site))
    assert worker.log.count("] received") == 2
    # The arguments alone would take 10 MB.
    assert psutil.Process(worker.pid).memory_info().rss - before < 2_000_000


@pytest.mark.parametrize(
    "pool", ["prefork", "solo", "threads", "gevent", pytest.param("eventlet", marks=pytest.mark.faults)]
)
def test_with_a_prefetch_of_one_the_next_task_never_waits_for_a_poll(site, pool):
    # Nothing but the end of one task can fetch the next: no notification, no poll, no heartbeat.
    late_ack(site, lease_seconds=3600, poll_seconds=3600, notify=False)
    note = site.app(MODULE).tasks["note"]
    group(note.s("gapless", n) for n in range(100)).delay()
    site.worker(MODULE, f"--pool={pool}", "-c1", "--prefetch-multiplier=1", "--without-heartbeat")

    # Celery's own loops wake each second or two, which would take longer than this.
    wait_until(lambda: len(runs(site, "gapless")) == 100, 45)
    assert runs(site, "gapless") == [str(n) for n in range(100)]
