"""Containers bring a new worker name at each start, and deploys a new release."""

import pytest

from celery_workhorse.dashboard import create_app
from celery_workhorse.db import housekeeping, leases, totals
from celery_workhorse.db.database import Database

# One after another through the last day. Each has run 20 tasks.
COME_AND_GO = """
WITH worker AS (
    SELECT 'pod-' || n AS host, now() - n::float8 / %s * interval '23 hours' AS at
    FROM generate_series(1, %s) n
), wishes AS (
    INSERT INTO workhorse.retention SELECT 'q', 'celery@' || host, 14, 3, 1000, at FROM worker
)
INSERT INTO workhorse.attempt_counter
SELECT host, 'task' || task, 'q', 'succeeded', '', 1, 0, 0, '{}', '{}', at
FROM worker, generate_series(1, 20) task
"""


@pytest.fixture
def database(site):
    database = Database.at(site.url)
    database.check()
    return database


def tidy(database):
    while housekeeping.prune_history(database) | totals.tidy(database):
        pass


def buffers_of_a_prune(site, names):
    site.query("TRUNCATE workhorse.retention, workhorse.attempt_counter")
    site.query(COME_AND_GO, names, names)
    (((plan,),),) = site.internal(
        "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT workhorse.prune_history(1000)"
    )
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


def test_a_prune_grows_no_faster_than_the_names(site, database):
    few, many = buffers_of_a_prune(site, 250), buffers_of_a_prune(site, 2500)
    assert many < 10 * few
    assert many < 5 * 2500


def test_only_the_last_hours_names_stay_and_every_wish(site, database):
    site.query(COME_AND_GO, 460, 460)
    site.query("UPDATE workhorse.retention SET dead_letter_days = 90 WHERE hostname = 'celery@pod-400'")
    # It has run nothing for a long time, but is still there.
    site.query(
        "UPDATE workhorse.attempt_counter SET last_finished_at = '2000-01-01' WHERE hostname = 'pod-1'"
    )
    client = create_app(site.url, password=None).test_client()
    tidy(database)

    assert site.query("SELECT count(*), max(dead_letter_days) FROM workhorse.retention") == [(60, 90)]
    assert site.count("attempt_counter") == 59 * 20
    metrics = client.get("/metrics", headers={"Host": "localhost"}).text
    assert metrics.count("\ncelery_task_succeeded_total{") == 19 * 20


def test_a_release_is_forgotten_with_its_totals_unless_it_still_runs(site, database):
    for number, name in enumerate(("gone", "steady", "recent")):
        holder = f"{number:032}"
        leases.register(database, holder, "worker", ["q"], {}, 3600, release=name)
        if name != "steady":
            leases.unregister(database, holder, wake=False)
    site.query("UPDATE workhorse.app_release SET seen_at = '2000-01-01' WHERE release <> 'recent'")
    tidy(database)
    assert site.query("SELECT release FROM workhorse.app_release ORDER BY 1") == [("recent",), ("steady",)]
