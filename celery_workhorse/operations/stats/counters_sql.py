"""What each host has done and is doing, for Prometheus."""

from decimal import Decimal
from typing import NamedTuple

from celery_workhorse.db.database import Database
from celery_workhorse.operations.statements import read

# Each worker renews its rows in `retention` at every round of housekeeping.
_SEEN = """
SELECT workhorse.host_of(hostname) AS hostname FROM workhorse.retention WHERE seen_at > now() - interval '{}'
UNION
SELECT workhorse.host_of(hostname) FROM workhorse.consumer WHERE tasks IS NOT NULL AND expires_at > now()
"""

# One statement, so that an attempt which is counted meanwhile is seen exactly once.
# A host that has gone is left out as a whole, because containers bring a new name at each start.
_COUNTERS = f"""
WITH counter AS NOT MATERIALIZED (
    SELECT * FROM workhorse.attempt_counter
    UNION ALL
    SELECT hostname, task, queue, outcome, error_type, n, run_seconds, wait_seconds,
        CASE WHEN run_bucket IS NULL THEN '{{}}' ELSE array_fill(0::bigint, ARRAY[run_bucket]) || n END,
        CASE WHEN wait_bucket IS NULL THEN '{{}}' ELSE array_fill(0::bigint, ARRAY[wait_bucket]) || n END,
        last_finished_at
    FROM workhorse.uncounted_by_host()
)
SELECT task, hostname, queue, outcome, error_type, attempts, run_seconds, wait_seconds,
    run_histogram, wait_histogram
FROM counter WHERE hostname = '' OR hostname IN (
    {_SEEN.format("1 hour")}
    UNION
    SELECT hostname FROM workhorse.attempt_counter WHERE last_finished_at > now() - interval '1 hour')
"""

# celery-exporter reports a host as down for ten minutes, and the alerts that were written for it expect that.
_HOSTS = f"""
SELECT seen.hostname, count(c.id) > 0, coalesce(sum((
    SELECT count(m.started_at) FROM workhorse.message m WHERE m.consumer = c.id)), 0)::bigint
FROM ({_SEEN.format("10 minutes")}) seen LEFT JOIN workhorse.consumer c
    ON workhorse.host_of(c.hostname) = seen.hostname AND c.tasks IS NOT NULL AND c.expires_at > now()
GROUP BY 1 ORDER BY 1
"""


class Counter(NamedTuple):
    """Several can have the same key. A histogram may lack its empty last buckets."""

    task: str
    hostname: str
    queue: str
    outcome: str
    error_type: str
    attempts: int
    run_seconds: Decimal
    wait_seconds: Decimal
    run_histogram: list[int]
    wait_histogram: list[int]


class Host(NamedTuple):
    hostname: str
    is_up: bool
    running: int


def counters(database: Database) -> list[Counter]:
    return [Counter._make(row) for row in read(database, _COUNTERS)]


def hosts(database: Database) -> list[Host]:
    return [Host._make(row) for row in read(database, _HOSTS)]
