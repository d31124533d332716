"""Which releases are compared, and what is said of them."""

import pytest

from celery_workhorse.dashboard import create_app
from celery_workhorse.db import totals
from celery_workhorse.db.database import Database
from celery_workhorse.operations.stats.regressions import regressions
from tests.dashboard.serving import text_of
from tests.support.releases import deploy, ran


@pytest.fixture
def named(site, app):
    database = Database.at(site.url)
    return lambda: [(one.task, one.release, one.previous_release) for one in regressions(database)]


def test_a_rollback_ends_it_and_the_next_release_is_compared_with_the_one_that_it_replaces(site, named):
    stop = deploy(site, "9")
    ran(site, "9", ago=range(10, 15))
    stop()
    stop = deploy(site, "10")
    ran(site, "10", ago=range(7, 10), failed=20)
    assert named() == [("charge", "10", "9")]

    stop()
    stop = deploy(site, "9")
    ran(site, "9", ago=range(4, 7))
    assert named() == []

    stop()
    deploy(site, "11")
    ran(site, "11", ago=range(3), failed=20)
    assert named() == [("charge", "11", "9")]


def test_a_new_worker_does_not_make_its_release_the_newest(site, named):
    for release in ("a", "b", "a"):
        deploy(site, release)
    ran(site, "a", failed=50)
    ran(site, "b")
    ran(site, "a", task="other")
    ran(site, "b", task="other", failed=50)
    assert named() == [("other", "b", "a")]


def test_workers_with_no_release_other_apps_and_other_queues_are_not_compared(site, named):
    for release in (None, "shop 1", "shop 2", "reports 1"):
        deploy(site, release)
    ran(site, "shop 1", ago=[5])
    ran(site, "shop 2", ago=[2], failed=50)
    ran(site, None, task="report")
    ran(site, "reports 1", task="report", failed=50)
    ran(site, "shop 1", task="export")
    ran(site, "shop 2", task="export", queue="large", seconds=60)
    assert named() == [("charge", "shop 2", "shop 1")]


def test_a_rare_task_is_compared_over_days_however_far_they_are_rolled_up(site, named):
    deploy(site, "a")()
    deploy(site, "b")
    ran(site, "a", ago=range(7 * 60, 6 * 1440, 60), succeeded=1)
    ran(site, "b", ago=[300, 360], succeeded=0, failed=1)
    assert named() == []
    ran(site, "b", ago=[120, 180, 240], succeeded=0, failed=1)
    assert named() == [("charge", "b", "a")]
    site.internal("SELECT workhorse.count_attempts()")
    while totals.tidy(Database.at(site.url)):
        pass
    assert named() == [("charge", "b", "a")]


def test_doctor_the_overview_and_a_gauge_give_it_as_text(site, console):
    odd = '<b>"2"</b>; rm'
    deploy(site, "1")
    deploy(site, odd)
    ran(site, "1", failed=2, succeeded=198)
    ran(site, odd, failed=50, succeeded=150, seconds=3)
    found = console.json("doctor", code=1)["findings"]
    failures, times = (one for one in found if one["check"] == "regression")
    assert failures["trouble"] == (
        f"The failure rate of charge in the queue 'celery' is 25.0% under release {odd} (200 attempts), "
        "against 1.0% under release 1 (200)."
    )
    assert f"dead redrive --task=charge '--release={odd}'" in failures["cure"]
    assert "p50 run time of charge in the queue 'celery' is 3.0s" in times["trouble"]
    assert "against 213ms" in times["trouble"]

    client = create_app(site.url, password=None).test_client()
    overview, stats = client.get("/").text, client.get("/stats?by=release").text
    assert "is 25.0% under release" in overview
    assert "200 50 0 25.0%" in text_of(stats)
    assert odd not in overview + stats
    assert client.get("/metrics").text.count('\nworkhorse_regression{figure="') == 2
