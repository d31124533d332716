import html
import re
from datetime import datetime

import pytest
from celery import chain
from werkzeug.datastructures import MultiDict
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from celery_workhorse import Contract, ContractTask, Version, sync_contracts
from celery_workhorse.dashboard import bulk, create_app
from celery_workhorse.operations import scans, selections
from tests.dashboard.serving import follow
from tests.support.operating import copy_messages, dead_letter, pretend_worker, url_only

HOSTILE = "../<script>alert(1)</script>\"'&{{7*7}}\u202e\n?#%2F"


@pytest.fixture
def client(site, app):
    return create_app(site.url, password=None).test_client()


def links(page):
    return {html.unescape(link) for link in re.findall(r'(?:href|src)="([^"#][^"]*)"', page)}


def submit(client, page, action, **chosen):
    """Press the button of the first form whose address has ``action``."""
    address, form = re.search(
        f'method="post" action="([^"]*{action}[^"]*)">(.*?)</form>', page, re.S
    ).groups()
    hidden = re.findall('type="hidden" name="(.+?)" value="(.*?)"', form)
    data = MultiDict([*((name, html.unescape(value)) for name, value in hidden), *chosen.items()])
    return client.post(html.unescape(address), data=data, follow_redirects=True)


def test_mounted_under_a_path_every_link_works_and_users_text_stays_text(site):
    app = site.app()
    schema = {"type": "object", "description": HOSTILE}
    contract = Contract(Version(1, payload=schema, sensitive_payload_keys=[HOSTILE]))

    @app.task(name=HOSTILE, base=ContractTask, contract=contract)
    def task(value):
        return value

    sync_contracts(app)
    _, dead = (task.apply_async([HOSTILE + "\ud800"], task_id=f"{HOSTILE}{n}", queue=HOSTILE) for n in (1, 2))
    dead_letter(site, dead, error=f"ValueError({HOSTILE})")
    chain(task.s(1), task.s()).delay()
    pretend_worker(site, HOSTILE, [HOSTILE], {HOSTILE: [1]})
    url_only(site)("queues", "pause", HOSTILE)
    client = Client(DispatcherMiddleware(None, {"/jobs": create_app(site.url, password=None)}))

    pages, waiting = {}, {"/jobs/"}
    while waiting:
        address = waiting.pop()
        assert address.startswith("/jobs/")
        with client.get(address) as response:
            assert response.status_code == 200, address
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            pages[address] = response.text
        waiting |= links(pages[address]) - pages.keys()
    everything = "".join(pages.values())
    assert len([address for address in pages if "?id=" in address]) == 2
    assert "&lt;script&gt;alert(1)" in everything
    assert "<script>" not in everything
    assert "\u202e" not in everything
    assert "Redrove 1 dead letter." in submit(client, pages["/jobs/dead"], "row=").text
    assert "Pinned version 1." in submit(client, everything, "/pin").text


@pytest.mark.parametrize(("verb", "past"), [("redrive", "Redrove"), ("discard", "Discarded")])
def test_a_bulk_action_names_its_filter_and_takes_only_what_it_had_counted(site, app, client, verb, past):
    dead_letter(site, app.tasks["echo"].delay(), app.tasks["echo"].delay(), app.tasks["total"].delay([]))
    page = follow(client, client.get("/dead?task=+echo+&queue=&since=1h").text, f"{verb.title()} these")
    dead_letter(site, app.tasks["echo"].delay())
    assert f"{verb.title()} 2 dead letters" in page
    assert re.search(r"<dt>Task</dt><dd>echo</dd>.*<dt>Since</dt><dd>20\d\d-", page)
    assert f"{past} 2 dead letters." in submit(client, page, verb).text
    assert site.query("SELECT task FROM workhorse.dead_letter ORDER BY id") == [("total",), ("echo",)]
    assert site.query("SELECT action, subject FROM workhorse.audit WHERE actor LIKE '%(dashboard)'") == [
        (verb, "2 tasks")
    ]
    again = client.get("/dead")
    assert (again.status_code, past in again.text) == (200, False)


