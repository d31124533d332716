"""Each run appends its task's id to one file, outside the database under test."""

import os
import time
from pathlib import Path

import psycopg

from celery_workhorse import Concurrency, ContractTask, Rate, Unique, finish_on
from celery_workhorse.worker.attempt import Attempt
from tests.support import libpq_url

MODULE = __name__

# Lines of one length, so that the file's size counts the runs.
LINE_BYTES = 40

# The threads pool has no time limits, and does not consume this.
TIMED_QUEUE = "timed"


def trace_file(folder):
    return Path(folder, "chaos.runs")


def given_file(folder):
    return Path(folder, "chaos.given")


def _append(file, task_id):
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{task_id:{LINE_BYTES - 1}}\n".encode())
    os.close(descriptor)


def register(app):
    def trace(task):
        _append(trace_file(app.conf.test_folder), task.request.id)

    # No signal comes between a process's taking a task and its marking it.
    def start(attempt, start=Attempt.start):
        _append(given_file(app.conf.test_folder), attempt.task_id)
        return start(attempt)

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

    @app.task(
        name="credit",
        autoretry_for=(psycopg.OperationalError,),
        max_retries=None,
        default_retry_delay=0.5,
        **late,
    )
    def credit(self, cents, seconds=0):
        trace(self)
        with psycopg.connect(libpq_url(app.conf.broker_url)) as connection:
            connection.execute("INSERT INTO ledger VALUES (%s, %s)", [self.request.id, cents])
            time.sleep(seconds)
            finish_on(connection, cents)
            time.sleep(seconds)
        time.sleep(seconds)
        return cents
