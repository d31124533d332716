"""What is stored says which release of the app it came from."""

import itertools
import re

import pytest

from celery_workhorse import Operator
from celery_workhorse.dashboard import create_app
from celery_workhorse.db import settings
from celery_workhorse.db.errors import ConfigurationError
from tests.dashboard.serving import text_of
from tests.support import wait_until
from tests.support.operating import url_only, wait_for_dead_letters
from tests.system.broker import tasks
from tests.system.faults.helpers import wait_until_empty


def register(app):
    tasks.register(app)

    @app.task(name="charge")
    def charge(number):
        if number % 10 == 0 and app.conf.get("has_bug"):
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
    assert [one.release for one in Operator(site.url).tasks(release="v1")] == ["v1"]
    assert Operator(site.url).tasks(release="v2") == []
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

    client = create_app(site.url, password=None).test_client()
    assert "Release v1" in text_of(client.get(f"/tasks?id={lost.id}", follow_redirects=True).text)
    assert "release" in console("tasks", "show", lost.id)
    for page in ("/dead?", "/tasks?state=failed&", "/tasks?state=any&"):
        listed = client.get(f"{page}release=v1").text
        assert (lost.id in listed, failed.id in listed, 'data-label="Release">v1' in listed) == (
            True,
            False,
            True,
        )
    for words in (("dead", "list"), ("tasks", "list", "--state=any")):
        listed = console(*words, "--release=v1")
        assert (lost.id in listed, failed.id in listed, " v1" in listed) == (True, False, True)
    assert 'data-label="Release">v2' in client.get("/workers").text
    assert Operator(site.url).discard(release="v2") == 2
    assert site.query("SELECT task_id FROM workhorse.dead_letters_view") == [(lost.id,)]


def test_doctor_names_the_newer_of_two_releases_and_a_redrive_sends_only_its_failures(site):
    app, console = site.app(__name__), url_only(site)
    site.worker(__name__, "--pool=solo", workhorse_release="v1")
    old_failure = app.tasks["charge"].delay(None)
    wait_for_dead_letters(site, 1)
    newer = site.worker(__name__, "--pool=solo", workhorse_release="v2", has_bug=True)
    numbers = itertools.count()

    def findings():
        for number in itertools.islice(numbers, 300):
            app.tasks["charge"].delay(number)
        wait_until_empty(site)
        return [one for one in console.json("doctor", code=None)["findings"] if one["check"] == "regression"]

    (finding,) = wait_until(findings, 120)
    assert re.search(r"failure rate of charge .* under release v2 .* under release v1", finding["trouble"])
    newer.stop()
    assert "regression" not in console("doctor")

    failures = site.query(
        "SELECT task_id FROM workhorse.attempts_view WHERE outcome = 'failed' AND release = 'v2'"
    )
    assert f"{len(failures)} dead letters" in console("dead", "redrive", "--release=v2")
    wait_until_empty(site)
    assert site.query("SELECT task_id FROM workhorse.dead_letters_view") == [(old_failure.id,)]
    assert {app.AsyncResult(task_id).state for (task_id,) in failures} == {"SUCCESS"}
