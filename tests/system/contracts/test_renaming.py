"""The task option ``previous_names``."""

import pytest
from celery import Celery, chord
from celery.beat import ScheduleEntry, Scheduler

from celery_workhorse import ContractDefinitionError, ContractTask
from tests.support import wait_until
from tests.support.operating import Console
from tests.system.contracts.journal import noted
from tests.system.contracts.renamed_app import MODULE


def test_all_that_was_sent_under_the_old_name_runs_as_the_new_task(anywhere):
    old = anywhere.app(MODULE, test_release=1)
    charge, refund, echo, alarm = (old.tasks[f"old.{name}"] for name in ("charge", "refund", "echo", "alarm"))
    expected = [
        (charge.delay(1), 100),
        (charge.delay(7), 700),
        (refund.delay(2), 200),
        (echo.delay("plain"), "plain"),
        (anywhere.app(task_protocol=1).send_task("old.echo", ["first protocol"]), "first protocol"),
        ((echo.s(3) | charge.s() | echo.s()).delay(), 300),
        ((echo.s(4) | refund.s()).delay(), 400),
        (chord([charge.s(5), echo.s(6)], echo.s()).delay(), [500, 6]),
        (charge.map([8, 9]).delay(), [800, 900]),
    ]
    old.tasks["fail"].apply_async(link_error=alarm.s())
    new = anywhere.app(MODULE, test_release=2)
    assert Console(new).json("contracts", "check")["problems"] == []

    worker = anywhere.worker(MODULE, test_release=2)
    assert [result.get(timeout=30) for result, _ in expected] == [value for _, value in expected]
    wait_until(lambda: noted(anywhere, "alarm") == ["ValueError"])
    assert f"Task new.charge[{expected[0][0].id}] succeeded" in worker.wait_for_log("succeeded", 5)


def test_beat_sends_a_schedule_of_the_old_name_and_keeps_it(site):
    app = site.app(MODULE, test_release=2)
    scheduler = Scheduler(app, lazy=True)
    options = {"headers": {"contract_version": 1}}
    scheduler.apply_async(
        ScheduleEntry("rent", "old.charge", schedule=60, args=[5], options=options, app=app)
    )
    assert site.query("SELECT task, contract_version FROM workhorse.message") == [("new.charge", "1")]
    assert (scheduler.schedule["rent"].task, scheduler.schedule["rent"].total_run_count) == ("old.charge", 1)


def test_the_lock_file_follows_a_rename(site):
    def check(release, *options, code=0):
        console = Console(site.app(MODULE, test_release=release))
        return console.json("contracts", "check", "--lock", site.folder / "lock", *options, code=code)

    check(1, "--update")
    assert {problem["kind"] for problem in check(2, code=1)["problems"]} == {"unlocked"}
    check(2, "--update")
    assert check(2)["problems"] == []


def test_names_that_cannot_work_are_refused():
    def job(): ...

    app = Celery(set_as_current=False)
    app.finalize()
    with pytest.raises(ContractDefinitionError, match="must be a list of task names, not 'old'"):
        app.task(name="new", base=ContractTask, previous_names="old", shared=False)(job)

    app = Celery(set_as_current=False)
    app.task(name="old", shared=False)(job)
    app.task(name="new", base=ContractTask, previous_names=["old"], shared=False)(job)
    assert "a task still has that name" in Console(app)("contracts", "check", code=1)
