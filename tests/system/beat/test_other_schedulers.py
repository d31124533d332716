"""``schedules import``, from what the real schedulers have stored."""

import json
from datetime import timedelta

import pytest

from celery_workhorse.beat import list_schedules, set_schedule
from tests.support import wait_until
from tests.support.operating import Console
from tests.system.beat import tasks
from tests.system.beat.clock import sent, utc
from tests.system.contracts import releases

pytestmark = pytest.mark.faults

DJANGO = "tests.system.beat.django_app"
DJANGO_SCHEDULER = "--scheduler=django_celery_beat.schedulers:DatabaseScheduler"


def take_over(site, module, *words, code=0):
    done = site.celery(module, "workhorse", "schedules", "import", *words, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def count(site, name):
    return sum(headers["argsrepr"] == f"[{name!r}]" for headers in sent(site))


@pytest.mark.parametrize("old", ["file", "redbeat", "django"])
def test_an_interval_goes_on_from_the_old_schedulers_last_run(site, request, old):
    site.settings.update(beat_schedule=tasks.schedule_of({"a": 2}), timezone="Asia/Tokyo")
    module, arguments, call = tasks.MODULE, [], [old]
    if old == "file":
        arguments, call = [f"--schedule={site.folder}/state"], [old, site.folder / "state"]
    elif old == "redbeat":
        site.settings["redbeat_redis_url"] = request.getfixturevalue("redis_url")
        arguments = ["--scheduler=redbeat.RedBeatScheduler"]
    else:
        module, arguments = DJANGO, [DJANGO_SCHEDULER]
    beat = site.beat(module, *arguments)
    wait_until(lambda: count(site, "a") >= 2)
    beat.stop()
    ((last_sent, before),) = site.query("SELECT max(enqueued_at), count(*) FROM workhorse.message")

    assert take_over(site, module, *call)["in_code"] == ["a"]
    ((imported,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    # Nearer to the last run than to the one before it.
    assert abs(imported - last_sent) < timedelta(seconds=1)
    new = site.beat(module, beat_scheduler=tasks.SCHEDULER)
    wait_until(lambda: count(site, "a") > before)
    new.stop()
    ((tick,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    assert (tick - imported) % timedelta(seconds=2) == timedelta()


DJANGO_ROWS = """
from datetime import datetime, timezone
from tests.support.app import app
from django_celery_beat.models import *

def add(name, task="note", **fields):
    if not fields.keys() & {"crontab", "solar", "clocked"}:
        fields["interval"] = IntervalSchedule.objects.get_or_create(every=2, period="hours")[0]
    PeriodicTask.objects.create(name=name, task=task, **{"args": f'["{name}"]', **fields})

def at(hour, year=2031):
    return datetime(year, 1, 6, hour, 0, 1, tzinfo=timezone.utc)

tokyo = CrontabSchedule.objects.create(minute="0", hour="9,20", timezone="Asia/Tokyo")
add("ran", crontab=tokyo, last_run_at=at(11))
add("missed", crontab=tokyo, last_run_at=at(0), queue="reports", priority=2, expire_seconds=60)
add("interval", last_run_at=at(11), headers='{"own": 1}')
add("disabled", enabled=False)
add("taken")
add("secret", "log_in", args="[]", kwargs='{"user": "ann", "token": "hunter2"}', last_run_at=at(12))
add("unfit", "log_in", args='[1, "hunter2"]')
add("not json", args="[")
add("once", clocked=ClockedSchedule.objects.create(clocked_time=at(1)), one_off=True)
add("sun", solar=SolarSchedule.objects.create(event="sunrise", latitude=1, longitude=1))
add("ends", expires=at(1, 2999))
add("starts", start_time=at(1, 2999))
add("celery.backend_cleanup", "celery.backend_cleanup")
"""


def test_djangos_entries_come_with_their_zones_options_and_last_runs(site, start, step):
    site.settings["workhorse_encryption_keys"] = ["A" * 43]
    site.python(DJANGO, DJANGO_ROWS)
    app = site.app(tasks.MODULE)
    set_schedule("taken", app.tasks["note"].s("by the app"), 86400)
    planned = take_over(site, DJANGO, "django", "--dry-run", code=1)
    assert (site.count("schedule"), site.count("audit"), site.count("contract_policy")) == (1, 0, 0)
    report = take_over(site, DJANGO, "django", code=1)
    assert {**planned, "dry_run": False} == report
    assert (report["stored"], report["paused"], report["kept"]) == (
        *(["disabled", "interval", "missed", "ran", "secret"], ["disabled"], ["taken"]),
    )
    assert [one["name"] for one in report["left"]] == ["ends", "not json", "once", "starts", "sun", "unfit"]
    assert "hunter2" not in str(report) + str(site.query("SELECT body FROM workhorse.schedule"))
    (ran,) = list_schedules(prefix="ran", app=app)
    assert (ran.schedule, ran.timezone, ran.next_tick) == (
        "0 9,20 * * *",
        "Asia/Tokyo",
        utc("2031-01-07 00:00"),
    )

    beat = start()
    ((queue, priority),) = site.query("SELECT queue, priority FROM workhorse.message")
    assert (queue, priority, sent(site)[0]["expires"][:16]) == ("reports", 2, "2031-01-06T12:01")
    assert step(beat, hours=1, seconds=1) == ["interval"]
    assert [sent(site)[1][header] for header in ("own", "periodic_task_name")] == [1, "interval"]
    printed = site.celery(DJANGO, "workhorse", "schedules", "import", "django").stdout
    assert ("Stored 5 schedules" in printed, "  sun: It is a solar schedule" in printed) == (True, True)
    assert step(beat, seconds=1) == []


def test_redbeats_entries_come_with_their_last_runs_and_versions(site, start, step, redis_url):
    from celery.schedules import crontab
    from redbeat import RedBeatSchedulerEntry
    from redbeat.schedulers import get_redis
    from redbeat.schedules import rrule

    settings = {"test_release": 2, "timezone": "Asia/Tokyo"}
    app = site.app(releases.MODULE, redbeat_redis_url=redis_url, redbeat_redis_options={}, **settings)
    assert "has no redbeat_redis_url" in Console(site.app())("schedules", "import", "redbeat", code=2)

    def add(name, schedule, task="echo", args=None, ran=None, **fields):
        entry = RedBeatSchedulerEntry(name, task, schedule, args or [name], app=app, **fields).save()
        if ran:
            entry.next(last_run_at=utc(ran))

    add("ran", crontab(0, 20), ran="2031-01-06 11:00:01")
    add("missed", crontab(0, 20), ran="2031-01-05 11:00:01", options={"queue": "reports"})
    add("old shape", 3600, "signup", ["ann", "a@b", True], ran="2031-01-06 11:30")
    add("stated", 3600, "charge", [3], ran="2031-01-06 11:30", options={"headers": {"contract_version": 1}})
    add("either", 3600, "charge", [3])
    add("disabled", 60, enabled=False)
    add("rule", rrule("DAILY"))
    add("damaged", 60)
    get_redis(app).hset("redbeat:damaged", "definition", "{")
    console = Console(app)
    for _ in range(2):
        report = console.json("schedules", "import", "redbeat", code=1)
    assert report["stored"] == ["disabled", "missed", "old shape", "ran", "stated"]
    assert [one["name"] for one in report["left"]] == ["damaged", "either", "rule"]
    assert "does not say its version" in report["left"][1]["reason"]
    beat = start(module=releases.MODULE, **settings)
    assert site.query("SELECT queue FROM workhorse.message") == [("reports",)]
    step(beat, minutes=30)
    assert [(one["task"], one["contract_version"]) for one in sent(site)[1:]] == [
        ("signup", 1),
        ("charge", 1),
    ]
    get_redis(app).close()


def test_a_source_that_is_not_there_is_named(site, clock):
    console = Console(site.app())
    assert "cannot be read as the file" in console(
        "schedules", "import", "file", site.folder / "none", code=2
    )
    done = site.celery(tasks.MODULE, "workhorse", "schedules", "import", "django")
    assert (done.returncode, "INSTALLED_APPS" in done.stderr) == (2, True)
