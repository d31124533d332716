"""What the dashboard does to queues and contracts, and says about them."""

import threading

import pytest

from celery_workhorse.dashboard import create_app, long_operations
from celery_workhorse.encryption.keyring import new_key
from celery_workhorse.operations.versions import downgrade
from tests.dashboard.serving import form_of, press, text_of
from tests.support import wait_until
from tests.support.operating import copy_messages, dead_letter, url_only
from tests.system.operators.releases import MODULE

CONTRACT = "/contracts?task=mail.send"
VERSION = "/contracts/version?task=mail.send&version="


def client_of(source, **options):
    return create_app(source, password=None, **options).test_client()


def audited(site):
    rows = site.query("SELECT action FROM workhorse.audit WHERE actor LIKE '%(dashboard)' ORDER BY id")
    return [action for (action,) in rows]


def pinned(site):
    return site.query("SELECT pinned FROM workhorse.contract_policy WHERE task = 'mail.send'")[0][0]


def test_a_queue_is_paused_and_resumed_and_a_second_click_says_the_same(site, app):
    app.tasks["echo"].delay()
    client = client_of(site.url)
    page = client.get("/").text
    paused = [press(client, page, "Pause").text for _ in range(2)]
    assert ["Paused celery." in one for one in paused] == [True, True]
    assert site.count("queue WHERE paused") == 1
    assert "Resumed celery." in press(client, paused[0], "Resume").text
    assert (site.count("queue WHERE paused"), audited(site)) == (0, ["pause", "resume"])


def test_a_stale_page_changes_no_newer_pin(site, app):
    client, console = client_of(app), url_only(site)
    page = press(client, client.get(CONTRACT).text, "Pin 1").text
    for newer in ([("pin", "mail.send", 2)], [("unpin", "mail.send"), ("pin", "mail.send", 1)]):
        for words in newer:
            console("contracts", *words)
        refusal = press(client, page, "Unpin")
        assert (refusal.status_code, pinned(site)) == (409, str(newer[-1][-1]))
        assert "has changed since you looked" in refusal.text
    assert press(client, page, "Pin 2").status_code == 409
    page = client.get(CONTRACT).text
    assert ["Lifted the pin." in press(client, page, "Unpin").text for _ in range(2)] == [True, True]
    assert (pinned(site), audited(site)) == (None, ["pin", "unpin"])


def test_a_pin_that_would_make_producers_fail_asks_first(site, app):
    client = client_of(site.app(MODULE, release="no_downgrade"))
    question = press(client, client.get(CONTRACT).text, "Pin 1").text
    assert ("has no downgrade function" in question, pinned(site)) == (True, None)
    press(client, question, "Pin it all the same")
    assert pinned(site) == "1"


def test_a_rollback_shows_its_dry_run_first(site, app):
    send, client = app.tasks["mail.send"], client_of(app)
    send.delay("ann"), dead_letter(site, send.delay("bob"))
    mapped = send.map(["eve"]).delay()
    dry_run = press(client, client.get(VERSION + "1").text, "Roll back to 1…").text
    assert "would pin version 1, and downgrade 1 message and 1 dead letter" in text_of(dry_run)
    assert f"Would leave 1 {mapped.id}" in text_of(dry_run)
    assert (pinned(site), audited(site), site.count("message WHERE contract_version = '1'")) == (None, [], 0)
    done = press(client, dry_run, "Roll back to version 1").text
    assert "Downgraded 1 message and 1 dead letter to version 1." in text_of(done)
    assert (pinned(site), audited(site)) == ("1", ["pin", "downgrade", "downgrade"])
    assert site.count("message WHERE contract_version = '1'") == 1
    without_code = client_of(site.url).get(VERSION + "1").text
    assert ("Roll back to" in without_code, "which this dashboard lacks" in without_code) == (False, True)


def test_a_long_rollback_shows_progress_and_stops_between_batches_when_its_page_is_left(
    site, app, monkeypatch
):
    app.tasks["mail.send"].delay("ann")
    copy_messages(site, 1100)
    client = client_of(app)
    address, fields = form_of(client.get(VERSION + "1").text, "Roll back to 1…")
    left, work = threading.Event(), downgrade._Run._downgrade
    monkeypatch.setattr(long_operations, "_SECONDS", 0.01)
    with monkeypatch.context() as slowed:
        slowed.setattr(downgrade._Run, "_downgrade", lambda *given: left.wait(60) and work(*given))
        with client.post(address, data={**fields, "confirmed": "1"}) as response:
            assert any(b"Working" in part for part in response.response)
        left.set()
        wait_until(lambda: "workhorse-dashboard" not in [thread.name for thread in threading.enumerate()])
    assert site.count("message WHERE contract_version = '1'") == 1000
    again = client.post(address, data={**fields, "confirmed": "1"}, buffered=True)
    assert "Downgraded 101 messages" in text_of(again.text)


