"""The tasks of the broker's whole-system tests. They leave traces in the folder named by a setting."""

import asyncio
import ctypes
import os
import signal
import time
from pathlib import Path

from celery.exceptions import Ignore, Reject

from tests.support import wait_until

MODULE = __name__


def runs(site, name):
    """One line for each time that a task began under this name."""
    path = site.folder / f"{name}.runs"
    return path.read_text().splitlines() if path.exists() else []


def open_gate(site, name):
    (site.folder / f"{name}.open").touch()


def register(app):
    folder = Path(app.conf.test_folder)

    def trace(name, line=None):
        with (folder / f"{name}.runs").open("a") as file:
            file.write(f"{os.getpid() if line is None else line}\n")

    @app.task(name="echo")
    def echo(value=None):
        return value

    @app.task(name="add")
    def add(a, b):
        return a + b

    @app.task(name="total")
    def total(values):
        return sum(values)

    @app.task(name="note")
    def note(name, line=None):
        trace(name, line)
        return line

    @app.task(name="gated")
    def gated(name):
        trace(name)
        wait_until((folder / f"{name}.open").exists, 120)
        return name

    @app.task(name="gated_by_run")
    def gated_by_run(name):
        """Its first run waits for the gate ``name1``, its second for ``name2``."""
        earlier = folder / f"{name}.runs"
        number = earlier.read_text().count("\n") + 1 if earlier.exists() else 1
        trace(name)
        wait_until((folder / f"{name}{number}.open").exists, 120)

    @app.task(name="block")
    def block(name, seconds):
        """Sleeps in C, where neither gevent nor eventlet can switch."""
        trace(name)
        while seconds := ctypes.CDLL(None).sleep(seconds):
            pass

    @app.task(name="nap")
    def nap(name, seconds):
        trace(name)
        time.sleep(seconds)
        return name

    @app.task(name="fail")
    def fail(*_):
        raise ValueError("as asked")

    @app.task(name="abort")
    def abort(kind):
        raise {"exit": SystemExit, "interrupt": KeyboardInterrupt, "cancel": asyncio.CancelledError}[kind](3)

    @app.task(name="flaky", bind=True, max_retries=2)
    def flaky(self, failures):
        if self.request.retries < failures:
            raise self.retry(exc=ValueError("not yet"), countdown=0.05)
        return self.request.retries

    @app.task(name="reject", bind=True)
    def reject(self, requeue):
        if self.request.delivery_info["redelivered"]:
            return "came again"
        raise Reject("no", requeue=requeue)

    @app.task(name="ignore")
    def ignore(name):
        trace(name)
        raise Ignore

    @app.task(name="die")
    def die(name):
        trace(name)
        os.kill(os.getpid(), signal.SIGKILL)

    @app.task(name="kill_worker")
    def kill_worker(name):
        trace(name)
        os.killpg(0, signal.SIGKILL)

    @app.task(name="kill_worker_acked_early", acks_late=False)
    def kill_worker_acked_early(name, after_seconds):
        trace(name)
        time.sleep(after_seconds)
        os.killpg(0, signal.SIGKILL)

    @app.task(name="progress", bind=True)
    def progress(self, name):
        for step in range(3):
            self.update_state(state="PROGRESS", meta={"step": step})
            wait_until((folder / f"{name}{step}.open").exists)
        return "done"

    @app.task(name="unserializable")
    def unserializable():
        return object()

    @app.task(name="limited", rate_limit="10/s")
    def limited():
        return time.monotonic()

    @app.task(name="errback")
    def errback(request, exc, traceback, name="errback"):
        trace(name, type(exc).__name__)
