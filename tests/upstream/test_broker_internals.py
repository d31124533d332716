"""These fail if Celery moves something that the broker's adapters reach into."""

import inspect
import subprocess
import sys

from billiard.pool import ApplyResult
from celery.concurrency.asynpool import AsynPool, ResultHandler
from celery.worker.request import Request


def test_the_url_alone_is_enough_and_costs_other_apps_nothing():
    script = """
import sys, celery, kombu.serialization
assert "psycopg" not in sys.modules
app = celery.Celery(broker="workhorse://", backend="workhorse://")
print(app.connection().transport.driver_type, type(app.backend).__module__)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["workhorse", "celery_workhorse.plugin"]


def test_no_banner_report_or_inspection_shows_the_password(site):
    url = site.url + "&password=canary"
    site.settings.update(broker_url=url, result_backend=url)
    worker = site.worker(None, "--pool=solo", "--loglevel=DEBUG")
    inspector = site.app().control.inspect([worker.hostname], timeout=20)
    shown = [inspector.stats(), inspector.conf(), inspector.report(), site.app().bugreport(), worker.log]
    for text in map(str, shown):
        assert "password=**" in text
        assert "canary" not in text


def test_the_process_pool_still_tells_which_tasks_a_child_has():
    pool = inspect.getsource(AsynPool)
    for name in ("job._write_to", "self._fileno_to_outq", "self._cache", "self.handle_result_event"):
        assert name in pool
    assert "self._accepted" in inspect.getsource(ApplyResult)
    assert hasattr(ResultHandler, "register_with_event_loop")


def test_a_request_still_tells_whether_it_was_revoked_or_cancelled():
    assert Request._already_revoked is Request._already_cancelled is False
