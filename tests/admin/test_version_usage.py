import json

from celery import chain

from tests.support.operating import dead_letter, pretend_worker


def uses(console, task="mail.send"):
    (contract,) = console.json("contracts", "list", task)["contracts"]
    return contract["versions"]


def test_each_version_shows_what_carries_it_and_who_can_run_it(site, app, old, console):
    send = old.tasks["mail.send"]
    send.delay("ann"), send.delay("bob"), send.apply_async(["eve"], countdown=3600)
    dead_letter(site, send.delay("joe"))
    chain(old.tasks["echo"].s(), send.si("kim")).apply_async(compression="gzip")
    app.tasks["mail.send"].delay("liz")
    pretend_worker(site, "old", ["celery"], {"mail.send": [1]})
    pretend_worker(site, "new", ["celery"], {"mail.send": [1, 2]})
    fields = ("version", "queued", "scheduled", "embedded", "dead", "workers", "safe_to_retire")
    assert [[use[field] for field in fields] for use in uses(console)] == [
        [1, 2, 1, 1, 1, ["new", "old"], False],
        [2, 1, 0, 0, 0, ["new"], False],
    ]


def test_a_version_is_safe_to_retire_only_when_nothing_needs_it(site, app, old, console):
    def reason_once(cause):
        cause()
        reason = uses(console)[0]["needed_because"]
        site.query("TRUNCATE workhorse.message, workhorse.dead_letter, workhorse.consumer")
        return reason

    def unversioned():
        old.tasks["mail.send"].delay("ann")
        site.query("UPDATE workhorse.message SET contract_version = NULL")

    later = chain(old.tasks["echo"].s(), old.tasks["mail.send"].si("ann"))
    assert [use["safe_to_retire"] for use in uses(console)] == [True, False]
    assert reason_once(unversioned) == "tasks carry it"
    assert reason_once(lambda: dead_letter(site, later.delay().parent)) == "tasks carry it"
    assert (
        reason_once(lambda: dead_letter(site, old.tasks["mail.send"].delay("ann"))) == "dead letters carry it"
    )
    assert "live worker" in reason_once(lambda: pretend_worker(site, "old", ["celery"], {"mail.send": [1]}))
    assert reason_once(lambda: console("contracts", "pin", "mail.send", 1)) == "it is pinned"


def test_a_version_that_only_a_chain_step_carries_is_not_forgotten(site, old, console):
    chain(old.tasks["echo"].s(), old.tasks["mail.log"].s("tag")).delay()
    assert "chain step" in console("contracts", "forget", "mail.log", 1, code=1)
    site.query("TRUNCATE workhorse.message")
    console("contracts", "forget", "mail.log", 1)
    assert [use["version"] for use in uses(console, "mail.log")] == [2]


def test_a_version_that_a_step_may_carry_unlabelled_or_pickled_is_not_forgotten(site, app, old, console):
    step = {"task": "mail.log", "args": ["tag"], "kwargs": {}, "subtask_type": None, "options": {}}
    app.tasks["echo"].delay()
    site.query("UPDATE workhorse.message SET body = %s", json.dumps([[], {}, {"callbacks": [step]}]).encode())
    assert "chain step" in console("contracts", "forget", "mail.log", 1, code=1)
    site.query("TRUNCATE workhorse.message")
    old.tasks["echo"].apply_async(link=old.tasks["mail.log"].s("tag"), serializer="pickle")
    assert "pickled" in console("contracts", "forget", "mail.log", 1, code=1)
    assert [use["version"] for use in uses(console, "mail.log")] == [1, 2]


def test_an_unknown_task_or_version_is_named(console):
    assert "No contract is stored for mail.sned" in console("contracts", "list", "mail.sned", code=4)
    assert "it has [1, 2]" in console("contracts", "pin", "mail.send", 3, code=4)
    assert "not a version" in console("contracts", "pin", "mail.send", "1 OR 1", code=2)
