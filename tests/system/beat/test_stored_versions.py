"""Stored schedules across deploys: versions, the gate, rollback, retirement and keys."""

import pytest
from celery import chord

from celery_workhorse import sync_contracts
from celery_workhorse.beat import list_schedules, set_schedule
from celery_workhorse.dashboard import create_app
from tests.support import wait_until
from tests.support.operating import Console, url_only
from tests.system.beat import tasks
from tests.system.beat.clock import sent
from tests.system.contracts import releases
from tests.system.contracts.journal import noted

pytestmark = pytest.mark.usefixtures("clock")

OLD_KEY, NEW_KEY = "A" * 43, "B" * 43


def release(site, number, **settings):
    return site.app(releases.MODULE, test_release=number, **settings)


def versions(site):
    return [headers.get("contract_version") for headers in sent(site)]


def test_version_1_keeps_firing_after_version_2_is_deployed(site, start, step):
    set_schedule("before any contract", site.app().signature("charge", [2]), 60)
    old = release(site, 1)
    set_schedule("single", old.tasks["charge"].s(3), 60)
    set_schedule("canvas", old.tasks["echo"].s(4) | old.tasks["charge"].s(), 60)
    site.worker(releases.MODULE, "--pool=solo", test_release=2)
    for ticks, beat in enumerate((start(module=releases.MODULE, test_release=2), start(module=None)), 1):
        step(beat, minutes=1)
        wait_until(lambda ticks=ticks: len(noted(site, "charge")) == 3 * ticks)
    assert sorted(noted(site, "charge")) == [200, 200, 300, 300, 400, 400]


def test_the_gate_names_the_schedules_that_a_release_would_break(site):
    old = release(site, 1)
    for number in range(7):
        set_schedule(f"rent {number}", old.tasks["echo"].s(number) | old.tasks["charge"].s(), 60)
    set_schedule("gone", old.tasks["only_in_release_1"].s(1), 60)
    set_schedule("unfit", site.app().signature("echo", [1, 2]), 60)
    Console(old)("schedules", "pause", "gone")
    printed = Console(release(site, 2, test_oldest=2))("contracts", "check", code=1)
    assert "7 schedules, such as 'rent 0', 'rent 1'," in printed
    assert "would send version 1 of charge, which this code lacks" in printed
    assert "The schedule 'gone' would send the task only_in_release_1" in printed
    assert "The schedule 'unfit' would fail: The function of echo does not take" in printed
    Console(old)("schedules", "delete", "unfit")
    assert "Safe to deploy. Tried 7 calls" in Console(release(site, 2))(
        "contracts", "check", "--ignore=only_*"
    )


def test_a_rollback_rewrites_schedules_and_lifting_the_pin_restores_their_ticks(
    site, start, step, monkeypatch
):
    monkeypatch.setattr("celery_workhorse.operations.versions.downgrade.EMBEDDED_SECONDS", 0)
    new = release(site, 2)
    console, signup = Console(new), new.tasks["signup"].si("ann", "a@b", "second", True)
    set_schedule("single", signup, 60)
    set_schedule("canvas", chord([signup], signup), 60)
    set_schedule("no downgrade", new.tasks["echo"].s(1) | new.tasks["charge"].si(1), 3600)
    assert "'single'" in Console(release(site, 1))("contracts", "check", code=1)
    assert console.json("contracts", "rollback", "signup", "--to=1", "--dry-run")["downgraded_schedules"] == 2
    assert "Downgraded 2 stored schedules" in console("contracts", "rollback", "signup", "--to=1")
    assert console.json("contracts", "rollback", "signup", "--to=1")["downgraded_schedules"] == 0
    assert "Safe to deploy" in Console(release(site, 1))("contracts", "check", "--ignore=charge")
    step(start(module=releases.MODULE, test_release=1), minutes=1)
    console("contracts", "unpin", "signup")
    step(start(module=releases.MODULE, test_release=2), minutes=1)
    assert versions(site) == [1, 1, 2, 2]
    assert ["second" in headers["kwargsrepr"] for headers in sent(site)] == [False, False, True, True]


