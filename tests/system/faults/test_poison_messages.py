"""Tasks that kill their worker, among tasks that do not."""

import pytest
from billiard.exceptions import WorkerLostError
from celery import chord, group
from celery.exceptions import ChordError
from kombu.exceptions import DecodeError

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import every_pool_and_prefork_in_make_test, late_ack, wait_until_empty

pytestmark = pytest.mark.faults


def supervise(site, done, *arguments):
    """Start a worker again each time that it dies, until the condition holds."""
    while not done():
        worker = site.worker(MODULE, *arguments, wait=False)
        wait_until(lambda worker=worker: done() or not worker.alive, 90)


def dead_letters(site):
    return dict(site.query("SELECT task_id, reason FROM workhorse.dead_letter"))


@every_pool_and_prefork_in_make_test
def test_a_killer_and_a_corrupt_body_become_dead_letters_and_their_neighbours_finish(site, pool):
    late_ack(site, max_deliveries=3)
    app = site.app(MODULE)
    nap = app.tasks["nap"]
    # The first one is still running, and many more are prefetched, each time that the killer strikes.
    good = [nap.delay("good", 1)]
    killer, corrupt = app.tasks["kill_worker"].delay("killer"), nap.delay("corrupt", 0)
    good += [nap.delay("good", 0.1) for _ in range(19)]
    site.query("UPDATE workhorse.message SET body = '\\xff00' WHERE task_id = %s", corrupt.id)

    def done():
        return not site.count("message WHERE task IS NOT NULL")

    supervise(site, done, f"--pool={pool}", "--prefetch-multiplier=16")

    assert [result.get(timeout=10) for result in good] == ["good"] * 20
    assert dead_letters(site) == {killer.id: "killed_worker", corrupt.id: "undecodable"}
    with pytest.raises(WorkerLostError, match="3 deliveries"):
        killer.get(timeout=10)
    with pytest.raises(DecodeError):
        corrupt.get(timeout=10)
    assert len(runs(site, "killer")) == 3


def test_a_member_that_kills_its_worker_fails_its_chord(site):
    late_ack(site, max_deliveries=2)
    app = site.app(MODULE)
    body = app.tasks["total"].s().on_error(app.tasks["errback"].s())
    result = chord([app.tasks["add"].s(1, 1), app.tasks["kill_worker"].s("killer")], body).delay()

    supervise(site, lambda: site.count("chord WHERE state = 'failed'"))

    with pytest.raises(ChordError, match="WorkerLostError"):
        result.get(timeout=10, follow_parents=False)
    assert runs(site, "errback") == ["ChordError"]


@pytest.mark.parametrize("neighbour", ["suspect", "early_ack"])
def test_a_suspect_is_not_blamed_for_what_outlasts_a_lease_beside_it(site, neighbour):
    late_ack(site, lease_seconds=2, max_deliveries=2)
    app = site.app(MODULE)
    if neighbour == "suspect":
        # The killer must not start while the innocent, long task is on its last delivery.
        innocent, arguments = app.tasks["nap"].delay("innocent", 6), []
        killer = app.tasks["kill_worker"].delay("killer")
        site.query("UPDATE workhorse.message SET losses = 1")
    else:
        # The innocent one is only waiting for the process when the killer strikes.
        killer, arguments = app.tasks["kill_worker_acked_early"].delay("killer", 6), ["-c1"]
        innocent = app.tasks["nap"].apply_async(["innocent", 0], queue="aside")
        worker = site.worker(MODULE, *arguments)
        wait_until(lambda: runs(site, "killer"))
        site.query(
            "UPDATE workhorse.message SET losses = 1, queue = 'celery' WHERE task_id = %s", innocent.id
        )
        worker.popen.wait(60)

    supervise(site, lambda: not site.count("message WHERE task IS NOT NULL"), *arguments)

    assert innocent.get(timeout=10) == "innocent"
    assert len(runs(site, "killer")) == 1
    assert dead_letters(site) == {killer.id: "killed_worker" if neighbour == "suspect" else "worker_lost"}


def test_a_long_task_on_its_last_delivery_does_not_idle_the_worker(site):
    late_ack(site, max_deliveries=2)
    app = site.app(MODULE)
    suspect = app.tasks["gated"].delay("suspect")
    site.query("UPDATE workhorse.message SET losses = 1")
    site.worker(MODULE)
    wait_until(lambda: runs(site, "suspect"))

    assert group(app.tasks["add"].s(n, 1) for n in range(3)).delay().get(timeout=30) == [1, 2, 3]
    open_gate(site, "suspect")
    assert suspect.get(timeout=30) == "suspect"
    wait_until_empty(site)
