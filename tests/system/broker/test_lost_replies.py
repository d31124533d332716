import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_workhorse.db import housekeeping
from celery_workhorse.db.database import Database
from tests.support import wait_until
from tests.system.broker.tasks import MODULE, runs
from tests.system.faults.helpers import wait_until_empty
from tests.system.faults.servers import Proxy

# Holds a publish on the server until the way back has been cut.
HOLD = """
CREATE FUNCTION public.hold() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN PERFORM pg_advisory_xact_lock(15); RETURN NULL; END';
CREATE TRIGGER hold AFTER INSERT ON workhorse.message FOR EACH ROW WHEN (NEW.task = 'note')
    EXECUTE FUNCTION public.hold()
"""


@pytest.mark.parametrize("history", [pytest.param("full", marks=pytest.mark.faults), "off"])
def test_a_task_that_has_run_is_not_sent_again_when_its_publish_is_retried(postgres, site, history):
    site.worker(MODULE, "--pool=solo", workhorse_history=history)
    database = Database.at(site.url)
    with contextlib.closing(Proxy(postgres)) as proxy, ThreadPoolExecutor(1) as caller:
        url = proxy.url(site.query("SELECT current_database()")[0][0])
        app = site.app(MODULE, broker_url=url, broker_transport_options={"lease_seconds": 2})
        site.query(HOLD)
        with database.transaction() as holder:
            holder.run("SELECT FROM pg_advisory_xact_lock(15)")
            sending = caller.submit(app.tasks["note"].delay, "once")
            wait_until(lambda: site.query("SELECT FROM pg_locks WHERE objid = 15 AND NOT granted"))
            proxy.fall_silent()
            proxy.resume()
        wait_until(lambda: runs(site, "once"))
        wait_until_empty(site)
        assert not sending.done()
        sending.result(60)
    wait_until_empty(site)
    assert len(runs(site, "once")) == 1

    housekeeping.prune_ended_tasks(database)
    assert site.count("ended_task") == (history == "off")
    site.query("UPDATE workhorse.ended_task SET finished_at = now() - interval '2 hours'")
    housekeeping.prune_ended_tasks(database)
    assert site.count("ended_task") == 0
