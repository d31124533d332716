"""A half-finished call is migrated, gated, rolled back, counted and encrypted as a queued one is."""

import base64
import os

import pytest

from tests.support.operating import Console
from tests.system.broker.tasks import open_gate
from tests.system.long_tasks.contract_tasks import MODULE
from tests.system.long_tasks.tasks import batches, every_pool, start_worker, up_to, wait_for_progress

PIN = "canary-4711"


def new_key():
    return base64.urlsafe_b64encode(os.urandom(32)).decode()


def stored_text(site, table="message"):
    rows = site.query(f"SELECT envelope, body FROM workhorse.{table} WHERE task IS NOT NULL")
    return "".join(envelope + bytes(body).decode() for envelope, body in rows)


@every_pool
def test_a_task_gains_a_version_and_is_rolled_back_while_it_is_half_finished(site, pool):
    old_key, key = new_key(), new_key()
    site.settings["workhorse_encryption_keys"] = [old_key]

    def run_a_while(release, meanwhile=None):
        worker = start_worker(site, pool, module=MODULE, test_release=release)
        wait_for_progress(site, "report")
        if meanwhile:
            meanwhile()
            wait_for_progress(site, "report")
        assert worker.stop() == 0
        assert "<encrypted>" in stored_text(site)
        assert PIN not in stored_text(site) + worker.log
        return site.query("SELECT contract_version FROM workhorse.tasks_view")

    def console(release):
        return Console(site.app(MODULE, test_release=release))

    result = site.app(MODULE).tasks["report"].delay("report", PIN)
    console("careless")("contracts", "check")
    assert run_a_while("first") == [("1",)]

    assert result.id in console("careless")("contracts", "check", code=1)
    console("second")("contracts", "check")
    console("second")("contracts", "sync")
    assert "not safe to retire" in console("second")("contracts", "forget", "report", 1, code=1)

    site.settings["workhorse_encryption_keys"] = [key, old_key]
    assert console("first").json("keys", "rotate")["rotated"]["messages"] == 1
    site.settings["workhorse_encryption_keys"] = [key]
    assert run_a_while("second") == [("2",)]

    console("second")("contracts", "rollback", "report", "--to", 1, "--yes")
    assert run_a_while("first") == [("1",)]
    # A running task follows a pin at its next checkpoint.
    console("second")("contracts", "unpin", "report")
    assert run_a_while("second", lambda: console("second")("contracts", "pin", "report", 1, "--yes")) == [
        ("1",)
    ]

    open_gate(site, "report")
    start_worker(site, pool, module=MODULE, test_release="second")
    # Its caller sent version 1, and gets that version's result.
    assert result.get(timeout=30) == {"last": len(batches(site, "report")), "same": PIN[::-1]}
    assert batches(site, "report") == up_to(result.get()["last"])


def test_a_checkpoint_shows_nothing_of_a_call_that_the_app_hides(site):
    site.worker(MODULE, "--pool=solo")
    app = site.app(MODULE)
    result = app.tasks["plain_steps"].apply_async(
        ["hidden", [], [[{"extra": "private"}, "fail"]]], argsrepr="(...)", kwargsrepr="{...}"
    )
    result.get(timeout=30, propagate=False)
    ((envelope, body),) = site.query("SELECT envelope, body FROM workhorse.dead_letter")
    assert b'"extra": "private"}, {' in body
    assert "private" not in envelope + Console(app)("dead", "show", result.id)


def test_a_secret_in_the_checkpoint_of_a_plain_task_is_encrypted_and_not_shown(site):
    site.settings["workhorse_encryption_keys"] = [new_key()]
    worker, app = site.worker(MODULE, "--pool=solo"), site.app(MODULE)
    result = app.tasks["pages"].delay("first-secret"[::-1])
    with pytest.raises(ValueError, match="no page"):
        result.get(timeout=30)
    console = Console(app)
    seen = stored_text(site, "dead_letter") + console("dead", "show", result.id)

    console("dead", "redrive", result.id)

    assert app.AsyncResult(result.id).get(timeout=30) == ["first-secret", "second-secret"]
    assert "page_token" in seen
    assert "secret"[::-1] not in seen + worker.wait_for_log("succeeded")
