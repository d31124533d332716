"""Schedules that were written for an older version."""

import json

import pytest
from celery.beat import ScheduleEntry, Scheduler, SchedulingError

from celery_workhorse import sync_contracts
from tests.support import wait_until
from tests.system.contracts.journal import noted
from tests.system.contracts.releases import MODULE


def test_django_celery_beat_migrates_what_it_can_tell_and_refuses_the_rest(site):
    site.settings["test_release"] = 2
    beat = site.beat(
        "tests.system.contracts.django_beat",
        "--scheduler=django_celery_beat.schedulers:DatabaseScheduler",
        "--max-interval=1",
        test_stored_schedules={
            "ambiguous": ("charge", [1], {}),
            "stamped": ("charge", [2], {"contract_version": 1}),
            "fits only the old": ("signup", ["ann", "a@x", True], {}),
            "fits only the new": ("signup", ["bob", "b@x", "shop", True], {}),
            "fits none": ("signup", ["cy"], {}),
        },
        beat_schedule={
            "in code": {"task": "charge", "schedule": 1, "args": [3]},
            "in code, old": {
                "task": "charge",
                "schedule": 1,
                "args": [4],
                "options": {"contract_version": 1},
            },
        },
    )

    # No schedule sends this task, so only the sync at beat's start can have stored it.
    beat.wait_for_log("Sending due task")
    assert site.count("contract_version WHERE task = 'alarm'") == 2
    site.worker(MODULE, "--pool=solo")
    beat.wait_for_log("the schedule 'ambiguous' does not say its version")
    beat.wait_for_log("Couldn't apply scheduled task fits none: The payload of signup")
    assert '{"contract_version": 1}' in beat.log
    after_refusal = len(noted(site, "charge"))
    wait_until(lambda: set(noted(site, "charge")[after_refusal:]) == {200, 3, 400})
    wait_until(
        lambda: (
            {(c["user"], c["site"]) for c in noted(site, "signup")} == {("ann@2", "main"), ("bob", "shop")}
        )
    )


@pytest.mark.faults
def test_our_scheduler_sends_each_entry_in_its_version_and_the_worker_migrates_it(site):
    site.settings["test_release"] = 2
    site.worker(MODULE, "--pool=solo")
    entry = {"task": "charge", "schedule": 0.5}
    schedule = {
        "last": {**entry, "args": [3]},
        "old": {**entry, "args": [4], "options": {"contract_version": 1}},
    }
    site.beat(MODULE, "--scheduler=celery_workhorse.beat:Scheduler", beat_schedule=schedule)
    wait_until(lambda: len(noted(site, "charge")) >= 4)
    assert set(noted(site, "charge")) == {3, 400}


@pytest.mark.parametrize("has_code", [True, False])
def test_a_stored_schedule_that_fits_several_versions_fires_only_if_they_mean_the_same(site, has_code):
    def fire(oldest):
        coded = site.app(MODULE, test_release=3, test_oldest=oldest)
        sync_contracts(coded)
        app = coded if has_code else site.app()
        entry = ScheduleEntry("rent", "charge", schedule=60, args=[5], app=app)
        Scheduler(app, lazy=True).apply_async(entry, advance=False)

    fire(oldest=2)
    with pytest.raises(SchedulingError, match=r"fits \[1, 2, 3\]"):
        fire(oldest=1)
    ((envelope,),) = site.query("SELECT envelope FROM workhorse.message")
    assert json.loads(envelope)["headers"]["contract_version"] == 2
