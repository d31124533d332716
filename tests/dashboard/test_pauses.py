"""Pausing, resuming and run-now on the dashboard, and the keys that dead letters hold."""

from celery_workhorse import Operator
from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import follow, form_of, press, text_of
from tests.support import wait_until
from tests.system.flow.tasks import MODULE

_ODD = " <b>a\nb "


def test_the_tasks_of_a_list_are_paused_shown_on_the_overview_and_resumed(site):
    call = site.app(MODULE).tasks["tagged"].delay(_ODD)
    client, operator = create_app(site.url, password=None).test_client(), Operator(site.url)
    listed = follow(client, client.get(f"/tasks/{call.id}").text, "<bdi>key")
    form = follow(client, listed, "Pause…")

    refused = press(client, form, "Pause", task="taged")
    assert (refused.status_code, operator.pauses()) == (400, [])
    assert "has had a task named 'taged'" in text_of(refused.text)
    assert "not a length" in text_of(press(client, form, "Pause", **{"for": "soon"}).text)

    press(client, form, "Pause", task="tagged", **{"for": "1h"})
    (pause,) = operator.pauses()
    assert (pause.task, pause.tags, bool(pause.until)) == ("tagged", {"key": _ODD}, True)
    overview = client.get("/").text
    assert pause.paused_by in text_of(overview.partition('id="pauses"')[2])
    assert "<b>a" not in overview
    assert "No worker starts the calls of tagged" in text_of(client.get(f"/tasks/{call.id}").text)

    viewer = create_app(site.url, password=None, read_only=True).test_client()
    for path in ("/", "/pauses"):
        page = viewer.get(path).text
        assert pause.paused_by in page
        assert 'method="post"' not in page
    address, fields = form_of(overview, "Resume")
    assert viewer.post(address, data=fields).status_code == 403

    assert "Resumed tagged." in press(client, overview, "Resume").text
    assert operator.pauses() == []
    assert "resume_tasks" in client.get("/audit").text


def test_scheduled_tasks_are_made_due_by_filter_or_one_by_one(site):
    tasks = site.app(MODULE).tasks
    calls = [tasks[name].apply_async(countdown=3600) for name in ("tagged", "tagged", "plain", "plain")]
    client = create_app(site.url, password=None).test_client()
    confirmation = follow(client, client.get("/tasks?task=tagged&state=scheduled").text, "Run these now…")
    assert "Made due 2 scheduled tasks." in press(client, confirmation, "Run 2 scheduled tasks").text
    press(
        client, follow(client, client.get(f"/tasks/{calls[2].id}").text, "Run now…"), "Run 1 scheduled task"
    )
    assert [task.id for task in Operator(site.url).tasks(state="scheduled")] == [calls[3].id]


def test_a_held_key_is_on_the_overview(site):
    site.worker(MODULE, "--pool=solo")
    ordered = site.app(MODULE).tasks["ordered"]
    failed, _ = ordered.delay("key", 1, "fail"), ordered.delay("key", 2)
    wait_until(failed.failed)
    overview = create_app(site.url, password=None).test_client().get("/").text
    assert f"{failed.id} ordered" in text_of(overview.partition('id="held"')[2])
