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
