"""The commands, the page, ``doctor`` and the gauges, for entries in the code and stored ones."""

import pytest

from celery_workhorse.beat import set_schedule
from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import press, samples_of, text_of
from tests.support import wait_until
from tests.support.operating import copy_schedules, url_only
from tests.system.beat import tasks


@pytest.fixture
def console(site, clock):
    return url_only(site)


@pytest.fixture
def client(site, clock):
    return create_app(site.url, password=None).test_client()


@pytest.fixture(params=["code", "stored"])
def beat(request, start):
    """It has the entry "a", every ten minutes."""
    if request.param == "code":
        return start({"a": 600})
    beat = start()
    set_schedule("a", beat.app.tasks["note"].s("a"), 600)
    return beat


def shown(console, name, *fields):
    schedule = console.json("schedules", "show", name)["schedule"]
    return [schedule[field] for field in fields]


def test_pause_resume_and_run_now_are_obeyed_and_audited(console, beat, step, clock):
    assert step(beat, minutes=10) == ["a"]
    assert "Paused" in console("schedules", "pause", "a")
    assert "paused already" in console("schedules", "pause", "a")
    assert step(beat, minutes=25) == []
    assert shown(console, "a", "state", "next_tick") == ["paused", None]
    assert "within a second" in console("schedules", "run-now", "a")
    assert [step(beat, seconds=30) for _ in range(2)] == [["a"], []]
    # No beat sees the tick of 12:40 pass.
    clock.advance(minutes=9)
    console("schedules", "resume", "a")
    assert step(beat) == []
    assert shown(console, "a", "schedule", "state", "last_outcome", "next_tick") == [
        *("every 10m", "active", "ready", "2031-01-06T12:50:00+00:00")
    ]
    console("schedules", "run-now", "a")
    assert [step(beat, minutes=minutes) for minutes in (1, 3, 1)] == [["a"], [], ["a"]]
    actions = [(one["action"], one["subject"]) for one in console.json("audit")["actions"]]
    assert actions[::-1] == [(f"{verb}_schedule", "a") for verb in ("pause", "run", "resume", "run")]
    assert "no schedule 'b'" in console("schedules", "pause", "b", code=4)


def overdue(console, client):
    """The checks of ``doctor`` on beat, and the gauges that are above 0."""
    findings = console.json("doctor", code=None)["findings"]
    samples = samples_of(client.get("/metrics").text).items()
    return (
        [one["check"] for one in findings if "overdue" in one["trouble"]],
        {dict(labels).get("cause", "beats"): value for (name, labels), value in samples
         if value and name in ("workhorse_beats", "workhorse_schedules_overdue")},
    )  # fmt: skip


def test_doctor_and_the_gauges_tell_why_a_tick_is_a_minute_overdue(site, console, client, beat, step, clock):
    assert overdue(console, client) == ([], {"beats": 1})
    clock.advance(minutes=10, seconds=59)
    assert overdue(console, client) == ([], {})
    clock.advance(seconds=1)
    assert overdue(console, client) == (["no_beat"], {"no_beat": 1})
    assert "No beat runs" in console("schedules", "run-now", "a")
    assert "No beat of the app site runs" in text_of(client.get("/schedules").text)
    with beat.app.connection_for_write().transport.database.transaction() as holder:
        holder.run("SELECT FROM workhorse.beat_entry FOR UPDATE")
        assert step(beat) == []
        assert overdue(console, client) == (["beat_behind"], {"beats": 1, "behind": 1})
    site.query("ALTER TABLE workhorse.message ADD CONSTRAINT refuse CHECK (task IS NULL)")
    assert step(beat, seconds=1) == []
    assert overdue(console, client) == (["schedule_failing"], {"beats": 1, "failing": 1})
    assert "refuse" in text_of(client.get("/schedules?state=failing").text)
    site.query("ALTER TABLE workhorse.message DROP CONSTRAINT refuse")
    assert step(beat, seconds=1) == ["a"]
    assert overdue(console, client) == ([], {"beats": 1})


