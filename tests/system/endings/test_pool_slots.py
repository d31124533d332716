"""What a pool does with a task besides running it: keeping it waiting, stopping it, or dropping its error."""

import threading

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord, states
from celery.exceptions import ChordError

from celery_workhorse.upstream import tracing
from celery_workhorse.worker.attempt import Attempt
from celery_workhorse.worker.ending import Claim
from tests.support import wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.tasks import MODULE, attempts, dead_letters
from tests.system.faults.helpers import wait_until_empty

pytestmark = pytest.mark.faults

_CLAIMS = "SELECT count(*), count(started_at) FROM workhorse.tasks_view WHERE state = 'claimed'"


@pytest.mark.parametrize("cause", ["recycled children", "reconnect"])
def test_tasks_that_wait_for_a_process_are_not_lost_with_their_worker(site, cause):
    site.settings["broker_transport_options"] = {"lease_seconds": 4}
    app = site.app(MODULE)
    echo, gated = app.tasks["echo"], app.tasks["gated"]
    if cause == "reconnect":
        first, long = site.worker(MODULE, "--concurrency=1"), gated.delay("long")
        wait_until(lambda: runs(site, "long"))
        site.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND query ~ 'peek|pick_' AND pid <> pg_backend_pid()"
        )
        first.wait_for_log("Connected to", count=2)
        waiting = [echo.delay(number) for number in range(3)]
    else:
        for _ in range(4):
            echo.delay()
        long, waiting = gated.delay("long"), [echo.delay(number) for number in range(3)]
        first = site.worker(MODULE, "--concurrency=1", "--max-tasks-per-child=1")
        wait_until(lambda: runs(site, "long"))
    first.wait_for_log(f"{waiting[-1].id}] received")
    assert app.control.ping([first.hostname], timeout=20)
    wait_until(lambda: site.query(_CLAIMS) == [(4, 1)], 10, what="only the long task to be marked as started")
    first.kill()
    site.worker(MODULE)

    assert [result.get(timeout=30) for result in waiting] == [0, 1, 2]
    assert type(long.get(timeout=30, propagate=False)) is WorkerLostError


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent", "solo"])
def test_an_errback_or_a_hook_that_raises_does_not_keep_its_task_from_ending(site, pool):
    app = site.app(MODULE)
    failing = app.tasks["step"].si("fail").set(task_id="failing").on_error(app.tasks["broken_errback"].s())
    # It lacks an argument, so it cannot be sent.
    failing.on_error(app.tasks["add"].si(1))
    body = chord([failing, app.tasks["echo"].si()], app.tasks["echo"].s()).delay()
    hooked = [app.tasks["broken_on_failure"].delay("fail") for _ in range(3)]
    site.worker(MODULE, f"--pool={pool}", "--concurrency=1", "--prefetch-multiplier=1", task_acks_late=True)

    with pytest.raises(ChordError, match="KeyError"):
        body.get(timeout=15, follow_parents=False)
    assert [type(result.get(timeout=15, propagate=False)) for result in hooked] == [KeyError] * 3
    wait_until_empty(site)
    assert (attempts(site, "failing"), dead_letters(site, "failing")) == (
        [(1, "failed", "KeyError")],
        ["failed"],
    )
    assert runs(site, "broken_errback") == ["failing"]


def test_a_task_that_is_terminated_while_it_waits_for_a_thread_ends(site):
    app, worker = site.app(MODULE), site.worker(MODULE, "--pool=threads", "--concurrency=1")
    app.tasks["gated"].delay("ahead")
    results = [app.tasks["note"].delay("revoked") for _ in range(2)]
    worker.wait_for_log(f"{results[1].id}] received")
    assert app.control.revoke(results[0].id, terminate=True, reply=True, limit=1, timeout=20)
    assert app.control.revoke(results[1].id, reply=True, limit=1, timeout=20)
    open_gate(site, "ahead")

    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"), 15)
    assert ([result.state for result in results], runs(site, "revoked")) == ([states.REVOKED] * 2, [])


def test_a_greenlet_that_is_terminated_ends_with_no_error_in_the_log(site):
    app, worker = site.app(MODULE), site.worker(MODULE, "--pool=gevent")
    result = app.tasks["gated"].delay("stopped")
    wait_until(lambda: runs(site, "stopped"))
    result.revoke(terminate=True)
    wait_until_empty(site)

    assert (result.state, attempts(site, result.id)) == (states.REVOKED, [(1, "revoked", None)])
    assert app.tasks["echo"].delay(1).get(timeout=20) == 1
    assert "Traceback" not in worker.log


def test_no_thread_runs_a_task_while_another_is_still_preparing_it(site, monkeypatch):
    task, surround = site.app(MODULE).tasks["echo"], tracing.surround_function
    events, is_preparing, has_overtaken = [], threading.Event(), threading.Event()

    def surround_slowly(*arguments):
        is_preparing.set()
        has_overtaken.wait(0.5)
        surround(*arguments)
        events.append("prepared")

    def begin(number):
        Attempt(Claim(number, "holder", "worker", False, None), 0, task, {"id": str(number)})
        events.append("began")
        has_overtaken.set()

    monkeypatch.setattr(tracing, "surround_function", surround_slowly)
    first = threading.Thread(target=begin, args=[1])
    first.start()
    assert is_preparing.wait(20)
    begin(2)
    first.join()
    assert events == ["prepared", "began", "began"]
