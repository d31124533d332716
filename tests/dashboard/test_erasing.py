"""Erasing a customer's tasks from a page."""

import gc
import threading

import pytest

from celery_workhorse.dashboard import create_app, long_operations
from tests.dashboard.serving import follow, form_of, press, text_of
from tests.dashboard.test_search import VALUES, client_of, search
from tests.support import wait_until
from tests.support.operating import copy_messages, dead_letter
from tests.system.tags.tasks import MODULE

CANARY = "canary-7731"


def test_the_dry_run_is_the_question_and_afterwards_no_page_or_cookie_has_the_value(site):
    site.worker(MODULE, "--pool=solo")
    tasks, client = site.app(MODULE).tasks, client_of(site)
    for customer in (CANARY, "bob"):
        tasks["charge"].apply_async([customer], countdown=3600)
        tasks["fail"].delay(customer)
        tasks["charge"].delay(customer).get(timeout=30)
    press(client, client.get(f"/dead?tag={CANARY}&confirm=redrive").text, "Redrive 1 dead letter")
    wait_until(lambda: site.count("attempt") == 5)
    assert CANARY in client.get("/audit").text

    listed = client.get(f"/tasks?tag={CANARY}&task=fail").text
    question = follow(client, listed, f"Erase customer={CANARY}…")
    counts = "Waiting tasks 1 Dead letters 1 Results 2 Attempts 3"
    assert (counts in text_of(question), site.count("attempt")) == (True, 5)
    address, fields = form_of(question, "Erase for good")
    assert client.post(address).status_code == 403
    outcome = client.post(address, data=fields, buffered=True)
    assert f"Nothing is left under customer={CANARY} . Erased {counts}" in text_of(outcome.text)
    assert "Set-Cookie" not in outcome.headers

    del outcome
    gc.collect()
    assert not [one for one in gc.get_objects() if type(one) is long_operations.Operation]
    pages = {path: client.get(path).text for path in ("/", "/tasks?state=any", "/dead", "/audit", "/metrics")}
    assert [path for path, page in pages.items() if CANARY in page] == []
    assert "3" in search(client, "bob").text.partition("<h1>")[2].partition(" match")[0]
    assert "erase customer waiting: 1 dead letters: 1 results: 2 attempts: 3 anonymous@" in text_of(
        pages["/audit"]
    )


def test_a_running_task_is_named_as_left_until_it_has_ended(site):
    site.worker(MODULE, "--pool=solo")
    site.app(MODULE).tasks["slow"].delay(CANARY, "", "gate")
    wait_until(lambda: site.count("result WHERE state = 'PROGRESS'"))
    client = client_of(site)
    first = press(client, client.get(f"/erase?tag=customer={CANARY}").text, "Erase for good").text
    assert "Not done yet: 1 task" in first
    (site.folder / "gate").touch()
    wait_until(lambda: not site.count("message WHERE task = 'slow'"))
    assert "Nothing is left" in press(client, first, "Erase again").text


def test_a_long_erasure_shows_its_progress_and_goes_on_when_its_page_is_left(site, sql, monkeypatch):
    charge, client = site.app(MODULE).tasks["charge"], client_of(site)
    dead_letter(site, charge.delay(CANARY))
    charge.delay(CANARY)
    copy_messages(site, 2)
    address, fields = form_of(client.get(f"/erase?tag=customer={CANARY}").text, "Erase for good")
    monkeypatch.setattr(long_operations, "_SECONDS", 0.01)
    with sql.transaction():
        # Holds up its last step but one.
        sql.execute("LOCK workhorse.limit_backlog, workhorse.limit_slot IN SHARE MODE")
        with client.post(address, data=fields) as response:
            assert any(b"Erasing: " in part for part in response.response)
    wait_until(lambda: "workhorse-dashboard" not in [thread.name for thread in threading.enumerate()])
    assert site.count("message WHERE tags IS NOT NULL") + site.count("dead_letter") == 0
    assert site.query("SELECT detail ->> 'running' FROM workhorse.audit WHERE action = 'erase'") == [("0",)]


@pytest.mark.parametrize("value", VALUES[:4])
def test_only_the_very_value_is_erased(site, value):
    charge, client = site.app(MODULE).tasks["charge"], client_of(site)
    charge.delay(value)
    other = charge.delay(" ".join(value.split()) + "x")
    question = follow(client, search(client, value).text, "Erase customer=")
    outcome = press(client, question, "Erase for good").text
    assert site.query("SELECT task_id FROM workhorse.message") == [(other.id,)]
    assert "<script>" not in question + outcome


def test_a_read_only_dashboard_and_a_request_without_one_whole_tag_erase_nothing(site):
    site.app(MODULE).tasks["charge"].delay(CANARY, order_id=1)
    client, looking = client_of(site), create_app(site.url, password=None, read_only=True).test_client()
    address, fields = form_of(client.get(f"/erase?tag=customer={CANARY}").text, "Erase for good")
    assert "Erase customer" not in search(looking, CANARY).text
    assert '<button class="danger"' not in looking.get(address).text
    assert "read-only" in looking.post(address, data=fields).text
    for query in ("", f"tag={CANARY}", f"tag=={CANARY}", f"tag=customer={CANARY}&tag=order_id=1"):
        assert client.post(f"/erase?{query}", data=fields).status_code == 400, query
    assert (site.count("message"), site.count("revocation"), site.count("audit")) == (1, 0, 0)
