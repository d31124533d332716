import re

import pytest

from celery_workhorse import Contract, ContractTask, Version, sync_contracts
from celery_workhorse.dashboard import create_app
from tests.dashboard.serving import text_of
from tests.support import wait_until
from tests.support.operating import url_only

MODULE = "tests.operations.test_progress"

HOSTILE = '"><script>alert(1)</script>\x1b[2J'


def register(app):
    @app.task(name="export", bind=True, ignore_result=True)
    def export(self, tenant, password):
        meta = {"current": 1250, "total": 5000, "note": f"{tenant} as {password}", "api_token": "t0ps3cret"}
        self.update_state(state="PROGRESS", meta=meta)
        wait_until(lambda: self.AsyncResult("go").ready())


def shown(site, task_id):
    """What the command prints, its JSON, and the page."""
    console = url_only(site)
    page = create_app(site.url, password=None).test_client().get(f"/tasks/{task_id}")
    assert page.status_code == 200
    return console("tasks", "show", task_id), console.json("tasks", "show", task_id), page.text


def reported(site, meta, state="PROGRESS"):
    app = site.app()
    task_id = app.send_task("export").id
    app.backend.store_result(task_id, meta, state)
    return shown(site, task_id)


def test_a_running_task_shows_its_progress_without_its_secrets_and_none_once_it_has_ended(site):
    site.worker(MODULE, "--pool=solo")
    app = site.app(MODULE)
    task_id = app.tasks["export"].delay("acme", "hunter2hunter2").id
    wait_until(lambda: app.AsyncResult(task_id).state == "PROGRESS")
    printed, fields, page = shown(site, task_id)
    assert re.search(r"progress +1,250 of 5,000 \(25%\)", printed)
    assert fields["progress"] == {"current": 1250, "total": 5000, "percent": 25}
    assert '<progress max="100" value="25"' in page
    for text in (printed, str(fields), text_of(page)):
        assert "acme as" in text
        assert not re.search("hunter2|t0ps3cret", text)

    app.backend.store_result("go", None, "SUCCESS")
    wait_until(lambda: site.count("attempt"))
    printed, fields, page = shown(site, task_id)
    assert (fields["task"]["state"], fields["result"]["state"]) == ("succeeded", "PROGRESS")
    assert fields["progress"] is None
    assert "<progress" not in page


@pytest.mark.parametrize(
    ("current", "total", "words"),
    [
        (0, 3, "0 of 3 (0%)"),
        (999, 1000, "999 of 1,000 (99%)"),
        (7, 5, "7 of 5 (100%)"),
        (0.29, 1.0, "0.29 of 1 (29%)"),
        (1, 5e-324, "(100%)"),
    ],
)
def test_the_bar_is_full_only_when_all_is_done(shared_site, current, total, words):
    printed, _, page = reported(shared_site, {"current": current, "total": total, HOSTILE: HOSTILE})
    assert words in printed
    assert re.search(f'<progress [^>]*aria-valuetext="[^"]*{re.escape(words)}"', page)
    assert "alert(1)" in page
    assert "<script>alert" not in page
    assert "\x1b" not in printed + page


@pytest.mark.parametrize(
    "meta",
    [
        None,
        HOSTILE,
        [1, 2],
        {"current": 1},
        {"current": HOSTILE, "total": 2},
        {"current": {"current": 1}, "total": [2]},
        {"current": True, "total": True},
        {"current": 0, "total": 0},
        {"current": -1, "total": 2},
        {"current": float("nan"), "total": 2},
        {"current": 1, "total": float("inf")},
        {"current": 10**400, "total": 10**401},
    ],
    ids=lambda meta: ascii(meta)[:40],
)
def test_any_other_meta_stays_text(shared_site, meta):
    printed, fields, page = reported(shared_site, meta)
    assert "Result (PROGRESS)" in printed
    assert fields["progress"] is None
    assert 'id="result"' in page
    assert not re.search("<progress|<script>alert", page)
    assert "\x1b" not in printed + page


def test_another_state_with_those_keys_is_no_progress(shared_site):
    _, fields, _ = reported(shared_site, {"current": 1, "total": 2}, "STARTED")
    assert (fields["result"]["value"]["total"], fields["progress"]) == (2, None)


def test_a_total_that_the_contract_marks_is_not_shown(site):
    app = site.app()
    payload = {"type": "object", "properties": {"total": {}}}
    contract = Contract(Version(1, payload=payload, sensitive_payload_keys=["total"]))

    @app.task(name="pay", base=ContractTask, contract=contract)
    def pay(total):
        pass

    sync_contracts(app)
    task_id = pay.delay(7654321).id
    app.backend.store_result(task_id, {"current": 1, "total": 7654321}, "PROGRESS")
    printed, fields, page = shown(site, task_id)
    assert (fields["result"]["value"], fields["progress"]) == ({"current": 1}, None)
    assert not re.search("7,?654,?321", printed + page)