def test_a_selection_is_only_the_ticked_rows_also_when_there_is_none(site, app, client):
    dead_letter(site, *(app.tasks["echo"].delay() for _ in range(3)))
    assert "No row is selected" in client.get("/dead?confirm=discard&selected=1").text
    submit(client, client.get("/dead?confirm=discard&selected=1&row=1&row=3").text, "discard")
    assert site.query("SELECT id FROM workhorse.dead_letter") == [(2,)]
    queued = [app.tasks["echo"].delay().id for _ in range(2)]
    assert "No row is selected" in client.get("/tasks?confirm=cancel&selected=1").text
    page = follow(client, client.get(f"/tasks/{queued[1]}").text, "Cancel")
    assert "Cancelled 1 task." in submit(client, page, "cancel").text
    assert site.query("SELECT task_id FROM workhorse.revocation") == [(queued[1],)]


def test_a_large_action_goes_part_by_part_and_says_what_it_leaves(site, app, client, monkeypatch):
    monkeypatch.setattr(bulk, "ROWS_PER_REQUEST", 2)
    expired = app.tasks["echo"].apply_async(expires=0.001)
    dead_letter(site, expired, *(app.tasks["echo"].delay() for _ in range(4)))
    confirmation = client.get("/dead?confirm=redrive").text
    for chosen, heading, queued in (({"dry_run": 1}, "Would redrive", [0, 0, 0]), ({}, "Redrove", [1, 3, 4])):
        pages = [submit(client, confirmation, "redrive", **chosen).text]
        counts = [site.count("message")]
        while "Continue" in pages[-1]:
            pages.append(submit(client, pages[-1], "redrive").text)
            counts.append(site.count("message"))
        assert (counts, "2 of 5" in pages[0], "4 of 5" in pages[1]) == (queued, True, True)
        assert f"<h1>{heading} 4 dead letters" in pages[-1]
        assert f"{expired.id}</a>: It expired" in pages[-1]


def test_a_cancel_is_refused_if_more_tasks_have_come_into_its_state(site, app, client):
    app.tasks["echo"].apply_async(countdown=3600)
    app.tasks["echo"].delay()
    page = follow(client, client.get("/tasks?state=ready").text, "Cancel these")
    site.query("UPDATE workhorse.message SET due_at = NULL")
    assert "now matches 2. Nothing was cancelled." in submit(client, page, "cancel").text
    assert site.count("revocation") == 0


def test_a_very_large_set_is_confirmed_by_an_estimate_and_ends_with_its_true_count(
    site, app, client, monkeypatch
):
    monkeypatch.setitem(scans._COUNTED_PAGES, "message", 100)
    monkeypatch.setattr(scans, "_SAMPLED_PAGES", 100)
    monkeypatch.setattr(selections, "_ESTIMATED_FROM", 1000)
    app.tasks["total"].delay([])
    app.tasks["echo"].delay()
    copy_messages(site, 1776)
    assert "Cancel 1 task?" in client.get("/tasks?task=total&confirm=cancel").text
    page = client.get("/tasks?task=echo&confirm=cancel").text
    assert re.search(r"Cancel about [12],\d00 tasks\?", page)
    app.tasks["echo"].delay()
    assert "Cancelled 1,777 tasks.<" in submit(client, page, "cancel").text
    assert site.count("revocation") == 1777


def test_a_second_click_sends_nothing_again_and_says_what_is_true(site, app, client):
    result = app.tasks["echo"].delay()
    dead_letter(site, result)
    page = client.get(f"/tasks/{result.id}").text
    assert "Redrove 1 dead letter." in submit(client, page, "redrive").text
    dead_letter(site, result)
    assert "has been redriven or discarded already" in submit(client, page, "redrive").text
    assert site.count("dead_letter") == 1
    # As a task with ignore_result does where the history is off.
    site.query("DELETE FROM workhorse.dead_letter")
    assert "<h1>No record of the task is left" in submit(client, page, "redrive").text


def test_a_read_only_dashboard_offers_no_action_on_tasks_or_dead_letters(site, app, client):
    dead, queued = app.tasks["echo"].delay(), app.tasks["echo"].delay()
    dead_letter(site, dead)
    read_only = create_app(site.url, password=None, read_only=True).test_client()
    for address in ("/tasks", "/dead", f"/tasks/{dead.id}", f"/tasks/{queued.id}", "/dead?confirm=discard"):
        offers = [re.search('method="post"|confirm=', each.get(address).text) for each in (client, read_only)]
        assert list(map(bool, offers)) == [True, False], address


