"""The picture of the canvas around a task, from each of its steps and at each stage of its life."""

import re

import pytest
from celery import chain, chord

from celery_workhorse import sync_contracts
from celery_workhorse.dashboard import create_app
from celery_workhorse.operations.tasks import canvas_search
from tests.support import wait_until
from tests.support.operating import Console, url_only
from tests.system.operators.releases import MODULE, mend


@pytest.fixture(scope="module")
def site(shared_site):
    shared_site.settings.update(workhorse_sensitive_keys=[])
    shared_site.worker(MODULE, "--pool=solo", marked=False)
    return shared_site


@pytest.fixture
def app(site):
    return site.app(MODULE, marked=False)


def tree(console, task_id):
    lines = console("tasks", "show", task_id).partition("\nCanvas\n")[2].partition("\n\n")[0]
    assert f"[{task_id}]" in next(line for line in lines.splitlines() if line.endswith("<- this task"))
    return [re.sub(r"\[.*?\] |  <- this task", "", line[2:]) for line in lines.splitlines()]


def step_ids(console, task_id):
    return [step["id"] for step in console.json("tasks", "show", task_id)["canvas"]["steps"]]


def test_every_step_shows_the_same_canvas_before_during_and_long_after_its_run(site, app):
    echo, fragile, total = (app.tasks[name] for name in ("echo", "fragile", "total"))
    console = url_only(site)

    def expect(first, member, bad, follower, body, last):
        ids = step_ids(console, result.id)
        assert len(ids) == 6
        for task_id in ids:
            assert tree(console, task_id) == [
                "chain",
                f"|- echo {first}",
                "|- group",
                f"|  |- echo {member}",
                "|  `- chain",
                f"|     |- fragile {bad}",
                f"|     `- mail.log {follower}",
                f"|- total {body}",
                f"`- echo {last}",
            ]

    console("queues", "pause", "celery")
    members = [echo.s(), fragile.s() | app.tasks["mail.log"].s("a")]
    result = chain(echo.s(1), chord(members, total.si([1])), echo.s()).delay()
    expect("ready", *["pending"] * 5)

    console("queues", "resume", "celery")
    wait_until(lambda: site.count("result WHERE task_id = %s AND state = 'FAILURE'", result.id))
    expect("succeeded", "succeeded", "dead", "failed", "failed", "failed")
    for step in console.json("tasks", "show", result.id)["canvas"]["steps"]:
        task = console.json("tasks", "show", step["id"])["task"]
        assert (task["task"], task["state"]) == (step["task"], step["state"])
        assert ("not sent, because fragile[" in str(task["waiting"])) == (step["state"] == "failed")

    mend(site)
    console("dead", "redrive", "--task", "fragile", "--resume-chord")
    assert site.app().AsyncResult(result.id).get(timeout=30) == 1
    site.query("DELETE FROM workhorse.result; DELETE FROM workhorse.chord")
    expect(*["succeeded"] * 6)


def test_a_member_that_has_ended_shows_those_that_its_chord_still_waits_for(site, app):
    echo, console = app.tasks["echo"], url_only(site)
    quick = echo.s(1).set(ignore_result=True)
    quick_id = quick.freeze().id
    result = chord([quick, app.tasks["fragile"].s(2).set(countdown=3600)], app.tasks["total"].s()).delay()
    wait_until(lambda: site.count("attempt WHERE task_id = %s", quick_id))
    expected = ["chain", "|- group", "|  |- echo succeeded", "|  `- fragile scheduled", "`- total pending"]
    assert tree(console, quick_id) == tree(console, result.id) == expected
    page = create_app(site.url, password=None).test_client().get(f"/tasks/{result.id}")
    assert (page.status_code, "It waits for fragile[" in page.text) == (200, True)


def test_a_wide_chord_is_cut_and_says_so_and_a_lone_task_has_no_canvas(site, app):
    echo, console = app.tasks["echo"], url_only(site)
    result = chord([echo.s(1) for _ in range(60)], app.tasks["total"].s()).delay()
    lone = echo.delay()
    assert (result.get(timeout=60), lone.get(timeout=30)) == (60, None)
    canvas = console.json("tasks", "show", result.id)["canvas"]
    assert canvas_search.MOST_SIDE_BY_SIDE < len(canvas["steps"]) < 60
    assert not canvas["is_whole"]
    assert console.json("tasks", "show", lone.id)["canvas"] is None