def test_a_pin_applies_to_the_ticks_of_a_newer_schedule(site, start, step):
    new = release(site, 2)
    set_schedule("a", new.tasks["signup"].s("ann", "a@b", "main", True), 60)
    Console(new)("contracts", "pin", "signup", "1")
    step(start(module=releases.MODULE, test_release=2), minutes=1)
    assert versions(site) == [1]


def test_a_version_is_not_retired_while_a_schedule_has_it(site):
    old, new = release(site, 1), release(site, 2)
    set_schedule("a", old.tasks["echo"].s(1) | old.tasks["charge"].s(), 60)
    sync_contracts(new)
    console = url_only(site)
    first = console.json("contracts", "list", "charge")["contracts"][0]["versions"][0]
    assert (first["schedules"], first["safe_to_retire"]) == (1, False)
    assert "stored schedules carry it" in console("contracts", "forget", "charge", "1", "--force", code=1)
    set_schedule("a", new.tasks["charge"].s(100), 60)
    assert "is forgotten" in console("contracts", "forget", "charge", "1")


def set_secrets(app):
    log_in, connect = app.tasks["log_in"], app.tasks["connect"]
    set_schedule("contract", log_in.s("ann", "hunter2"), 60)
    set_schedule("plain", connect.s("db://u:hunter2@host", "hunter2"), 60)
    set_schedule("canvas", chord([connect.si("db", password="hunter2")], log_in.si("bob", "hunter2")), 60)
    set_schedule("map", connect.starmap([("db", "hunter2")]), 60)


def test_secrets_are_encrypted_rotated_and_reach_the_task(site, start, step):
    set_secrets(site.app(tasks.MODULE, workhorse_encryption_keys=[OLD_KEY]))
    set_schedule("no keys yet", site.app(tasks.MODULE).tasks["log_in"].s("ann", "hunter2"), 60)
    assert site.query("SELECT name FROM workhorse.schedule WHERE position('hunter2' IN body) > 0") == [
        ("no keys yet",)
    ]
    only_new = {"workhorse_encryption_keys": [NEW_KEY]}
    assert "lacks the key" in Console(site.app(tasks.MODULE, **only_new))("contracts", "check", code=1)
    console = Console(site.app(tasks.MODULE, workhorse_encryption_keys=[NEW_KEY, OLD_KEY]))
    listed = console.json("keys", "list")
    assert [key["stored"]["schedules"] for key in listed["keys"]] + [listed["plain"]["schedules"]] == [
        0,
        4,
        1,
    ]
    assert "Encrypted 5 schedules" in console("keys", "rotate")
    assert [key["stored"]["schedules"] for key in console.json("keys", "list")["keys"]] == [5, 0]
    assert site.count("schedule WHERE position('hunter2' IN body) > 0") == 0

    assert step(start(), minutes=1) == []
    assert all("DecryptionError" in one.error for one in list_schedules(app=console.app))
    assert len(step(start(**only_new), minutes=1)) == 5
    assert site.count("message WHERE position('hunter2' IN body) > 0 OR envelope ~ 'hunter2'") == 0
    site.worker(tasks.MODULE, "--pool=solo", **only_new)
    wait_until(lambda: noted(site, "log_in") == noted(site, "connect") == ["hunter2"] * 3)


def test_secrets_are_on_no_page_and_in_no_command_also_without_keys(site):
    app = site.app(tasks.MODULE, workhorse_sensitive_keys=["password", "host"])
    set_secrets(app)
    set_schedule("own pattern", app.tasks["connect"].s("hunter2", "x"), 60)
    set_schedule("own reprs", app.tasks["note"].s("hunter2").set(argsrepr="(hidden)"), 60)
    set_schedule("header", app.tasks["note"].s("shown").set(headers={"x": "hunter2"}), 60)
    console, client = url_only(site), create_app(site.url, password=None).test_client()
    pages = client.get("/schedules").text + console("schedules", "list")
    for one in list_schedules(app=app):
        pages += client.get("/schedules", query_string={"name": one.name}).text
        pages += console("schedules", "show", one.name) + console("schedules", "show", one.name, "--json")
    assert all(text in pages for text in ("ann", "bob", "shown", "hiding: token", "Hidden keys"))
    assert "hunter2" not in pages
