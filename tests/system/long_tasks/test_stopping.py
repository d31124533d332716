"""A running task learns of a cancel or a shutdown, and stops at its next checkpoint."""

import signal
import time

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from tests.support import wait_until
from tests.support.operating import Console
from tests.system.broker.tasks import open_gate, runs
from tests.system.faults.helpers import late_ack, wait_until_empty
from tests.system.long_tasks.tasks import (
    MODULE,
    batches,
    every_pool,
    outcomes,
    start_worker,
    up_to,
    wait_for_progress,
)


@every_pool
def test_a_task_sees_a_cancel_and_a_shutdown_without_remote_control(site, pool):
    worker, app = start_worker(site, pool, worker_enable_remote_control=False), site.app(MODULE)
    for reason in ("cancelled", "shutdown"):
        result = app.tasks["polls"].delay(reason)
        wait_until(lambda reason=reason: runs(site, reason))
        Console(app)("tasks", "cancel", result.id) if reason == "cancelled" else worker.popen.terminate()
        asked_at = time.time()

        assert result.get(timeout=30) == reason
        assert runs(site, reason)[-1] == reason != runs(site, reason)[0]
        # The promise is a second. The rest allows for a busy machine.
        assert float(runs(site, f"{reason}-at")[0]) - asked_at < 3
    assert worker.popen.wait(30) == 0


@every_pool
def test_a_cancelled_task_ends_at_its_checkpoint_with_all_that_follows_it(site, pool):
    worker, app = start_worker(site, pool, worker_enable_remote_control=False), site.app(MODULE)
    export, mail = app.tasks["export"], app.tasks["note"].si("mail")
    chained = (export.s("step") | mail).delay()
    wait_for_progress(site, "step")
    assert "Cancelled 1 task." in Console(app)("tasks", "cancel", "--state", "running", "--yes")
    for result in (chained.parent, chained):
        with pytest.raises(TaskRevokedError):
            result.get(timeout=30)

    joined = chord([export.s("member")], mail).delay()
    wait_for_progress(site, "member")
    joined.parent[0].revoke()
    with pytest.raises((ChordError, TaskRevokedError)):
        joined.get(timeout=30)

    wait_until_empty(site)
    assert outcomes(site, chained.parent) == outcomes(site, joined.parent[0]) == ["revoked"]
    assert (runs(site, "mail"), runs(site, f"hooks-{chained.parent.id}"), site.count("dead_letter")) == (
        [],
        [],
        0,
    )
    assert "Traceback" not in worker.wait_for_log("has been stopped: cancelled", count=2)


@pytest.mark.parametrize("backend", ["ours", pytest.param("redis", marks=pytest.mark.faults)])
def test_a_cancelled_task_that_returns_has_succeeded_and_what_follows_it_is_revoked(site, request, backend):
    if backend == "redis":
        site.settings["result_backend"] = request.getfixturevalue("redis_url")
    site.worker(MODULE, "--pool=threads", "--concurrency=4")
    app = site.app(MODULE)
    gated, mail = app.tasks["gated"], app.tasks["note"].si("mail")
    chained = (gated.s("gate") | mail | mail.clone()).delay()
    joined = chord([gated.s("gate"), app.tasks["echo"].s()], mail.clone()).delay()
    linked = gated.apply_async(["gate"], link=app.tasks["note"].si("mail"))
    spared = (gated.s("gate") | app.tasks["echo"].s()).delay()
    cancelled = [chained.parent.parent, joined.parent[0], linked]
    wait_until(lambda: len(runs(site, "gate")) == 4)

    Console(app)("tasks", "cancel", *(result.id for result in cancelled))
    open_gate(site, "gate")

    assert [result.get(timeout=30) for result in (*cancelled, spared)] == ["gate"] * 4
    wait_until_empty(site)
    assert [result.state for result in (chained.parent, chained, joined)] == ["REVOKED", "REVOKED", "FAILURE"]
    assert [outcomes(site, result) for result in cancelled] == [["succeeded"]] * 3
    assert runs(site, "mail") == []


@pytest.mark.faults
def test_a_task_reads_stopping_through_an_outage(server, own_site):
    worker = own_site.worker(MODULE, "--pool=threads")
    own_site.app(MODULE).tasks["polls"].delay("polls")
    wait_until(lambda: runs(own_site, "polls"))
    server.stop()
    worker.wait_for_log("Connection to broker lost")
    # Longer than the time between two looks for a cancel.
    time.sleep(1)
    worker.popen.terminate()
    wait_until(lambda: runs(own_site, "polls")[1:] == ["shutdown"], 8)


@every_pool
def test_after_sigterm_no_task_does_more_than_its_batch_and_no_prefetched_one_starts(site, pool):
    names = [f"export{number}" for number in range(6)]
    export = site.app(MODULE).tasks["export"]
    for name in names:
        export.delay(name)
    worker = start_worker(site, pool)
    running = names[: 1 if pool == "solo" else 2]
    for name in running:
        wait_for_progress(site, name)

    worker.popen.terminate()
    wait_until(lambda: site.count("consumer WHERE stopping") or not worker.alive)
    done = {name: len(runs(site, name)) for name in running}

    assert worker.popen.wait(30) == 0
    assert all(len(runs(site, name)) - done[name] <= 1 for name in running)
    assert [name for name in names if runs(site, name)] == running
    assert (
        site.count("message WHERE task = 'export' AND consumer IS NULL AND due_at IS NULL AND losses = 0")
        == 6
    )


@pytest.mark.faults
@pytest.mark.parametrize("how", ["remote control", "cold", "soft", "whole group"])
def test_a_task_with_a_checkpoint_outlives_any_other_shutdown(site, how):
    app = site.app(MODULE)
    worker = site.worker(MODULE, worker_soft_shutdown_timeout=2 if how == "soft" else 0)
    result = app.tasks["export"].delay("export")
    wait_for_progress(site, "export")
    if how == "remote control":
        app.control.shutdown()
    elif how == "whole group":
        worker.signal_all(signal.SIGTERM)
    else:
        worker.popen.send_signal(signal.SIGQUIT)
    worker.popen.wait(30)
    site.worker(MODULE)
    wait_for_progress(site, "export")
    open_gate(site, "export")

    assert up_to(result.get(timeout=30)) == sorted(set(batches(site, "export")))
    assert site.count("dead_letter") == 0


@every_pool
def test_a_kill_after_sigterm_counts_no_loss(site, pool):
    late_ack(site, 2)
    worker, result = start_worker(site, pool), site.app(MODULE).tasks["gated"].delay("slow")
    wait_until(lambda: runs(site, "slow"))
    worker.popen.terminate()
    wait_until(lambda: site.count("consumer WHERE stopping AND tasks IS NOT NULL"))
    worker.kill()
    start_worker(site, "solo")

    wait_until(lambda: len(runs(site, "slow")) == 2)
    assert site.query("SELECT losses FROM workhorse.message WHERE task_id = %s", result.id) == [(0,)]
