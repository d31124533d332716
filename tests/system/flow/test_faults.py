"""Limits and keys through killed workers and a restarted server, and beside a large backlog."""

import itertools
import time

import pytest
from celery import group

from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.system.faults.helpers import LEASE_SECONDS, late_ack
from tests.system.flow.tasks import (
    MODULE,
    held_keys,
    most_at_once,
    most_in_window,
    open_gate,
    runs,
    wait_until_no_slot_is_held,
)

pytestmark = pytest.mark.faults


@pytest.mark.parametrize("acks_late", [True, False])
def test_no_limit_is_passed_through_kills_retries_and_a_crash_of_the_server(own_site, server, acks_late):
    site = own_site
    # A lease that a busy machine cannot outlast: a worker that loses one does run beside its successor.
    late_ack(site, lease_seconds=10)
    site.settings.update(task_acks_late=acks_late, task_reject_on_worker_lost=True)
    workers = [site.worker(MODULE, f"--pool={pool}") for pool in ("prefork", "prefork", "threads", "threads")]
    app = site.app(MODULE)
    ways = itertools.cycle([0.05, 0.2, "retry", 0.1, "fail"])
    group(app.tasks["three"].s("key", number, next(ways)) for number in range(250)).delay()
    group(app.tasks["rated"].s("rated", number) for number in range(150)).delay()
    killed_at = []

    def make_progress():
        goal = min(len(runs(site, "three")) + 25, 250)
        wait_until(lambda: len(runs(site, "three")) >= goal, 90)

    for number in range(4):
        make_progress()
        workers[number].kill()
        killed_at.append(time.time())
        workers[number] = site.worker(MODULE)
        if number % 2:
            make_progress()
            server.stop("immediate")
            server.start()
    wait_until(lambda: not site.count("tasks_view"), 150)

    def death_of(run):
        # A task that has no end was killed with its worker, or else cancelled as its connection was lost.
        return min([run.began + 0.2, *(at for at in killed_at if at > run.began)])

    assert most_at_once(runs(site, "three"), death_of) == 3
    assert most_in_window(runs(site, "rated"), 1) <= 10
    lost = site.count("dead_letter WHERE reason = 'worker_lost' AND task = 'three'")
    assert 250 - lost <= len({run.label for run in runs(site, "three")})
    wait_until_no_slot_is_held(site)


def test_a_crash_of_the_server_does_not_forget_a_running_tasks_slot(own_site, server):
    site = own_site
    late_ack(site, lease_seconds=20)
    # An asynchronous commit would then be lost for sure.
    site.query("ALTER SYSTEM SET wal_writer_delay = '10s'")
    site.query("SELECT pg_reload_conf()")
    site.worker(MODULE, "--pool=threads")
    app = site.app(MODULE)
    group(app.tasks["one"].s("key", number, "gate:end") for number in range(2)).delay()
    wait_until(lambda: runs(site))
    server.stop("immediate")
    server.start()
    assert site.count("limit_slot WHERE free_at IS NULL") == 1
    site.processes[0].wait_for_log("Connected to", count=2)
    assert app.tasks["one"].delay("other", "ran").get(timeout=60) == "ran"
    assert len(runs(site, key="key")) == 1
    open_gate(site, "end")
    wait_until_no_slot_is_held(site)
    assert [run.label for run in runs(site, key="key")] == [0, 1]


@pytest.mark.parametrize("acks_late", [True, False])
def test_a_dead_workers_slots_and_keys_come_back_with_its_lease(site, acks_late):
    site.settings.update(task_acks_late=acks_late, broker_transport_options={"lease_seconds": LEASE_SECONDS})
    worker, app = site.worker(MODULE), site.app(MODULE)
    app.tasks["unique"].delay("unique", None, "gate:end")
    app.tasks["one"].delay("key", "first", "gate:end")
    second = app.tasks["one"].delay("key", "second")
    wait_until(lambda: len(runs(site)) == 2)
    worker.kill()
    open_gate(site, "end")
    site.worker(MODULE)
    assert second.get(timeout=60) == "second"
    assert [run.label for run in runs(site, "one")] == ["first"] * (1 + acks_late) + ["second"]
    wait_until_no_slot_is_held(site)
    assert held_keys(site) == site.count("unique_key") == 0


ROWS = 20_000

# Rows that no worker here has a reason to read.
FILLERS = {
    "message": "(queue, due_at, blocked_on, task, task_id, envelope, body) "
    "SELECT 'celery', 'infinity', 'limit other' || n, 'other', n, '{}', ''",
    "limit_backlog": "(first_id, priority, queue, limit_keys, waits_on) "
    "SELECT n, 0, 'celery', 'other' || n, 'other'",
    "limit_slot": "(message_id, free_at, key) SELECT -n, now() + '1 day', 'other' || n",
    "limit_use": "SELECT 'other' || n, 1",
    "unique_key": "(key, task_id, check_at, debounced) SELECT n, n, 'infinity', false",
}


@pytest.mark.usual
def test_plans_that_were_made_for_empty_tables_read_no_other_keys_rows(site):
    app = site.app(MODULE)
    app.tasks["plain"].delay()
    # Putting a limit in force reads these tables once.
    worker = site.worker(MODULE)
    wait_until(lambda: runs(site))
    for table, rows in FILLERS.items():
        fill = f"INSERT INTO workhorse.{table} {rows} FROM generate_series(1, {ROWS}) n"
        site.query(f"ALTER TABLE workhorse.{table} SET (autovacuum_enabled = false)")
        site.query(f"VACUUM (ANALYZE, TRUNCATE false) workhorse.{table}")
        site.query(fill)

    names = ["unique", "kept", "until_started", "impatient", "one", "both", "rated"]
    results = [app.tasks[name].delay(n % 2, n, "retry" if n else 0) for n in range(4) for name in names]
    wait_until(lambda: all(result.ready() for result in results))
    worker.stop()
    Database.close_all()

    def rows_read():
        return dict(
            site.query(
                "SELECT relname, seq_tup_read + sum(idx_tup_read) "
                "FROM pg_stat_user_tables JOIN pg_stat_user_indexes USING (relid, relname) "
                "WHERE relname = ANY (%s) AND n_tup_del > 0 GROUP BY relname, seq_tup_read",
                list(FILLERS),
            )
        )

    # A session reports its counts by the time it has ended.
    wait_until(lambda: rows_read().keys() == FILLERS.keys())
    assert {table: count for table, count in rows_read().items() if count >= ROWS} == {}
