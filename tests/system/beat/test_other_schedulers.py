"""What docs/beat.md says of other schedulers, tried with its own code."""

import re
from datetime import timedelta

import pytest

from tests.support import wait_until
from tests.support.site import ROOT
from tests.system.beat import tasks
from tests.system.beat.clock import sent

pytestmark = pytest.mark.faults

DJANGO = "tests.system.beat.django_app"
DJANGO_SCHEDULER = "--scheduler=django_celery_beat.schedulers:DatabaseScheduler"


def manuals_file(name):
    return re.search(rf"(?ms)^# {name}\n(.*?)^```", (ROOT / "docs/beat.md").read_text())[1]


def count(site, name):
    return sum(headers["argsrepr"] == f"[{name!r}]" for headers in sent(site))


@pytest.mark.parametrize("old", ["file", "redbeat", "django"])
def test_an_interval_goes_on_from_the_old_schedulers_last_run(site, request, old):
    site.settings.update(beat_schedule=tasks.schedule_of({"a": 2}), timezone="Asia/Tokyo")
    module, arguments, call = tasks.MODULE, [], f"from_{old}()"
    if old == "file":
        arguments, call = [f"--schedule={site.folder}/state"], f"from_file('{site.folder}/state')"
    elif old == "redbeat":
        site.settings["redbeat_redis_url"] = request.getfixturevalue("redis_url")
        arguments = ["--scheduler=redbeat.RedBeatScheduler"]
    else:
        module, arguments = DJANGO, [DJANGO_SCHEDULER]
    beat = site.beat(module, *arguments)
    wait_until(lambda: count(site, "a") >= 2)
    beat.stop()
    ((last_sent, before),) = site.query("SELECT max(enqueued_at), count(*) FROM workhorse.message")

    script = manuals_file("take_over.py").replace("from shop import", "from tests.support.app import")
    assert site.python(module, f"{script}\nprint({call})").stdout == "['a']\n"
    ((imported,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    # Nearer to the last run than to the one before it.
    assert abs(imported - last_sent) < timedelta(seconds=1)
    new = site.beat(module, beat_scheduler=tasks.SCHEDULER)
    wait_until(lambda: count(site, "a") > before)
    new.stop()
    ((tick,),) = site.query("SELECT last_tick FROM workhorse.beat_entry")
    assert (tick - imported) % timedelta(seconds=2) == timedelta()


def test_django_celery_beat_sends_only_the_admins_entries_beside_this_scheduler(site):
    site.settings.update(beat_schedule=tasks.schedule_of({"in code": 1}), beat_max_loop_interval=1)
    old = site.beat(DJANGO, DJANGO_SCHEDULER)
    old.wait_for_log("Sending due task in code")
    old.stop()
    site.python(
        DJANGO,
        "from tests.support.app import app\n"
        "from django_celery_beat.models import IntervalSchedule, PeriodicTask\n"
        "assert PeriodicTask.objects.filter(name__in=app.conf.beat_schedule).delete()[0] == 1\n"
        "PeriodicTask.objects.create(name='in admin', task='note', interval=IntervalSchedule.objects.get())",
    )
    (site.folder / "schedulers.py").write_text(manuals_file("shop/schedulers.py"))
    site.environment["PYTHONPATH"] = f"{ROOT}:{site.folder}"
    admins = site.beat(DJANGO, "--scheduler=schedulers:AdminOnly")
    ours = site.beat(DJANGO, beat_scheduler=tasks.SCHEDULER)
    assert "in admin" not in ours.wait_for_log("Sending due task in code", 3)
    assert "in code" not in admins.wait_for_log("Sending due task in admin", 3)
