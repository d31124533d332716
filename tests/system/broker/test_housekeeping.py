import os

from celery_workhorse.db import housekeeping
from celery_workhorse.db.housekeeping_failures import FailureLog
from tests.support import wait_until
from tests.support.operating import pretend_worker

SCRIPT = """
import threading
from celery import signals
from celery.contrib.testing.worker import start_worker
from tests.support import wait_until
from tests.support.app import app

def housekeepers():
    return [thread for thread in threading.enumerate() if thread.name == "workhorse-housekeeper"]

with start_worker(app, perform_ping_check=False) as worker:
    # Celery's worker for tests leaves this signal out.
    signals.worker_ready.send(sender=worker.consumer)
    assert housekeepers()
    wait_until(lambda: not app.backend.database.run("SELECT 1 FROM workhorse.result"))
    signals.worker_shutdown.send(sender=worker)
    wait_until(lambda: not housekeepers())
"""


def test_a_worker_prunes_from_its_start_until_its_shutdown(site):
    site.app().backend.mark_as_done("old", 1)
    site.query("UPDATE workhorse.result SET expires_at = now()")
    assert site.count("result") == 1
    site.python(None, SCRIPT)
    assert site.count("result") == 0


def test_the_two_newest_live_workers_do_the_jobs_that_are_for_the_whole_database(site):
    database = site.app().backend.database
    database.check()
    names = ["ann", "bob", "cy", "di"]
    for name in names:
        pretend_worker(site, name, ["celery"], {})
    site.query("UPDATE workhorse.consumer SET pid = %s", os.getpid())

    def on_duty():
        return [name for name in names if housekeeping.is_on_duty(database, name)]

    assert on_duty() == ["cy", "di"]
    site.query("UPDATE workhorse.consumer SET expires_at = now() WHERE hostname = 'cy'")
    site.query("DELETE FROM workhorse.consumer WHERE hostname = 'di'")
    assert on_duty()[:2] == ["ann", "bob"]


def test_a_worker_that_is_not_on_duty_does_only_its_own_jobs(site, monkeypatch):
    monkeypatch.setattr(housekeeping, "_ROUND_SECONDS", 0.01)
    done, answers = [], iter([False, True])
    housekeeper = housekeeping.Housekeeper(
        FailureLog(site.app().backend.database, "ann"),
        {"own": lambda: done.append("own")},
        {"shared": lambda: done.append("shared")},
        lambda: next(answers, False),
    )
    housekeeper.start()
    wait_until(lambda: len(done) > 4)
    housekeeper.stop()
    assert done[:5] == ["own", "own", "shared", "own", "own"]
