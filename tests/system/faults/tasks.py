"""The broker's test tasks, and those for time limits, logins and failovers."""

import os
from pathlib import Path

import celery
import pytest
from celery.exceptions import SoftTimeLimitExceeded

from celery_workhorse import Concurrency, ContractTask
from tests.system.broker import tasks as broker_tasks

MODULE = __name__

SPAWN = pytest.param(
    "spawn", marks=pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery spawns children from 5.7 on")
)

PASSWORD_FILE = "TEST_PASSWORD_FILE"


def read_password():
    return Path(os.environ[PASSWORD_FILE]).read_text()


def register(app):
    broker_tasks.register(app)

    @app.task(name="alone", base=ContractTask, limits=[Concurrency(1)])
    def alone(name):
        return app.tasks["gated"].run(name)

    @app.task(name="note_acked_late", acks_late=True)
    def note_acked_late(name, line):
        return app.tasks["note"].run(name, line)

    @app.task(name="stubborn")
    def stubborn(name):
        while True:
            try:
                app.tasks["gated"].run("never")
            except SoftTimeLimitExceeded as error:
                app.tasks["note"].run(name, type(error).__name__)

    @app.task(name="send_later")
    def send_later(name):
        app.tasks["gated"].run(name)
        app.tasks["note"].delay("sent", "once")
        return name
