"""Tasks that note each run in a file, and the points at which a test can kill an import."""

import itertools
import os
import pkgutil
import signal
import time
from pathlib import Path

from celery_workhorse import Contract, ContractTask, Version

MODULE = __name__


def runs(site):
    """The label of each run, in order."""
    journal = site.folder / "runs"
    return journal.read_text().split() if journal.exists() else []


def kill_at(owner, method, when, count):
    """This process dies just before or after that call of the method."""
    owner, calls = pkgutil.resolve_name(f"celery_workhorse.{owner}"), itertools.count(1)
    original = getattr(owner, method)

    def dying(*args, **kwargs):
        is_the_one = next(calls) == count
        if is_the_one and when == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        result = original(*args, **kwargs)
        if is_the_one:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, method, dying)


def register(app):
    if point := app.conf.get("test_kill_at"):
        kill_at(*point)

    def note(label):
        with Path(app.conf.test_folder, "runs").open("a") as journal:
            journal.write(f"{label}\n")

    @app.task(name="mark")
    def mark(label):
        note(label)
        return label

    @app.task(name="add")
    def add(a, b):
        return a + b

    @app.task(name="total")
    def total(numbers, label="total"):
        note(label)
        return sum(numbers)

    @app.task(name="secret", base=ContractTask, contract=Contract(Version(1, sensitive_payload_keys=["pin"])))
    def secret(pin):
        return pin[::-1]

    @app.task(name="again", bind=True)
    def again(self, label, countdown=0):
        if not self.request.retries:
            raise self.retry(countdown=countdown)
        return mark(label)

    @app.task(name="hold", acks_late=True)
    def hold(label):
        note(label)
        while not Path(app.conf.test_folder, "release").exists():
            time.sleep(0.05)

    @app.task(name="poll", bind=True, max_retries=None)
    def poll(self):
        if not Path(app.conf.test_folder, "release").exists():
            raise self.retry(countdown=1)
        return 1