def test_lists_page_both_ways(site, app, client):
    app.tasks["echo"].delay()
    copy_messages(site, 119)
    pages = [client.get("/tasks?task=echo&state=live").text]
    for label in ("Next page", "Next page", "Previous page", "Previous page"):
        pages.append(follow(client, pages[-1], label))
    rows = [re.findall(r'<tr data-key="(\d+)"', page) for page in pages]
    assert [(int(keys[0]), len(keys)) for keys in rows] == [(1, 50), (51, 50), (101, 20), (51, 50), (1, 50)]
    assert ["Previous page" in page for page in pages] == [False, True, True, True, False]
    assert all("120 live match" in page for page in pages)


def test_a_filter_that_is_not_valid_is_explained_beside_its_field(client):
    page = client.get("/dead?task=echo&since=monday").text
    assert re.search(
        r'name="since" aria-invalid="true"[^>]* value="monday"[^>]*>\s*<span role="alert">', page
    )
    assert 'value="echo"' in page
    assert "confirm=" not in page


@pytest.mark.parametrize(
    "name",
    [
        "نامه\u200cنویس",
        "👩\u200d👩\u200d👧",
        "❤\ufe0f\u200d🔥",
        "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    ],
)
def test_text_that_is_spelled_with_joiners_is_shown_as_written_and_found(site, app, client, name):
    task_id = app.send_task(name).id
    app.send_task("a\u200db")
    assert f">{name}<" in client.get("/tasks").text
    assert r">a\u200db<" in client.get("/tasks").text
    assert task_id in client.get("/tasks", query_string={"task": name}).text
    assert name in url_only(site)("tasks", "list")
    assert name in client.get("/tasks", query_string={"id": f" {task_id} "}).text


def test_a_long_error_is_folded_and_marked_where_it_was_cut(site, app, client):
    result = app.tasks["echo"].delay()
    dead_letter(site, result, error=f"ValueError('{'x' * 100_000}"[: 64 * 1024])
    page = client.get(f"/tasks/{result.id}").text
    assert ("All 65,5" in page, "the rest was not stored" in page) == (True, True)
    assert "the rest was not stored" in url_only(site)("dead", "show", result.id)


def test_a_request_that_cannot_work_says_why(site, client, tmp_path):
    for address, status, cause in [
        ("/tasks/typo", 404, "no message, dead letter, history or result"),
        ("/tasks?state=lost", 400, "not a state"),
        ("/tasks?after=-1", 400, "not a cursor"),
        ("/tasks?task=%00", 400, "cannot be stored"),
        ("/dead?since=monday", 400, "neither an age"),
        ("/dead?reason=none", 400, "not a reason"),
        ("/contracts?task=typo", 404, "No contract is stored"),
        ("/contracts?task=mail.send&from=9", 404, "no stored version 9"),
        ("/missing", 404, "no such page"),
    ]:
        response = client.get(address)
        assert (response.status_code, cause in response.text) == (status, True), address
    down = create_app(f"workhorse:///db?host={tmp_path}", password=None).test_client()
    assert [down.get(address).status_code for address in ("/", "/metrics")] == [503, 503]


def test_the_url_that_it_is_given_wins_over_celerys_variables(site, app, tmp_path, monkeypatch):
    task_id = app.tasks["echo"].delay().id
    for variable in ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"):
        monkeypatch.setenv(variable, f"workhorse:///other?host={tmp_path}")
    assert create_app(site.url, password=None).test_client().get(f"/tasks/{task_id}").status_code == 200


def test_the_overview_counts_blocked_messages_in_its_totals_and_in_a_queues_depth(site, app, client):
    app.tasks["echo"].delay()
    copy_messages(site, 16)
    site.query(
        "UPDATE workhorse.message SET due_at = 'infinity', "
        "blocked_on = 'needs task', blocked_value = '{echo}'"
    )
    page = client.get("/").text
    assert "<b>17</b>Blocked" in page
    assert '<span class="value">17</span>' in page.partition('id="depth"')[2].partition("</section>")[0]


def test_a_messages_own_times_are_shown_in_utc(site, app, client):
    when = datetime.fromisoformat("2100-01-01T12:00:00.500+02:00")
    task_id = app.tasks["echo"].apply_async(eta=when, expires=when).id
    for shown in (client.get(f"/tasks/{task_id}").text, url_only(site)("tasks", "show", task_id)):
        assert set(re.findall("2100-01-01.{10}", shown)) == {"2100-01-01 10:00:00Z"}


def test_a_database_that_is_down_is_reported_in_plain_text(tmp_path):
    page = create_app(f"workhorse://app@/shop?host={tmp_path}", password=None).test_client().get("/")
    assert (page.status_code, "\nIs the server running" in page.text) == (503, True)
