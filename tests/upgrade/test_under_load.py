"""The changelog's upgrade steps, while a release's producers and beat go on."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.upgrade import workload
from tests.upgrade.deployment import Releases, assert_untroubled
from tests.upgrade.tasks import MODULE

pytestmark = pytest.mark.upgrade

BEAT = {
    "beat_scheduler": "celery_workhorse.beat:Scheduler",
    "beat_schedule": {"often": {"task": "tick", "args": ["often"], "schedule": 0.5}},
}


def test_an_upgrade_under_load_loses_and_doubles_no_task(both):
    old_workers = [both.old.start_worker(pool=pool) for pool in ("prefork", "threads")]
    beat = both.old.beat(MODULE, **BEAT)

    def rounds():
        return len(list(both.folder.glob("steady.*.sent")))

    def wait_for_rounds(count):
        goal = rounds() + count
        wait_until(lambda: rounds() >= goal or any(one.done() for one in producers), 60, what="a producer")
        assert [one.exception() for one in producers if one.done()] == []

    with ThreadPoolExecutor(2) as threads:
        # The second one is in get() for all the time that there is no worker.
        producers = [
            threads.submit(both.old.call, workload.send_until_stopped, name, waits)
            for name, waits in (("steady", False), ("waiting", True))
        ]
        try:
            wait_for_rounds(3)
            for worker in old_workers:
                worker.popen.terminate()
            for worker in old_workers:
                assert_untroubled(worker)
            wait_for_rounds(1)
            both.migrate_by_command()
            wait_for_rounds(1)
            new_workers = [both.new.start_worker(pool=pool) for pool in ("prefork", "threads")]
            wait_for_rounds(2)
            ticks_before = len(both.runs("tick/"))
            wait_until(lambda: len(both.runs("tick/")) > ticks_before, what="the old beat's next tick")
            assert beat.stop() == 0
        finally:
            (both.folder / "stop").touch()
    keys = [key for producer in producers for key in producer.result()]

    both.wait_for_tasks(0)
    for worker in new_workers:
        assert_untroubled(worker)
    runs, ticks = both.runs(), both.runs("tick/")
    assert {key: len(releases) for key, releases in runs.items()} == dict.fromkeys([*keys, *ticks], 1)
    assert {releases[0] for releases in ticks.values()} == {"old", "new"}
    assert len(ticks) == beat.log.count("Sending due task")
    assert "ERROR" not in beat.log
    assert {runs[key][0] for key in keys} == {"old", "new"}
    assert both.count("dead_letters_view") == 0


@pytest.fixture
def any_both(any_release, database_url, tmp_path):
    with contextlib.closing(Releases(any_release, database_url, tmp_path)) as both:
        yield both


def test_nothing_migrates_while_an_old_worker_is_alive(any_both):
    both = any_both
    worker = both.old.start_worker(pool="solo")
    name = f"{worker.hostname} (process {worker.pid})"

    refused = both.new.celery(MODULE, "workhorse", "migrate")
    assert (refused.returncode, name in refused.stderr, "Traceback" in refused.stderr) == (3, True, False)
    error = both.new.call(workload.connect)
    assert (error.partition(":")[0], name in error) == ("SchemaError", True)
    with pytest.raises(AssertionError, match=worker.hostname):
        both.migrate_by_script()
    too_early = both.new.worker(MODULE, wait=False)
    assert too_early.popen.wait(60) != 0
    assert name in too_early.log
    assert both.schema_version() == both.released.schema_version

    (task_id,) = both.old.call(workload.send, ["early", ["still works"], {}])
    both.wait_for_runs(["still works"])
    assert_untroubled(worker)
    # The first new process does it.
    assert both.new.call(workload.outcomes, [task_id]) == {task_id: "still works"}


def test_an_old_worker_takes_no_lease_and_no_task_after_the_upgrade(any_both):
    both = any_both
    # It was frozen for longer than its lease, so nothing could tell that it is alive.
    frozen = both.old.start_worker(pool="threads", broker_transport_options={"lease_seconds": 4})
    frozen.signal_all(signal.SIGSTOP)
    wait_until(lambda: not both.count("workers_view"), what="its lease to run out")
    both.migrate_by_command()
    sent = both.old.call(workload.send_every_kind, "afterwards")

    frozen.signal_all(signal.SIGCONT)
    for worker in (frozen, both.old.worker(MODULE, wait=False)):
        refusal = "consumer_needs" if both.released.schema_version > 4 else 'column "package_version"'
        wait_until(lambda: refusal in worker.log or both.runs(), 60, what="its try to take a lease")  # noqa: B023
    assert (both.runs(), both.count("workers_view")) == ({}, 0)
    assert both.count("tasks_view WHERE state = 'claimed'") == 0

    worker = both.new.start_worker()
    assert both.old.call(workload.outcomes, list(sent["results"])) == sent["results"]
    both.wait_for_tasks(0)
    assert both.runs() == {key: ["new"] for key in sent["runs"]}
    assert both.old.call(workload.ping) == [worker.hostname]