def test_a_version_is_forgotten_and_synced_again_each_after_a_question(site, app):
    client = client_of(app)
    site.app(MODULE, release="one").tasks["mail.send"].delay("ann")
    question = press(client, client.get(VERSION + "1").text, "Forget…").text
    assert "tasks carry it" in press(client, question, "Forget version 1", force="on").text
    site.query("TRUNCATE workhorse.message")
    page = press(client, question, "Forget version 1").text
    assert (client.get(VERSION + "1").status_code, audited(site)) == (404, ["forget"])
    assert "Synced 2 contracts." in press(client, press(client, page, "Sync…").text, "Sync 2 contracts").text
    assert (client.get(VERSION + "1").status_code, audited(site)) == (200, ["forget", "sync"])


def test_a_versions_page_says_what_changed_what_is_stuck_and_what_needs_it(site, app):
    app.tasks["mail.send"].delay("ann")
    site.query(
        "UPDATE workhorse.message SET due_at = 'infinity', "
        "blocked_on = 'needs version', blocked_value = '{mail.send,2}'"
    )
    page = text_of(client_of(app).get(VERSION + "2").text)
    for sentence in (
        "The argument 'recipient' is new, and required. The argument 'to' is gone.",
        "A function migrates each payload of version 1 to this one. A function downgrades each call",
        "needs version 2 of mail.send stuck celery 1",
        "No live worker can run it.",
        "Not safe to retire It is the deployed version. Tasks carry it. It was enqueued within the last day",
    ):
        assert sentence in page
    assert (
        "There is no downgrade" in client_of(site.app(MODULE, release="no_downgrade")).get(VERSION + "2").text
    )
    assert "Only the code says" in client_of(site.url).get(VERSION + "2").text
    assert "Safe to retire Nothing needs it." in text_of(client_of(site.url).get(VERSION + "1").text)


@pytest.mark.parametrize("read_only", [False, True])
def test_doctor_the_gate_and_the_keys_say_what_their_commands_say(site, read_only):
    app = site.app(MODULE, workhorse_encryption_keys=[new_key()])
    app.tasks["mail.send"].delay("ann", "hunter2")
    app.send_task("gone")
    client = client_of(app, read_only=read_only)
    (key,) = url_only(site).json("keys", "list")["keys"]
    ((messages_before,),) = site.query("SELECT last_value FROM workhorse.message_id_seq")
    for address, words in [
        ("/doctor", "nothing consumes it"),
        ("/keys", f"{key['key_id']} 1 1 0 0 0"),
        ("/contracts/check", "dropped"),
    ]:
        assert words not in text_of(client.get(address).text)
        page = client.get(f"{address}?run=1", buffered=True).text
        assert (words in text_of(page), "hunter2" in page) == (True, False), page
    assert "No problem. Tried 1 call." in client.get("/contracts/check?run=1&ignore=gone", buffered=True).text
    has_written = site.query("SELECT last_value FROM workhorse.message_id_seq") != [(messages_before,)]
    assert has_written is not read_only


def test_the_audit_pages_both_ways_on_both_faces_and_has_each_detail_whole(site, app):
    site.query("TRUNCATE workhorse.audit RESTART IDENTITY")
    site.query(
        "INSERT INTO workhorse.audit (actor, action, subject, detail) "
        "SELECT '<i>ann</i>', 'pause', 'q' || n, "
        "json_build_object('note', repeat('x', 40 * n)) FROM generate_series(1, 60) n"
    )
    console, client = url_only(site), client_of(site.url)
    first = console.json("audit", "--limit=40")
    second = console.json("audit", "--limit=40", "--after", first["next"])
    assert [one["id"] for one in first["actions"] + second["actions"]] == list(range(60, 0, -1))
    assert (second["next"], second["total"]) == (None, 60)
    assert console.json("audit", "--limit=40", "--before", second["previous"]) == first
    assert "q60" in console("audit")
    page = client.get("/audit").text
    assert ("60 actions" in page, "x" * 100 in page, "after=11" in page) == (True, False, True)
    assert "x" * 2400 in client.get("/audit?entry=60").text
    assert ("<i>ann</i>" in text_of(page), "<i>ann" in page) == (True, False)
