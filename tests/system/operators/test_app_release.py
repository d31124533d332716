"""What is stored says which release of the app it came from."""

import pytest

from celery_workhorse.db import settings
from celery_workhorse.db.errors import ConfigurationError
from tests.support import wait_until
from tests.support.operating import url_only, wait_for_dead_letters
from tests.system.broker import tasks


def register(app):
    tasks.register(app)

    @app.task(name="charge")
    def charge(number):
        if app.conf.get("has_bug") and number % 10 == 0:
            raise ValueError(number)


def test_the_setting_comes_before_the_variable(monkeypatch):
    monkeypatch.delenv("WORKHORSE_RELEASE", raising=False)
    assert settings.release({}) is None
    monkeypatch.setenv("WORKHORSE_RELEASE", "4f2a9c1\n")
    given = [None, "", 412, "2.1 β"]
    assert [settings.release({"workhorse_release": one}) for one in given] == [
        "4f2a9c1",
        None,
        "412",
        "2.1 β",
    ]


@pytest.mark.parametrize("name", [1.10, True, b"1", "a\nb", "a\0", "\x1b[2J", "\udc80", "x" * 201])
def test_a_name_that_cannot_work_is_refused(name):
    with pytest.raises(ConfigurationError, match="workhorse_release must be one line of text"):
        settings.release({"workhorse_release": name})


def test_a_lost_task_has_the_release_that_ran_it_and_one_that_never_ran_has_its_workers(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 2}
    app, console = site.app(__name__), url_only(site)
    lost = app.tasks["gated"].delay("run")
    site.environment = {**site.environment, "WORKHORSE_RELEASE": "v1"}
    first = site.worker(__name__, "--concurrency=1")
    wait_until(lambda: tasks.runs(site, "run"))
    assert site.query("SELECT release FROM workhorse.tasks_view") == [("v1",)]
    assert [one["release"] for one in console.json("status")["workers"]] == ["v1"]
    assert " v1\n" in console("status")
    first.kill()

    failed, damaged = app.tasks["charge"].delay(10), app.tasks["charge"].delay(1)
    site.query("UPDATE workhorse.message SET body = 'no json' WHERE task_id = %s", damaged.id)
    site.worker(__name__, "--concurrency=1", workhorse_release="v2", has_bug=True)
    wait_for_dead_letters(site, 3)
    for view in ("attempts_view", "dead_letters_view"):
        releases = dict(site.query(f"SELECT task_id, release FROM workhorse.{view}"))
        assert releases == {lost.id: "v1", failed.id: "v2", damaged.id: "v2"}
    groups = console.json("stats", "--by=release")["groups"]
    assert [(one["release"], one["failed"]) for one in groups] == [("v2", 2), ("v1", 1)]