def test_any_member_of_a_large_chord_that_is_not_sent_yet_is_found(site, app):
    members = [app.tasks["echo"].si("x" * 1000) for _ in range(300)]
    last_member = members[-1].freeze().id
    first = app.tasks["fragile"].s(1).set(countdown=3600)
    first_id = first.freeze().id
    chain(first, chord(members, app.tasks["total"].s())).delay()
    client = create_app(site.url, password=None).test_client()
    assert "Search the whole queue" in client.get(f"/tasks/{last_member}").text
    assert "It waits for fragile[" in client.get(f"/tasks?id={last_member}&search=all").text
    link = re.search(r'href="([^"]*near=[^"]*)"', client.get(f"/tasks/{first_id}").text)[1]
    assert "It waits for fragile[" in client.get(link).text
    assert url_only(site).json("tasks", "show", last_member)["task"]["state"] == "pending"
    site.query("DELETE FROM workhorse.message WHERE octet_length(body) > 300000")


def test_a_result_key_that_is_marked_later_is_hidden_in_the_steps_that_were_given_it(site, app):
    def send():
        return app.tasks["mail.send"].s("ann", "hunter2")

    echo = app.tasks["echo"].s()
    later = echo.clone().set(countdown=3600)
    heirs = [
        canvas.delay().id
        for step in (echo, later)
        for canvas in (chain(send(), step.clone()), chord([send(), app.tasks["echo"].s(1)], step.clone()))
    ]
    wait_until(lambda: site.count("attempt WHERE task_id = ANY (%s)", heirs) == 2)
    wait_until(lambda: site.count("message WHERE task_id = ANY (%s) AND due_at IS NOT NULL", heirs) == 2)
    client = create_app(site.url, password=None).test_client()

    def shown():
        pages = [client.get(f"/tasks/{task_id}").text for task_id in heirs]
        printed = [url_only(site)("tasks", "show", task_id) for task_id in heirs]
        return {("ann" in text, "hunter2" in text, "receipt" in text) for text in pages + printed}

    assert shown() == {(True, True, True)}
    sync_contracts(site.app(MODULE))
    # The key is still named, as one that is hidden.
    assert shown() == {(True, False, True)}


def test_with_results_in_redis_tasks_are_listed_shown_and_redriven(site, redis_url):
    (site.folder / "mended").unlink(missing_ok=True)
    settings = {"result_backend": redis_url, "task_default_queue": "redis"}
    worker = site.worker(MODULE, "--pool=solo", **settings)
    app = site.app(MODULE, **settings)
    echo, fragile = app.tasks["echo"], app.tasks["fragile"]
    last = chain(echo.s(1), fragile.s(), echo.s()).delay()
    chord([fragile.s(1), echo.s(2)], app.tasks["total"].s()).delay()
    wait_until(lambda: site.count("attempt WHERE queue = 'redis'") == 4)
    console, client = Console(app), create_app(app, password=None).test_client()

    assert tree(console, last.id) == ["chain", "|- echo succeeded", "|- fragile dead", "`- echo pending"]
    assert "before it is dead" in client.get(f"/tasks/{last.id}").text
    assert console.json("tasks", "list", "--state", "failed", "--queue", "redis")["total"] == 2
    mend(site)
    report = console.json("dead", "redrive", "--queue", "redis", "--resume-chord", code=1)
    assert (report["redriven"], report["left"]) == (1, 1)
    assert "cannot be resumed" in report["reasons"][0]["reason"]

    wait_until(lambda: site.count("attempt WHERE task_id = %s", last.id))
    assert app.backend.get_result(last.id) == 1
    assert last.id in client.get("/tasks?state=succeeded&queue=redis").text
    assert client.get(f"/tasks/{last.id}").text.count('class="step succeeded"') == 3
    worker.stop()
