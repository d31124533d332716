import html
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from celery_workhorse import Contract, ContractTask, Version, sync_contracts
from celery_workhorse.dashboard import create_app
from tests.support.operating import dead_letter, pretend_worker, url_only

HOSTILE = "../<script>alert(1)</script>\"'&{{7*7}}\u202e\n?#%2F"


@pytest.fixture
def client(site, app):
    return create_app(site.url, password=None).test_client()


def links(page):
    return {html.unescape(link) for link in re.findall(r'(?:href|src)="([^"#][^"]*)"', page)}


def submit(client, page, action):
    """Press the button of the first form whose address has ``action``."""
    address, token = re.search(f'action="([^"]*{action}[^"]*)">\\s*<input[^>]* value="(.+?)"', page).groups()
    return client.post(html.unescape(address), data={"csrf_token": token}, follow_redirects=True)


def test_mounted_under_a_path_every_link_works_and_users_text_stays_text(site):
    app = site.app()
    schema = {"type": "object", "description": HOSTILE}
    contract = Contract(Version(1, payload=schema, sensitive_payload_keys=[HOSTILE]))

    @app.task(name=HOSTILE, base=ContractTask, contract=contract)
    def task(value):
        return value

    sync_contracts(app)
    _, dead = (task.apply_async([HOSTILE + "\ud800"], task_id=f"{HOSTILE}{n}", queue=HOSTILE) for n in (1, 2))
    dead_letter(site, dead)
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
    assert "<script" not in everything
    assert "\u202e" not in everything
    assert "Redrove 1 dead letter." in submit(client, pages["/jobs/dead"], "id=").text
    assert "Pinned version 1." in submit(client, everything, "/pin").text


def test_a_bulk_redrive_takes_only_the_letters_that_its_page_had_counted(site, app, client):
    dead_letter(site, app.tasks["echo"].delay(), app.tasks["echo"].delay(), app.tasks["total"].delay([]))
    page = client.get("/dead?task=echo&queue=").text
    dead_letter(site, app.tasks["echo"].delay())
    assert "Redrive 2 dead letters" in page
    assert "Redrove 2 dead letters." in submit(client, page, "through=").text
    assert site.query("SELECT task FROM workhorse.dead_letter ORDER BY id") == [("total",), ("echo",)]
    again = client.get("/dead")
    assert (again.status_code, "Redrove" in again.text) == (200, False)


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


def test_the_failures_chart_counts_each_letter_in_its_hour(site, app, client):
    dead_letter(site, *(app.tasks["echo"].delay() for _ in range(4)))
    site.query(
        "UPDATE workhorse.dead_letter SET died_at = now() - (ARRAY[5, 5, 2, 30])[id] * interval '1 hour'"
    )
    counts = [int(count) for count in re.findall(r"Z: (\d+)</title>", client.get("/").text)]
    assert len(counts) == 24
    assert counts[counts.index(2) :][:4] == [2, 0, 0, 1]
    assert sum(counts) == 3


def test_metrics_are_what_prometheus_reads(site, app, client):
    queue = 'a"b\\c\nd'
    sent = [app.tasks["echo"].apply_async(queue=queue, countdown=wait) for wait in (0, 0, 0, 3600)]
    dead_letter(site, sent[0])
    site.query("UPDATE workhorse.message SET enqueued_at = now() - interval '90 s'")
    pretend_worker(site, "ann", [queue], {})
    samples = {
        (sample.name, sample.labels.get("state")): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if sample.labels.get("queue", queue) == queue
    }
    assert samples.pop(("workhorse_queue_wait_seconds", None)) >= 90
    assert samples == {
        ("workhorse_messages", "ready"): 2,
        ("workhorse_messages", "scheduled"): 1,
        ("workhorse_messages", "claimed"): 0,
        ("workhorse_messages", "blocked"): 0,
        ("workhorse_dead_letters", None): 1,
        ("workhorse_queue_consumers", None): 1,
        ("workhorse_queue_paused", None): 0,
        ("workhorse_workers", None): 1,
    }
