"""From a customer's question to the tasks: the search box, tags as links, and lists of every state."""

import html
import re

import pytest
from werkzeug.datastructures import MultiDict

from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import follow, press, text_of
from tests.support import wait_until
from tests.support.operating import dead_letter
from tests.system.tags.tasks import MODULE


def client_of(site):
    return create_app(site.url, password=None).test_client()


def search(client, text):
    return client.get("/search", query_string={"q": text}, follow_redirects=True)


def listed(page):
    return set(re.findall(r'<th scope="row">.*?<a class="id"[^>]*>(.*?)</a>', page))


def submit_filters(client, page, **typed):
    """As a browser does, which rewrites a line break."""
    address, form = re.search('(?s)id="filters" action="(.*?)".*?>(.*?)</form>', page).groups()
    fields = [
        *re.findall(r'(?s)<input[^>]* name="(\w+)"[^>]* value="(.*?)"', form),
        *re.findall(r'(?s)<select name="(\w+)"(?:(?!</select).)*?<option selected>(.*?)<', form),
    ]
    sent = [(name, html.unescape(value).replace("\n", "\r\n")) for name, value in fields]
    return client.get(address, query_string=MultiDict([*typed.items(), *sent])).text


@pytest.fixture(scope="module")
def order(shared_site):
    shared_site.worker(MODULE, "--pool=solo")
    tasks, tags = shared_site.app(MODULE).tasks, {"order_id": 4711}
    sent = {
        "succeeded": tasks["charge"].delay("ann", order_id=4711),
        "failed": tasks["fail"].apply_async(["ann"], tags=tags),
        "retrying": tasks["flaky"].apply_async(["ann"], {"countdown": 3600}, tags=tags),
        "scheduled": tasks["charge"].apply_async(["ann"], tags=tags, countdown=3600),
    }
    tasks["charge"].delay("bob", order_id=47110).get(timeout=30)
    wait_until(lambda: shared_site.count("attempt") == 4)
    return {state: result.id for state, result in sent.items()}


@pytest.mark.parametrize("text", ["4711", " 4711 ", "order_id=4711", "order_id = 4711 ", "ann"])
def test_a_value_or_a_tag_finds_its_tasks_in_every_state(shared_site, order, text):
    page = search(client_of(shared_site), text).text
    assert listed(page) == set(order.values())
    for state, task_id in order.items():
        assert re.search(rf"{task_id} \w+ (\S+ ?= ?\S+ ){{2}}{state}", text_of(page))


def test_an_id_finds_its_task_whose_tags_lead_to_the_others(shared_site, order):
    client = client_of(shared_site)
    found = search(client, f" {order['failed']} ")
    assert found.request.path == f"/tasks/{order['failed']}"
    for page in (found.text, client.get("/dead").text):
        assert listed(follow(client, page, "<bdi>order_id")) == set(order.values())
    assert listed(client.get("/dead?tag=order_id%3D4711").text) == {order["failed"]}
    assert listed(client.get("/dead?tag=47110").text) == set()


def test_a_search_that_finds_nothing_says_where_it_has_looked(shared_site, order):
    client = client_of(shared_site)
    for text in ("471", "x" * 5000, "=", "a="):
        missing = search(client, text)
        assert (missing.status_code, "Nor has any task a tag with that value" in missing.text) == (404, True)
    assert "With the tag customer=4711 \xd7 No task matches." in text_of(search(client, "customer=4711").text)
    assert [search(client, text).status_code for text in ("", "a\0b")] == [200, 400]


def test_a_tasks_name_lists_those_that_have_ended_too_within_a_span(shared_site, order):
    client = client_of(shared_site)
    assert listed(client.get("/tasks?task=fail").text) == {order["failed"]}
    live = submit_filters(client, client.get("/tasks").text, task="fail")
    assert "No live task matches." in live
    assert listed(follow(client, live, "Look in every state")) == {order["failed"]}
    for span, found in (
        ("since=1h", {order["failed"]}),
        ("until=1h", set()),
        ("since=2100-01-01T00:00Z", set()),
    ):
        assert listed(client.get(f"/tasks?task=fail&{span}").text) == found
    assert listed(client.get("/tasks?state=retrying").text) == {order["retrying"]}
    assert re.search('name="until" aria-invalid="true"', client.get("/tasks?until=monday").text)


def test_tags_add_up_in_the_filter_and_are_removed_one_by_one(shared_site, order):
    client = client_of(shared_site)
    both = submit_filters(client, search(client, "order_id=4711").text, tag="customer=bob")
    assert listed(both) == set()
    address = re.search('href="([^"]*)" aria-label="Remove customer=bob', both)[1]
    assert listed(client.get(html.unescape(address)).text) == set(order.values())
    wrong = submit_filters(client, search(client, "4711").text, tag="customer=")
    assert "is not a tag" in wrong


VALUES = [
    "<script>alert(1)</script>\"'&{{7*7}}",
    " padded ",
    "a\nb\tc\u202e",
    "YQ==",
    "=x",
    "100%25 +/?#",
    "نامه",
]


@pytest.mark.parametrize("value", VALUES)
def test_a_value_stays_text_from_its_link_through_the_forms_to_the_action(site, value):
    charge, client = site.app(MODULE).tasks["charge"], client_of(site)
    own, dead, other = charge.delay(value), charge.delay(value), charge.delay(value.strip() + "x")
    dead_letter(site, dead)
    assert listed(search(client, value).text) == {own.id, dead.id}
    page = follow(client, client.get(f"/tasks/{own.id}").text, "<bdi>customer")
    page = submit_filters(client, page)
    assert listed(page) == {own.id, dead.id}
    question = follow(client, page, "Cancel those that wait…")
    done = press(client, question, "Cancel 1 task").text
    assert site.query("SELECT task_id FROM workhorse.revocation") == [(own.id,)]
    audit = client.get("/audit").text
    assert (other.id in done, own.id in done, "tag customer" in audit) == (False, True, True)
    assert not re.search("<script>|\u202e", page + question + done + audit)


def test_a_value_that_is_also_a_tasks_id_leads_to_both(site):
    charge = site.app(MODULE).tasks["charge"]
    tagged, _ = charge.delay("4711"), charge.apply_async(["bob"], task_id="4711")
    page = search(client_of(site), "4711").text
    assert (listed(page), "There is also a task with this id: 4711" in text_of(page)) == ({tagged.id}, True)


def test_cancelling_from_a_list_of_every_state_leaves_running_tasks_unless_they_are_ticked(site):
    site.worker(MODULE, "--pool=solo")
    slow, client = site.app(MODULE).tasks["slow"], client_of(site)
    _, waiting = (slow.delay("ann", "", "gate") for _ in range(2))
    wait_until(lambda: site.count("message WHERE started_at IS NOT NULL"))
    press(client, follow(client, search(client, "ann").text, "Cancel those that wait…"), "Cancel 1 task")
    assert site.query("SELECT task_id FROM workhorse.revocation") == [(waiting.id,)]
    ((row,),) = site.query("SELECT id FROM workhorse.message WHERE started_at IS NOT NULL")
    press(client, client.get(f"/tasks?state=any&confirm=cancel&selected=1&row={row}").text, "Cancel 1 task")
    assert site.count("revocation") == 2
