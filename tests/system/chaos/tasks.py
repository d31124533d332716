"""Each run appends its task's id to one file, outside the database under test."""

import os
import time
from pathlib import Path

import psycopg

from celery_workhorse import Concurrency, ContractTask, Ordered, Rate, Unique, finish_on, publish_on
from celery_workhorse.worker.attempt import Attempt
from tests.support import libpq_url

MODULE = __name__

# Lines of one length, so that the file's size counts the runs.
LINE_BYTES = 40

BATCHES = 5

# The threads pool has no time limits, and does not consume this.
TIMED_QUEUE = "timed"


def trace_file(folder):
    return Path(folder, "chaos.runs")


def given_file(folder):
    return Path(folder, "chaos.given")


def saved_file(folder):
    return Path(folder, "chaos.saved")


def order_file(folder):
    return Path(folder, "chaos.order")


def _append(file, task_id):
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{task_id:{LINE_BYTES - 1}}\n".encode())
    os.close(descriptor)


def register(app):
    def trace(task):
        _append(trace_file(app.conf.test_folder), task.request.id)

    # No signal comes between a process's taking a task and its marking it.
    def start(attempt, content, start=Attempt.start):
        _append(given_file(app.conf.test_folder), attempt.task_id)
        return start(attempt, content)

    Attempt.start = start

    def work(self, value, seconds=0):
        trace(self)
        if seconds:
            time.sleep(seconds)
        return value

    late = {"bind": True, "acks_late": True, "reject_on_worker_lost": True}
    app.task(work, name="late", **late)
    app.task(work, name="early", bind=True)
    app.task(work, name="hangs", time_limit=1, **late)
    limits = [Concurrency(1, by=["value"]), Concurrency(3, name="all"), Rate(200)]
    app.task(work, name="limited", base=ContractTask, limits=limits, **late)
    app.task(work, name="early and limited", base=ContractTask, limits=limits[1:2], bind=True)
    app.task(work, name="unique", base=ContractTask, unique=Unique(by=["value"]), **late)

    @app.task(name="ordered", base=ContractTask, limits=[Ordered(by=["value"])], max_retries=None, **late)
    def ordered(self, value, seconds=0):
        """One in sixteen asks for a retry."""
        _append(order_file(app.conf.test_folder), self.request.id)
        if self.request.id.startswith("0") and not self.request.retries:
            raise self.retry(countdown=0.2)
        return work(self, value, seconds)

    retried = {"autoretry_for": (psycopg.OperationalError,), "max_retries": None, "default_retry_delay": 0.5}

    @app.task(name="export", bind=True, **retried)
    def export(self, value, seconds=0, done=0):
        """It has early ack, so only a checkpoint brings it back after a crash."""
        trace(self)
        with psycopg.connect(libpq_url(app.conf.broker_url), autocommit=True) as connection:
            for batch in range(done + 1, BATCHES + 1):
                with connection.transaction(), publish_on(connection):
                    connection.execute("INSERT INTO exported VALUES (%s, %s)", [self.request.id, batch])
                    self.checkpoint(done=batch)
                    time.sleep(seconds / BATCHES)
        return value

    @app.task(name="countdown", bind=True)
    def countdown(self, value, seconds=0, left=BATCHES):
        """As the export, with its checkpoints on the package's own connection."""
        trace(self)
        while left:
            time.sleep(seconds / BATCHES)
            self.checkpoint(left=(left := left - 1))
            _append(saved_file(app.conf.test_folder), f"{self.request.id} {left}")
        return value

    @app.task(name="credit", **retried, **late)
    def credit(self, cents, seconds=0):
        trace(self)
        with psycopg.connect(libpq_url(app.conf.broker_url)) as connection:
            connection.execute("INSERT INTO ledger VALUES (%s, %s)", [self.request.id, cents])
            time.sleep(seconds)
            finish_on(connection, cents)
            time.sleep(seconds)
        time.sleep(seconds)
        return cents
