"""The schema is upgraded while the last release's workers and a producer are under load."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_workhorse.db import schema
from celery_workhorse.embedded import binaries
from tests.support import libpq_url, wait_until
from tests.upgrade import workload
from tests.upgrade.deployment import assert_untroubled
from tests.upgrade.tasks import MODULE

pytestmark = pytest.mark.upgrade


def by_a_new_worker(both):
    both.new.start_worker()


def by_the_command(both):
    both.new.call(workload.commands, "migrate")


def by_the_printed_sql(both):
    line = f"migrate --sql --after {both.schema_version()}"
    script = both.folder / "upgrade.sql"
    script.write_text(both.new.call(workload.commands, line)[line])
    # As a DBA would: psql sends it one statement at a time.
    psql = [binaries.find() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", "--file", script]
    subprocess.run([*psql, libpq_url(both.new.url)], check=True)


@pytest.mark.parametrize("upgrade", [by_a_new_worker, by_the_command, by_the_printed_sql])
def test_old_workers_under_load_carry_on_through_the_upgrade(release, both, upgrade):
    # Either has a slot left if it gets both long tasks.
    workers = [
        both.old.worker(MODULE, f"--pool={pool}", "--concurrency=3") for pool in ("prefork", "threads")
    ]
    # These began on the old schema, and end on the new one.
    both.old.call(workload.send, ["gated_early", ["long early"], {}])
    body_id = both.old.call(workload.send_gated_chord, "long", "celery", "celery")
    long_runs = ["long early", "long member", "long gated", "long body"]
    both.wait_for_runs(long_runs[:3])

    def wait_for_old_runs(count):
        def old_runs():
            return sum(releases == ["old"] for releases in both.runs().values())

        goal = old_runs() + count
        wait_until(lambda: producer.done() or old_runs() >= goal, 60, what="the old workers' progress")
        assert not producer.done(), producer.exception()

    with ThreadPoolExecutor(1) as threads:
        producer = threads.submit(both.old.call, workload.send_until_stopped)
        try:
            wait_for_old_runs(60)
            assert both.schema_version() == len(release.schema_migrations)
            upgrade(both)
            # A worker builds the indexes in the background.
            applied = len(schema.migrations())
            wait_until(lambda: both.count("schema_migration") == applied, what="every schema migration")
            both.open_gate("long early", "long gated")
            wait_for_old_runs(120)
        finally:
            (both.folder / "stop").touch()
    keys = [*producer.result(), *long_runs]

    assert both.old.call(workload.outcomes, [body_id]) == {body_id: [long_runs[1:3], "long body"]}
    both.wait_for_runs(keys)
    both.wait_for_tasks(0)
    for worker in workers:
        assert_untroubled(worker)
    assert {key: len(releases) for key, releases in both.runs().items()} == dict.fromkeys(keys, 1)
    assert both.count("dead_letters_view") == 0
