"""Tasks with ``unique`` and ``limits``. Each writes down when it began and ended."""

import collections
import json
import os
import signal
import time
from pathlib import Path

from celery import signals

from celery_workhorse import (
    Concurrency,
    Contract,
    ContractTask,
    Debounce,
    Operator,
    Ordered,
    Rate,
    Unique,
    Version,
)
from tests.support import wait_until

MODULE = __name__

Run = collections.namedtuple("Run", "task id key label pid began ended")


def runs(site, task=None, key=None):
    """In the order of their starts. ``ended`` is None for one that has not returned or raised."""
    path = site.folder / "flow.runs"
    found = {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        run = Run(*json.loads(line))
        found[run.pid, run.began] = run
    chosen = [run for run in found.values() if task in (None, run.task) and key in (None, run.key)]
    return sorted(chosen, key=lambda run: run.began)


def most_at_once(some, killed_at=None):
    """``killed_at`` gives the end of a run that never wrote its own."""
    changes = sorted(change for run in some for change in [(run.began, 1), (run.ended or killed_at(run), -1)])
    running = most = 0
    for _, change in changes:
        running += change
        most = max(most, running)
    return most


def most_in_window(some, seconds):
    times = [run.began for run in some]
    return max(sum(first <= other < first + seconds for other in times) for first in times)


def labels(site, key):
    return [run.label for run in runs(site, key=key)]


def open_gate(site, name):
    (site.folder / f"{name}.open").touch()


def held_keys(site):
    return site.internal("SELECT count(*) FROM workhorse.unique_key k WHERE workhorse.holds_key(k)")[0][0]


def wait_until_no_slot_is_held(site):
    tables = ("message WHERE task IS NOT NULL", "limit_slot", "limit_use", "limit_backlog", "ordered_call")
    wait_until(lambda: not any(map(site.count, tables)), what="every slot and backlog to be gone")


def register(app):
    folder, conf = Path(app.conf.test_folder), app.conf

    def work(task, key, label, how):
        """``how`` is a number of seconds, "gate:NAME", "fail", "fail until:NAME", "retry", "die" or
        "clean up:NAME", which waits for a signal, and then for that gate.
        """
        run = Run(task.name, task.request.id, key, label, os.getpid(), time.time(), None)
        write(run)
        try:
            if how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            elif how == "fail":
                raise ValueError("on purpose")
            elif str(how).startswith("fail until:"):
                if not (folder / f"{how.removeprefix('fail until:')}.open").exists():
                    raise ValueError("on purpose")
            elif how == "retry":
                if not task.request.retries:
                    raise task.retry(countdown=conf.get("test_countdown", 0.05))
            elif str(how).startswith("clean up:"):
                try:
                    time.sleep(120)
                finally:
                    wait_until((folder / f"{how.removeprefix('clean up:')}.open").exists, 120)
            elif isinstance(how, str):
                wait_until((folder / f"{how.removeprefix('gate:')}.open").exists, 120)
                if (folder / f"{key}.retry").exists():
                    raise task.retry(countdown=3600)
            else:
                time.sleep(how)
        finally:
            write(run._replace(ended=time.time()))
        return label

    def write(run):
        with (folder / "flow.runs").open("a") as file:
            file.write(json.dumps(run) + "\n")

    def define(name, **options):
        @app.task(name=name, base=ContractTask, bind=True, **options)
        def task(self, key=None, label=None, how=0):
            return work(self, key, label, how)

    define("plain")
    define("unique", unique=Unique(by=["key"]))
    define("unique_all", unique=Unique())
    define("until_started", unique=Unique(by=["key"], until="started"))
    define("kept", unique=Unique(by=["key"], seconds=3600))
    define("debounced", unique=Debounce(conf.get("test_debounce", 3600), by=["key"]))
    define("impatient", unique=Debounce(1, by=["key"], max_wait=1.5))
    define("settling", unique=Debounce(0.05, by=["key"]))
    define("one", limits=[Concurrency(1, by=["key"])])
    define("three", limits=[Concurrency(3, by=["key"])])
    define("shared_a", limits=[Concurrency(1, name="shared")])
    define("shared_b", limits=[Concurrency(1, name="shared")])
    define("rated", limits=[Rate(10, per=1, by=["key"])])
    define("hourly", limits=[Rate(2, per=3600, by=["key"])])
    define("both", limits=[Concurrency(1, by=["key"]), Concurrency(2, name="all tenants")])
    define("ordered", limits=[Ordered(by=["key"], name="events")])
    define("ordered_too", limits=[Ordered(by=["key"], name="events"), Concurrency(2, by=["label"])])
    define("skipping", limits=[Ordered(by=["key"], on_failure="skip")])
    define("tagged", tags=["key"])
    define("renamed", previous_names=["original"])
    define("changing", limits=conf.get("test_limits", ()))

    def define_poll(name, unique):
        @app.task(name=name, base=ContractTask, bind=True, unique=unique)
        def poll(self, key, number=0):
            if number < 2:
                self.delay(key, number + 1)
                self.delay(key, "a repeat of the next run")
            return work(self, key, number, 0.15)

    define_poll("poll", Unique(by=["key"]))
    define_poll("poll_kept", Unique(by=["key"], seconds=3600))
    define_poll("poll_started", Unique(by=["key"], until="started"))

    def alert(key):
        for _ in range(3):
            app.tasks["unique"].apply_async([key], queue="alerts")

    class Alerting(ContractTask):
        def on_failure(self, exc, task_id, args, kwargs, einfo):
            alert(f"{args[0]} on_failure")

        def on_success(self, retval, task_id, args, kwargs):
            alert(f"{args[0]} on_success")

    @app.task(name="alerting", base=Alerting, bind=True)
    def alerting(self, key, how=0):
        return work(self, key, None, how)

    @app.task(name="errback")
    def errback(request, exc, traceback):
        alert(f"{request.args[0]} errback")

    def on_revoked(sender, request, **_):
        if sender is app.tasks["alerting"]:
            alert(f"{request.args[0]} task_revoked")

    def on_published(sender, body, **_):
        if sender == "alerting" and app.current_worker_task:
            alert(f"{body[0][0]} after_task_publish")

    # Signals hold their receivers weakly, so these go with the app.
    app.test_receivers = [
        signals.task_revoked.connect(on_revoked),
        signals.after_task_publish.connect(on_published),
    ]

    @app.task(name="pausing", bind=True)
    def pausing(self):
        Operator(app).pause(task=self.name, duration=3600)

    @app.task(name="gather")
    def gather(values):
        return values

    @app.task(name="unique_body", base=ContractTask, unique=Unique(by=[]))
    def unique_body(value=None):
        return value

    def properties(*names):
        return {"type": "object", "properties": {name: {} for name in names}}

    def rename(payload):
        payload["account"] = payload.pop("user")
        return payload

    contract = Contract(
        Version(1, payload=properties("user", "token"), sensitive_payload_keys=["token"]),
        Version(2, payload=properties("account", "token"), migrate=rename),
    )

    @app.task(
        name="secret",
        base=ContractTask,
        bind=True,
        contract=contract,
        unique=conf.get("test_secret_unique", Unique(by=["account", "token"])),
        limits=[Concurrency(1, by=["token"])],
    )
    def secret(self, account, token="none"):
        return work(self, account, token, 0)
