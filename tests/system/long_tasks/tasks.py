"""Tasks that work in batches until their gate opens. Each batch leaves its number."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
from celery import Task

from celery_workhorse import Concurrency, Debounce, LeaseLostError, Unique, contract_task, publish_on
from tests.support import wait_until
from tests.system.broker import tasks as broker_tasks
from tests.system.broker.tasks import runs
from tests.system.endings import ledger_tasks
from tests.system.faults.tasks import SPAWN

MODULE = __name__

_SLOW_POOLS = [
    pytest.param("spawn", marks=[*SPAWN.marks, pytest.mark.faults]),
    *(pytest.param(pool, marks=pytest.mark.faults) for pool in ("threads", "gevent", "solo")),
]
every_pool = pytest.mark.parametrize("pool", ["prefork", *_SLOW_POOLS])


def start_worker(site, pool="prefork", *arguments, module=MODULE, **settings):
    if pool == "spawn":
        pool, settings["worker_pool_start_method"] = "prefork", "spawn"
    return site.worker(module, f"--pool={pool}", *arguments, **settings)


def batches(site, name):
    return [int(line) for line in runs(site, name)]


def committed(site, name):
    rows = site.query("SELECT name FROM ledger WHERE name ^@ %s", f"{name} ")
    return sorted(int(text.split()[1]) for (text,) in rows)


def wait_for_progress(site, name, read=batches):
    """Until a batch has been done and saved from now on."""
    before = len(read(site, name))
    wait_until(lambda: len(read(site, name)) >= before + 2, 60, what=f"progress of {name}")


def outcomes(site, result):
    statement = "SELECT outcome FROM workhorse.attempts_view WHERE task_id = %s ORDER BY finished_at"
    return [outcome for (outcome,) in site.query(statement, result.id)]


def up_to(last):
    return list(range(1, last + 1))


def register(app):
    broker_tasks.register(app)
    folder, url = Path(app.conf.test_folder), app.conf.broker_url
    note = app.tasks["note"].run

    def is_open(name):
        return (folder / f"{name}.open").exists()

    def is_first(name):
        if first := not (folder / f"{name}.runs").exists():
            note(name)
        return first

    class Watched(Task):
        def on_failure(self, error, task_id, args, kwargs, info):
            note(f"hooks-{task_id}", "on_failure")

        def on_retry(self, error, task_id, args, kwargs, info):
            note(f"hooks-{task_id}", "on_retry")

    def work(task, name, after):
        while not is_open(name):
            after += 1
            note(name, after)
            time.sleep(0.02)
            try:
                task.checkpoint(after=after)
            except LeaseLostError:
                note(f"{name}-lost")
                raise
            task.update_state(state="PROGRESS", meta={"current": after})
        return after

    @app.task(name="export", bind=True, base=Watched, autoretry_for=(Exception,), max_retries=0)
    def export(self, name, after=0):
        return work(self, name, after)

    @contract_task(app, name="export_alone", bind=True, unique=Unique(), limits=[Concurrency(1)])
    def export_alone(self, name, after=0):
        return work(self, name, after)

    @contract_task(app, name="export_debounced", bind=True, unique=Debounce(0.01, by=[]))
    def export_debounced(self, name, after=0):
        return work(self, name, after)

    @app.task(
        name="export_rows", bind=True, autoretry_for=(Exception,), max_retries=50, default_retry_delay=0.2
    )
    def export_rows(self, name, driver="psycopg", after=0, fails_at=None):
        while not is_open(name):
            after += 1
            with (
                ledger_tasks.transaction(driver, url, f"{name} {after}") as connection,
                publish_on(connection),
            ):
                self.checkpoint(after=after)
                time.sleep(0.02)
                if after == fails_at and is_first(f"{name}-failed"):
                    raise KeyError(name)
        return after

    @app.task(name="two_counters", bind=True)
    def two_counters(self, first=0, second=0):
        if self.request.retries:
            return [first, second]
        with contextlib.suppress(KeyError), ledger_tasks.transaction("psycopg", url, "x") as connection:
            with publish_on(connection):
                self.checkpoint(first=1)
            raise KeyError
        self.checkpoint(second=1)
        raise self.retry(countdown=0)

    @app.task(name="left_open", bind=True)
    def left_open(self, saves_again, after=0):
        connection = left_open.connection = ledger_tasks.psycopg.connect(ledger_tasks.libpq_url(url))
        with publish_on(connection):
            self.checkpoint(after=1)
        if saves_again:
            self.checkpoint(after=2)

    @app.task(name="crashes", bind=True)
    def crashes(self, name, after=0, *, until, moves_on=True):
        note(name, after)
        if after < until:
            self.checkpoint(after=after + moves_on)
            os.kill(os.getpid(), signal.SIGKILL)
        return after

    @app.task(name="crashes_after_retry", bind=True)
    def crashes_after_retry(self, name, after=0):
        if not after:
            self.checkpoint(after=1)
            raise self.retry(countdown=0)
        if is_first(name):
            os.kill(os.getpid(), signal.SIGKILL)
        return after

    @app.task(name="polls", bind=True)
    def polls(self, name):
        """It never yields to another greenlet by itself."""
        note(name, self.stopping)
        while not self.stopping:
            pass
        note(name, self.stopping)
        note(f"{name}-at", time.time())
        return self.stopping

    @app.task(name="calls_directly", bind=True)
    def calls_directly(self, after=0, inner=False):
        if inner:
            return self.checkpoint(after=7)
        if self.request.retries:
            return after
        self(inner=True)
        self.apply(kwargs={"inner": True}).get(disable_sync_subtasks=False)
        raise self.retry(countdown=0)
