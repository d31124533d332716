"""A worker that dies, stands still past its lease, or shuts down in the middle of a task."""

import signal

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord, group
from celery.exceptions import ChordError

from tests.support import wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.tasks import MODULE, attempts, dead_letters
from tests.system.faults.helpers import (
    every_pool_and_prefork_in_make_test,
    late_ack,
    wait_until_empty,
)

pytestmark = pytest.mark.faults


@every_pool_and_prefork_in_make_test
def test_with_celerys_defaults_a_killed_workers_task_fails_and_its_prefetched_ones_run(site, pool):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    app = site.app(MODULE)
    echo = app.tasks["echo"]
    body = chord([app.tasks["gated"].si("killed").set(task_id="killed"), echo.si()], echo.s()).delay()
    waiting = [echo.delay(number) for number in range(2)]
    first = site.worker(MODULE, f"--pool={pool}", "--concurrency=1")
    wait_until(lambda: runs(site, "killed"))
    first.kill()
    site.worker(MODULE, f"--pool={pool}")

    with pytest.raises(WorkerLostError):
        app.AsyncResult("killed").get(timeout=30)
    with pytest.raises(ChordError, match="WorkerLostError"):
        body.get(timeout=30, follow_parents=False)
    assert [result.get(timeout=20) for result in waiting] == [0, 1]
    assert (dead_letters(site, "killed"), len(runs(site, "killed"))) == (["worker_lost"], 1)
    assert site.query(
        "SELECT outcome, worker, started_at > enqueued_at FROM workhorse.attempts_view "
        "WHERE task_id = 'killed'"
    ) == [("worker_lost", first.hostname, True)]


@pytest.mark.parametrize(
    ("pool", "backend"),
    [
        pytest.param("prefork", "ours", marks=pytest.mark.usual),
        ("prefork", "redis"),
        ("threads", "ours"),
        ("gevent", "ours"),
    ],
)
def test_a_worker_that_lost_its_lease_changes_nothing(site, request, pool, backend):
    late_ack(site, 2)
    if backend == "redis":
        site.settings["result_backend"] = request.getfixturevalue("redis_url")
    app = site.app(MODULE)
    held, note, errback = (app.tasks[name] for name in ("held_first", "note", "errback"))
    # How the stale run ends, and how the one that counts does.
    cases = {
        "next": ("succeed", "succeed"),
        "retry": ("retry", "retry"),
        "replace": ("replace", "succeed"),
        "failure": ("fail", "succeed"),
        "success": ("succeed", "fail"),
    }
    stale = site.worker(MODULE, f"--pool={pool}", "--concurrency=5")
    for name, ways in cases.items():
        task = held.si(name, *ways).set(task_id=name).on_error(errback.s(name=f"{name}-errback"))
        follower = note.si(f"{name}-follower")
        (chord([task, app.tasks["echo"].si()], follower) if name == "failure" else task | follower).delay()
    wait_until(lambda: all(runs(site, name) for name in cases))
    stale.signal_all(signal.SIGSTOP)
    site.worker(MODULE)
    wait_until_empty(site)

    def everything():
        traces = [len(runs(site, f"{name}-{kind}")) for name in cases for kind in ("follower", "errback")]
        return traces, [app.AsyncResult(name).state for name in cases], site.count("attempt")

    before = everything()
    assert before[:2] == ([1, 0, 1, 0, 1, 0, 1, 0, 0, 1], ["SUCCESS"] * 4 + ["FAILURE"])
    for name in cases:
        open_gate(site, name)
    stale.signal_all(signal.SIGCONT)
    stale.wait_for_log("Task held_first[", count=10)
    assert stale.stop() == 0
    wait_until_empty(site)
    assert everything() == before


def test_an_early_ack_task_that_outlives_its_lease_stays_failed(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    stale, app = site.worker(MODULE), site.app(MODULE)
    result = (app.tasks["gated"].si("late").set(task_id="late") | app.tasks["note"].si("follower")).delay()
    wait_until(lambda: runs(site, "late"))
    stale.signal_all(signal.SIGSTOP)
    site.worker(MODULE)
    assert type(result.get(timeout=30, propagate=False)) is WorkerLostError

    open_gate(site, "late")
    stale.signal_all(signal.SIGCONT)
    stale.wait_for_log("its attempt does not count")
    assert attempts(site, "late") == [(1, "worker_lost", "WorkerLostError")]
    assert (app.AsyncResult("late").state, runs(site, "follower")) == ("FAILURE", [])


# A task of the solo pool stands still while its own thread sleeps through the shutdown.
@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
@pytest.mark.parametrize("acks_late", [False, True])
def test_a_task_that_ends_during_a_soft_shutdown_has_ended(site, pool, acks_late):
    site.settings.update(task_acks_late=acks_late, worker_soft_shutdown_timeout=4)
    worker = site.worker(MODULE, f"--pool={pool}")
    result = site.app(MODULE).tasks["gated"].delay("soft")
    wait_until(lambda: runs(site, "soft"))
    worker.popen.send_signal(signal.SIGQUIT)
    worker.wait_for_log("Soft Shutdown")
    open_gate(site, "soft")
    worker.popen.wait(60)
    site.worker(MODULE)

    assert result.get(timeout=60) == "soft"
    wait_until_empty(site)
    assert attempts(site, result.id) == [(1, "succeeded", None)]
    assert len(runs(site, "soft")) == 1


@pytest.mark.usual
def test_after_a_run_of_short_tasks_those_that_wait_behind_a_long_one_are_not_lost(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    app = site.app(MODULE)
    open_gate(site, "short")
    names = ["short"] * 300 + ["long"] + ["waiting"] * 3
    results = group([app.tasks["gated"].s(name) for name in names]).delay()
    first = site.worker(MODULE, "--concurrency=1", "--loglevel=WARNING")
    wait_until(lambda: runs(site, "long"))
    claims = "SELECT count(*), count(started_at) FROM workhorse.tasks_view WHERE state = 'claimed'"
    wait_until(lambda: site.query(claims) == [(4, 1)], what="only the long task to be marked as started")
    first.kill()
    open_gate(site, "waiting")
    site.worker(MODULE)

    outcomes = results.get(timeout=30, propagate=False)
    assert (type(outcomes.pop(300)), outcomes) == (WorkerLostError, names[:300] + names[301:])
