"""Inside ``publish_on``, a checkpoint commits with its batch."""

import pytest

from celery_workhorse import ConfigurationError
from tests.system.broker.tasks import open_gate, runs
from tests.system.faults.helpers import wait_until_empty
from tests.system.long_tasks.tasks import (
    MODULE,
    committed,
    every_pool,
    outcomes,
    start_worker,
    up_to,
    wait_for_progress,
)


@pytest.fixture
def site(site):
    site.query("CREATE TABLE ledger (name text)")
    return site


def test_on_each_driver_an_error_and_a_deploy_roll_back_the_batch_with_its_checkpoint(site):
    drivers = ["psycopg", "psycopg2", "django", "sqlalchemy"]
    worker, export = site.worker(MODULE, "--concurrency=4"), site.app(MODULE).tasks["export_rows"]
    results = {driver: export.delay(driver, driver, fails_at=2) for driver in drivers}
    for driver in drivers:
        wait_for_progress(site, driver, committed)
        assert runs(site, f"{driver}-failed")
    assert worker.stop() == 0
    for driver in drivers:
        open_gate(site, driver)
    site.worker(MODULE, "--pool=solo")

    for driver, result in results.items():
        assert up_to(result.get(timeout=30)) == committed(site, driver)
        assert outcomes(site, result) == ["retried", "interrupted", "succeeded"]


def test_a_checkpoint_that_is_rolled_back_or_left_open_does_not_count(site):
    site.worker(MODULE, "--pool=solo")
    tasks = site.app(MODULE).tasks
    assert tasks["two_counters"].delay().get(timeout=30) == [0, 1]
    with pytest.raises(ConfigurationError, match="so that has been rolled back"):
        tasks["left_open"].delay(saves_again=False).get(timeout=30)
    with pytest.raises(ConfigurationError, match="Commit that first"):
        tasks["left_open"].delay(saves_again=True).get(timeout=30)
    wait_until_empty(site)


@pytest.mark.faults
@every_pool
def test_each_batch_is_written_once_through_kills_deploys_and_restarts_of_the_server(server, own_site, pool):
    site = own_site
    site.query("CREATE TABLE ledger (name text)")
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    result = site.app(MODULE).tasks["export_rows"].delay("rows")
    for fault in ["kill", "stop", "fast", "kill", "immediate", "stop"]:
        worker = start_worker(site, pool, "--concurrency=1")
        wait_for_progress(site, "rows", committed)
        if fault in ("fast", "immediate"):
            server.stop(fault)
            server.start()
            wait_for_progress(site, "rows", committed)
        worker.stop() if fault == "stop" else worker.kill()
    open_gate(site, "rows")
    start_worker(site, pool)

    assert up_to(result.get(timeout=60)) == committed(site, "rows")
    assert site.count("dead_letter") == 0
