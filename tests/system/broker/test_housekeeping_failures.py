"""Housekeeping on servers that are not as it expects."""

import pytest

from celery_workhorse import Concurrency, Rate, Unique, contract_task
from celery_workhorse.dashboard import create_app
from celery_workhorse.db import housekeeping
from tests.support import wait_until
from tests.support.operating import url_only

REFUSE = """
CREATE FUNCTION public.refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''not today''; END';
CREATE TRIGGER refuse BEFORE DELETE ON workhorse.revocation EXECUTE FUNCTION public.refuse()
"""

# As on a server in FIPS mode. It changes only this database's catalog.
BREAK_MD5 = """
CREATE OR REPLACE FUNCTION pg_catalog.md5({}) RETURNS text LANGUAGE plpgsql IMMUTABLE AS
    'BEGIN RAISE ''could not compute MD5 hash: unsupported''; END'
"""


def register(app):
    housekeeping._ROUND_SECONDS = app.conf.get("test_round_seconds", housekeeping._ROUND_SECONDS)

    @contract_task(app, name="limited", limits=[Concurrency(1), Rate(100, per=1)], unique=Unique())
    def limited(number):
        return 1 / number


def start_worker(site):
    return site.worker(__name__, "--concurrency=1", test_round_seconds=0.2)


def failing(site):
    client = create_app(site.url, password=None).test_client()
    text = client.get("/metrics", headers={"Host": "localhost"}).text
    assert "workhorse_workers 1.0" in text
    return [line for line in text.splitlines() if line.startswith("workhorse_housekeeping_failing")]


def test_doctor_and_a_metric_name_a_failing_job_and_the_others_go_on(site):
    worker = start_worker(site)
    site.query(REFUSE)
    assert wait_until(lambda: failing(site)) == [
        'workhorse_housekeeping_failing{error="not today",name="prune_queues"} 1.0'
    ]
    assert f"prune_queues fails on {worker.hostname}: not today" in url_only(site)("doctor", code=1)

    assert site.app(__name__).tasks["limited"].delay(1).get(timeout=20) == 1
    assert site.query("UPDATE workhorse.attempt SET finished_at = '2000-01-01' RETURNING 1")
    wait_until(lambda: site.count("attempt_total") and not site.count("attempt"))

    site.query("DROP TRIGGER refuse ON workhorse.revocation")
    wait_until(lambda: not failing(site))


@pytest.mark.parametrize(
    "change",
    ["CREATE PUBLICATION everything FOR ALL TABLES", ";".join(map(BREAK_MD5.format, ("text", "bytea")))],
    ids=["publication", "md5"],
)
def test_limits_and_housekeeping_work_with_change_capture_and_without_md5(site, change):
    site.query(change)
    worker, limited = start_worker(site), site.app(__name__).tasks["limited"]
    results = [limited.delay(number) for number in range(4)]
    assert [result.get(timeout=20, propagate=False) for result in results][1:] == [1, 1 / 2, 1 / 3]
    wait_until(lambda: site.query("SELECT sum(attempts) FROM workhorse.attempt_total") == [(4,)])

    site.query(
        "UPDATE workhorse.attempt SET finished_at = '2000-01-01'; "
        "UPDATE workhorse.result SET expires_at = now(); "
        "UPDATE workhorse.dead_letter SET died_at = '2000-01-01'; "
        "UPDATE workhorse.attempt_total SET minute = minute - interval '40 days'; "
        "UPDATE workhorse.attempt_counter SET hostname = 'gone', last_finished_at = '2000-01-01'"
    )
    tables = ("attempt", "result", "dead_letter", "attempt_total", "attempt_counter", "limit_slot")
    wait_until(lambda: not any(map(site.count, tables)))
    assert (worker.alive, failing(site), "Housekeeping" in worker.log) == (True, [], False)
