"""A task that a worker has only prefetched is not lost with it, and can still be cancelled."""

import pytest
from celery import group

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.broker.tasks import MODULE, open_gate, runs

_CLAIMED = "message WHERE task IS NOT NULL AND consumer IS NOT NULL"


@pytest.mark.parametrize(("acks_late", "held"), [(True, 4), (False, 5)], ids=["late ack", "early ack"])
def test_a_worker_holds_no_more_than_its_prefetch_however_short_its_tasks_were(site, acks_late, held):
    open_gate(site, "short")
    gated = site.app(MODULE).tasks["gated"]
    group(gated.s(name) for name in ["short"] * 200 + ["long"] + ["short"] * 150).delay()
    site.worker(MODULE, "--concurrency=1", "--loglevel=WARNING", task_acks_late=acks_late)

    wait_until(lambda: runs(site, "long") and site.count("message WHERE task IS NOT NULL") == 151)
    assert 1 < site.count(_CLAIMED) <= held
    assert site.count(f"{_CLAIMED} AND started_at IS NOT NULL") == 1


def test_a_crash_fails_no_more_unrun_tasks_than_the_worker_has_processes(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    count, crashes, processes = 1000, 3, 2
    note = site.app(MODULE).tasks["note"]
    results = group(note.s("short", number) for number in range(count)).delay()
    for crash in range(1, crashes + 1):
        worker = site.worker(MODULE, "--loglevel=WARNING", wait=False)
        wait_until(lambda crash=crash: len(runs(site, "short")) >= crash * count // 5)
        worker.kill()
    site.worker(MODULE, "--loglevel=WARNING")
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"), 60)

    ran = [int(number) for number in runs(site, "short")]
    dead = {task_id for (task_id,) in site.query("SELECT task_id FROM workhorse.dead_letters_view")}
    unrun = {result.id for number, result in enumerate(results) if number not in ran}
    assert len(ran) == len(set(ran))
    # Each was marked by a process that had taken it, and that was killed before it called the function.
    assert unrun <= dead
    assert len(unrun) <= crashes * processes


@pytest.mark.parametrize(("pool", "acks_late"), [("prefork", False), ("threads", True)])
def test_a_prefetched_task_that_is_cancelled_does_not_run_without_remote_control(site, pool, acks_late):
    site.settings.update(worker_enable_remote_control=False, task_acks_late=acks_late)
    app = site.app(MODULE)
    open_gate(site, "cancelled")
    site.worker(MODULE, f"--pool={pool}", "--concurrency=1")
    first = app.tasks["gated"].delay("first")
    follower = (app.tasks["gated"].s("cancelled") | app.tasks["echo"].s()).delay()
    wait_until(lambda: runs(site, "first") and site.count(_CLAIMED) == 2)

    assert "Cancelled gated" in Console(app)("tasks", "cancel", follower.parent.id, "--yes")
    open_gate(site, "first")

    assert first.get(timeout=30) == "first"
    wait_until(lambda: follower.state == "REVOKED")
    assert (follower.parent.state, runs(site, "cancelled")) == ("REVOKED", [])
