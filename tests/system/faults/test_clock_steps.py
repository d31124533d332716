"""The server's clock steps, as after a resume of its machine or a correction by NTP."""

import contextlib
import time

import pytest

from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.support.operating import Console
from tests.support.site import Site
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.servers import SteppingServer

pytestmark = pytest.mark.faults


@pytest.fixture
def server():
    with SteppingServer() as server:
        yield server
        Database.close_all()


@pytest.fixture
def site(server, tmp_path):
    options = {"broker_transport_options": {"lease_seconds": 6}}
    with contextlib.closing(Site(server.create_database("site"), tmp_path, **options)) as site:
        yield site


def step(site, server, seconds):
    def offset():
        return site.query("SELECT date_part('epoch', now())")[0][0] - time.time()

    before = offset()
    server.step_clock(seconds)
    wait_until(lambda: abs(offset() - before - seconds) < 5)


def wait_for_renewals(site, count):
    """Until each lease has been renewed so often, and each worker has had its looks at the others."""
    seen = set()

    def renewals():
        seen.update(site.query("SELECT id, expires_at FROM workhorse.consumer"))
        return min(sum(holder == one for one, _ in seen) for holder, _ in seen)

    wait_until(lambda: renewals() > count)


def test_steps_take_no_task_from_a_healthy_worker(site, server):
    gated = site.app(MODULE).tasks["gated"]
    results = [gated.apply_async([name], queue=name) for name in ("early", "late")]
    site.worker(MODULE, "--queues=early")
    site.worker(MODULE, "--queues=late", task_acks_late=True)
    wait_until(lambda: runs(site, "early") and runs(site, "late"))

    for seconds in (35, -70, 3600):
        step(site, server, seconds)
        wait_for_renewals(site, 2)
    open_gate(site, "early")
    open_gate(site, "late")

    assert [result.get(timeout=30) for result in results] == ["early", "late"]
    assert (len(runs(site, "early")), len(runs(site, "late")), site.count("dead_letter")) == (1, 1, 0)


def test_after_a_step_back_a_dead_workers_task_still_comes_again_and_a_cancel_still_holds(site, server):
    app = site.app(MODULE, task_acks_late=True)
    first = site.worker(MODULE, task_acks_late=True)
    result, cancelled = app.tasks["gated"].delay("task"), app.tasks["note"].apply_async(["no"], queue="later")
    wait_until(lambda: runs(site, "task"))
    first.kill()
    step(site, server, -3600)
    Console(app)("tasks", "cancel", cancelled.id, "--yes")
    open_gate(site, "task")

    site.worker(MODULE, "--queues=celery,later", task_acks_late=True)

    assert result.get(timeout=30) == "task"
    wait_until(cancelled.ready)
    assert (cancelled.state, runs(site, "no")) == ("REVOKED", [])
