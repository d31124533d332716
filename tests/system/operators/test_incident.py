import json
import subprocess
import sys
import threading

import jsonschema
import pydantic
import pytest
from celery import chain

from celery_workhorse import RedactedTaskError
from tests.support import wait_until
from tests.support.operating import Console, url_only, wait_for_dead_letters
from tests.system.operators.releases import MODULE, received


def test_tasks_that_a_bad_release_failed_are_found_redriven_and_finish(site):
    old = site.app(MODULE, release="one")
    sent = [old.tasks["mail.send"].delay(f"user{n}", "hunter2") for n in range(5)]
    chained = chain(old.tasks["mail.send"].s("chained", "hunter2"), old.tasks["mail.log"].s("after")).delay()
    unrelated = old.tasks["fragile"].delay(1)
    bad = site.worker(MODULE, release="broken")
    wait_for_dead_letters(site, 7)
    for result in (sent[0], chained):
        with pytest.raises(RedactedTaskError):
            site.app().AsyncResult(result.id).get(timeout=20)

    # The one command that goes through a real process, with nothing but the URL.
    command = [sys.executable, "-m", "celery", "-b", site.url, "workhorse", "status", "--json"]
    status = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=site.folder).stdout)
    assert [(queue["queue"], queue["dead"], queue["consumers"]) for queue in status["queues"]] == [
        ("celery", 7, 1)
    ]
    assert [(w["hostname"], w["queues"], w["tasks"]["mail.send"]) for w in status["workers"]] == [
        (bad.hostname, ["celery"], [1, 2])
    ]
    console = url_only(site)
    found = console.json("dead", "list", "--task", "mail.send", "--since", "1h")["dead_letters"]
    assert {letter["id"] for letter in found} == {chained.parent.id, *(result.id for result in sent)}
    assert {(letter["version"], letter["reason"], letter["error_type"]) for letter in found} == {
        (1, "failed", "ValueError")
    }
    shown = console("dead", "show", sent[0].id)
    assert '"to": "user0"' in shown
    assert "in send_two" in shown

    console("queues", "pause", "celery")
    bad.stop()
    assert "Safe to deploy" in Console(site.app(MODULE, release="two"))("contracts", "check")
    site.worker(MODULE, release="two")
    assert console.json("dead", "redrive", "--task", "mail.send", "--dry-run")["redriven"] == 6
    assert site.count("dead_letter") == 7
    assert "Redrove 6 dead letters" in console("dead", "redrive", "--task", "mail.send")
    queued = console.json("tasks", "show", sent[0].id)
    assert (queued["task"]["state"], queued["task"]["version"], queued["result"]) == ("ready", 1, None)
    lookup = site.app()
    assert [lookup.AsyncResult(result.id).state for result in (sent[0], chained)] == ["PENDING", "PENDING"]
    console("queues", "resume", "celery")

    assert [lookup.AsyncResult(result.id).get(timeout=30) for result in sent] == [
        {"sent": f"user{n}"} for n in range(5)
    ]
    assert lookup.AsyncResult(chained.id).get(timeout=30) == "after"
    assert {"parent": {"sent": "chained", "receipt": "hunter2"}, "label": "after"} in received(site)
    wait_until(lambda: not console.json("tasks", "list")["tasks"])
    assert console.json("tasks", "show", sent[0].id)["result"]["value"] == {"sent": "user0"}
    assert len(console.json("tasks", "list", "--state", "succeeded", "--task", "mail.send")["tasks"]) == 6
    assert [letter["id"] for letter in console.json("dead", "list")["dead_letters"]] == [unrelated.id]
    assert [entry["action"] for entry in console.json("status")["recent_actions"]] == [
        "resume",
        "redrive",
        "pause",
    ]
    assert console("doctor") == "No trouble found.\n"


def register(app):
    @app.task(name="check", ignore_result=True)
    def check(library):
        if library == "pydantic":
            pydantic.TypeAdapter(int).validate_python("one")
        jsonschema.validate("one", {"type": "integer"})

    @app.task(name="hang")
    def hang():
        threading.Event().wait()


def test_errors_are_grouped_by_type_and_a_killed_workers_task_stops_being_shown_as_running(site):
    site.settings["broker_transport_options"] = {"lease_seconds": 3}
    worker, app, console = site.worker(__name__, "--pool=solo"), site.app(__name__), url_only(site)
    for library in ("pydantic", "jsonschema"):
        app.tasks["check"].delay(library)
    app.send_task("check", serializer="pickle")
    wait_for_dead_letters(site, 3)
    groups = console.json("dead", "list", "--group")["groups"]
    assert [(group["error_type"], group["dead_letters"]) for group in groups] == [
        ("ValidationError", 2),
        ("ContentDisallowed", 1),
    ]

    hanging = app.tasks["hang"].delay().id
    wait_until(lambda: console.json("tasks", "list", "--state", "running")["total"] == 1)
    worker.kill()
    wait_until(lambda: console.json("tasks", "list", "--state", "running")["total"] == 0)
    assert "Its worker has been lost" in console("tasks", "show", hanging)