def test_an_entry_that_has_left_the_code_is_not_overdue_and_a_malformed_one_is(console, client, start, step):
    start({"removed": 60, "größe": 600})
    assert "Remove it there, or pause it" in console("schedules", "delete", "größe", code=1)
    new = start({"größe": 600, "malformed": 0})
    step(new, minutes=5)
    assert overdue(console, client) == (["schedule_failing"], {"beats": 1, "failing": 1})
    printed = console("schedules", "list")
    assert ("malformed: ConfigurationError: Its interval" in printed, "removed" in printed) == (True, False)
    step(hours=1)
    for name in ("größe", "malformed"):
        console("schedules", "delete", name)
    assert overdue(console, client) == ([], {})


def test_the_outcome_of_a_canvas_is_that_of_its_failed_step(site, console, start, step):
    beat = start()
    note, fail = beat.app.tasks["note"], beat.app.tasks["fail"]
    set_schedule("a", note.s() | fail.s() | note.s(), 60)
    set_schedule("b", note.s().set(ignore_result=True), 60)
    assert shown(console, "a", "last_tick", "last_outcome") == [None, None]
    step(beat, minutes=1)
    site.worker(tasks.MODULE, "--pool=solo")
    wait_until(lambda: [shown(console, name, "last_outcome") for name in "ab"] == [["dead"], ["succeeded"]])
    assert console.json("tasks", "show", *shown(console, "a", "last_task_id"))["task"]["task"] == "fail"


def test_the_list_is_paged_and_filtered(site, console):
    shop, blog = (site.app(tasks.MODULE, test_app_name=name) for name in ("shop", "blog"))
    set_schedule("Report", shop.tasks["note"].s(), "0 9 * * 1")
    copy_schedules(site, 4)
    set_schedule("Report", (blog.tasks["note"].s() | blog.tasks["fail"].s()).set(tags={"id": 7}), 60)
    set_schedule("100%\u202e", blog.tasks["note"].s(), 60)

    def names(*options):
        page = console.json("schedules", "list", *options)
        return [f"{one['name']}@{one['app']}" for one in page["schedules"]], page

    everything, paged, page = names()[0], [], {"next": None}
    for _ in range(4):
        some, page = names("--limit=2", *([f"--after={page['next']}"] if page["next"] else []))
        paged += some
    assert (paged, page["total"], page["next"]) == (everything, 7, None)
    assert names("--limit=2", f"--before={page['previous']}")[0] == everything[4:6]
    assert names("--search=port 000003")[0] == ["Report 000003@shop"]
    assert names("--search=%")[0] == ["100%\u202e@blog"]
    assert names("--task=fail")[0] == names("--tag=id=7")[0] == names("--search=7")[0] == ["Report@blog"]
    assert "100%\\u202e" in console("schedules", "list")
    assert "not a cursor" in console("schedules", "list", "--after=x", code=2)
    assert "Several apps" in console("schedules", "delete", "Report", code=2)
    console("schedules", "delete", "Report", "--app-name=blog")
    assert shown(console, "Report", "app") == ["shop"]


def test_the_page_acts_on_a_schedule_of_any_name(site, client, start, step):
    name, beat = "../<b>a&b=?", start()
    set_schedule(name, beat.app.tasks["note"].s("a"), 600)
    page = client.get("/schedules", query_string={"name": name}).text
    assert ("<b>a" in page, name in text_of(page)) == (False, True)
    page = press(client, page, "Pause").text
    assert step(beat, minutes=10) == []
    page = press(client, press(client, page, "Run now").text, "Resume").text
    assert step(beat, seconds=1) == ["a"]
    read_only = create_app(site.url, password=None, read_only=True).test_client()
    assert "<button>Pause" not in read_only.get("/schedules", query_string={"name": name}).text
    asked = client.get("/schedules", query_string={"name": name, "confirm": "delete"}).text
    assert "There is no schedule." in press(client, asked, "Delete the schedule").text
    assert [client.get(f"/schedules?{one}").status_code for one in ("name=a", "state=x", "search=%00")] == [
        *(404, 400, 400)
    ]
