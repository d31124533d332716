import datetime

import pytest
from celery import chain
from kombu.utils import json

from celery_workhorse.operations.versions import version_references
from tests.support.operating import Console, dead_letter
from tests.system.operators.releases import MODULE

BODIES = "SELECT id, envelope, body FROM workhorse.message ORDER BY id"


def downgrade(site, task="mail.send", *options, release="two", code=0):
    console = Console(site.app(MODULE, release=release))
    console("contracts", "pin", task, 1)
    return console.json("contracts", "downgrade", task, "--to", 1, *options, code=code)


def test_a_message_keeps_its_place_its_types_and_its_newer_shape(site, app, old):
    day = datetime.date(2030, 1, 2)
    app.tasks["mail.send"].apply_async(["ann", "hunter2", day], priority=3, countdown=3600)
    old.tasks["mail.send"].delay("bob")
    place = "SELECT id, task_id, priority, due_at FROM workhorse.message ORDER BY id"
    before, untouched = site.query(place), site.query(BODIES)[1]

    assert downgrade(site)["downgraded"] == 1
    (_, envelope, body), other = site.query(BODIES)
    args, kwargs, embed = json.loads(body)
    assert (args, kwargs) == ([], {"to": "ann", "token": "hunter2", "note": day})
    assert embed["contract_original"] == {
        "version": 2,
        "payload": {"recipient": "ann", "token": "hunter2", "note": day},
    }
    assert "hunter2" not in envelope
    assert (site.query(place), other) == (before, untouched)
    assert site.count("audit WHERE action = 'downgrade'") == 1
    assert downgrade(site)["downgraded"] == 0


def test_a_dry_run_changes_nothing_and_dead_letters_are_only_counted(site, app):
    dead_letter(site, app.tasks["mail.send"].delay("ann"))
    app.tasks["mail.send"].delay("bob")
    before = site.query(BODIES)
    report = downgrade(site, "mail.send", "--dry-run")
    assert (report["downgraded"], report["dead"], site.query(BODIES)) == (1, 1, before)


def test_downgrades_of_two_tasks_in_one_message_do_not_undo_each_other(site, app, monkeypatch):
    chain(app.tasks["mail.send"].s("zoë"), app.tasks["mail.log"].s("tag")).delay()
    scan = version_references.scan

    def read_then_downgrade_the_other(*arguments):
        monkeypatch.undo()
        rows = list(scan(*arguments))
        assert downgrade(site, "mail.log")["downgraded"] == 1
        return rows

    monkeypatch.setattr(version_references, "scan", read_then_downgrade_the_other)
    assert downgrade(site)["downgraded"] == 1
    _, kwargs, embed = json.loads(site.query(BODIES)[0][2])
    assert (kwargs, embed["chain"][0]["kwargs"]) == ({"to": "zoë"}, {"tag": "tag"})


def claimed(site, tasks):
    tasks["mail.send"].delay("ann")
    site.query("UPDATE workhorse.message SET consumer = gen_random_uuid()")


@pytest.mark.parametrize(
    ("task", "release", "send", "cause"),
    [
        (
            "mail.send",
            "no_downgrade",
            lambda _, tasks: tasks["mail.send"].delay("ann"),
            "not valid for version 1",
        ),
        ("mail.send", "one", lambda _, tasks: tasks["mail.send"].delay("ann"), "not available"),
        ("mail.send", "two", lambda _, tasks: tasks["mail.send"].map(["ann"]).delay(), "map"),
        ("mail.send", "two", claimed, "has claimed it"),
        (
            "mail.log",
            "curious",
            lambda _, t: chain(t["echo"].s(), t["mail.log"].s("a")).delay(),
            "has not run",
        ),
        (
            "mail.log",
            "no_downgrade",
            lambda _, t: t["echo"].apply_async(link_error=t["mail.log"].s("a")),
            "errback",
        ),
    ],
    ids=["no step", "old code", "map", "claimed", "step reads its parent", "errback"],
)
def test_what_cannot_be_converted_is_named_and_left_as_it_was(site, app, task, release, send, cause):
    send(site, app.tasks)
    before = site.query(BODIES)
    report = downgrade(site, task, release=release, code=1)
    assert (report["downgraded"], report["left"], site.query(BODIES)) == (0, 1, before)
    assert cause in report["reasons"][0]["reason"]


def test_a_rollback_pins_and_downgrades_messages_and_dead_letters(site, app, old):
    send, console = app.tasks["mail.send"], Console(app)
    dead_letter(site, send.delay("ann"))
    send.apply_async(["bob"], countdown=3600)
    said = Console(old)("contracts", "check", code=1)
    assert "celery -A APP workhorse contracts rollback mail.send --to 1" in said

    rollback = ("contracts", "rollback", "mail.send", "--to", 1)
    before = site.query(BODIES)
    assert "Would downgrade 1 message and 1 dead letter" in console(*rollback, "--dry-run")
    assert (site.query(BODIES), site.count("contract_policy WHERE pinned IS NOT NULL")) == (before, 0)
    assert console(*rollback).splitlines() == [
        "mail.send is pinned to version 1.",
        "Downgraded 1 message and 1 dead letter to version 1.",
    ]
    assert "Safe to deploy. Tried 2 calls" in Console(old)("contracts", "check")
    assert "Downgraded 0 messages and 0 dead letters" in console(*rollback)


def test_a_pin_that_would_make_producers_fail_warns_first(site, app, console):
    without_step = Console(site.app(MODULE, release="no_downgrade"))
    said = without_step("contracts", "rollback", "mail.send", "--to", 1, "--dry-run")
    assert said.startswith("Warning: Version 2 of mail.send has no downgrade function")
    assert "does not take 'recipient'" in without_step("contracts", "pin", "mail.send", 1)
    assert "has retired version 1" in Console(site.app(MODULE, release="dropped"))(
        "contracts", "pin", "mail.send", 1
    )
    assert "Unless version 2" in console("contracts", "pin", "mail.send", 1)
    assert "Warning" not in Console(app)("contracts", "pin", "mail.send", 1) + console(
        "contracts", "pin", "mail.send", 2
    )
