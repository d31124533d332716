"""The workers and totals of an app's releases, for tests of what is read from them."""

import uuid

from celery_workhorse.db import leases
from celery_workhorse.db.database import Database


def deploy(site, release):
    """Returns what stops it."""
    database, holder = Database.at(site.url), str(uuid.uuid4())
    leases.register(database, holder, "pretended", [], None, 3600, release=release)
    return lambda: leases.unregister(database, holder, wake=False)


def ran(site, release, *, ago=(0,), failed=0, succeeded=100, seconds=0.2, task="charge", queue="celery"):
    """So many attempts in each of these minutes."""
    site.query(
        "INSERT INTO workhorse.uncounted_attempt "
        "(finished_at, run_seconds, task, contract_version, queue, outcome, release) "
        "SELECT now() - ago * interval '1 minute', %s, %s, '', %s, "
        "CASE WHEN n <= %s THEN 'failed' ELSE 'succeeded' END, %s "
        "FROM unnest(%s::integer[]) ago, generate_series(1, %s) n",
        *(seconds, task, queue, failed, release, list(ago), failed + succeeded),
    )


def pretend_regression(site):
    for release, failed in (("a", 0), ("b", 50)):
        deploy(site, release)
        ran(site, release, failed=failed, ago=[2])
