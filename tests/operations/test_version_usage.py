import json
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain

from celery_workhorse import Contract, ContractTask, Version
from celery_workhorse.operations.context import Admin
from celery_workhorse.operations.versions import version_references, version_usage
from tests.support.operating import Console, copy_messages, dead_letter, pretend_worker
from tests.system.contracts import renamed_app
from tests.system.operators.releases import MODULE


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
    assert reason_once(lambda: dead_letter(site, later.delay().parent)).startswith("a chain step")
    assert (
        reason_once(lambda: dead_letter(site, old.tasks["mail.send"].delay("ann"))) == "dead letters carry it"
    )
    assert "live worker" in reason_once(lambda: pretend_worker(site, "old", ["celery"], {"mail.send": [1]}))
    assert reason_once(lambda: console("contracts", "pin", "mail.send", 1)) == "it is pinned"


@pytest.mark.parametrize("as_step", [False, True])
def test_a_version_is_not_forgotten_while_a_downgraded_call_keeps_its_payload(site, app, console, as_step):
    call = app.tasks["mail.send"].si("ann")
    (chain(app.tasks["echo"].s(), call) if as_step else call).delay()
    console("contracts", "pin", "mail.send", 1)
    Console(app)("contracts", "rollback", "mail.send", "--to", 1)
    assert "a downgraded call keeps" in console("contracts", "forget", "mail.send", 2, "--force", code=1)
    site.query("TRUNCATE workhorse.message")
    console("contracts", "forget", "mail.send", 2, "--force")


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


def test_a_version_that_a_message_of_a_previous_name_carries_is_not_safe(site):
    site.app(renamed_app.MODULE, test_release=1).tasks["old.charge"].delay(1)
    console = Console(site.app(renamed_app.MODULE, test_release=2))
    console("contracts", "sync")
    assert uses(console, "new.charge")[0]["needed_because"] == "tasks carry it"


def test_a_worker_that_has_the_name_of_a_newer_one_still_counts(site, app, console):
    site.worker(MODULE, "--pool=solo", "--hostname=same@test", release="one")
    site.worker(MODULE, "--pool=solo", "--hostname=same@test", release="two")
    first = uses(console)[0]
    assert (first["safe_to_retire"], first["workers"]) == (False, ["same@test", "same@test"])
    assert "last version of a live worker, same@test" in console(
        "contracts", "forget", "mail.send", 1, code=1
    )


def test_a_version_that_was_sent_within_a_day_is_not_safe_even_with_no_history(site, app, old, console):
    site.worker(MODULE, "--pool=solo", release="two", workhorse_history="off")
    assert uses(console)[0]["safe_to_retire"]
    before = datetime.now(timezone.utc)
    old.tasks["mail.send"].delay("ann").get(timeout=30)

    for _ in ("before it is counted in the totals", "and after"):
        first = uses(console)[0]
        assert "enqueued within the last day, at about 20" in first["needed_because"]
        assert abs(datetime.fromisoformat(first["last_enqueued_at"]) - before) < timedelta(seconds=90)
        assert "--force" in console("contracts", "forget", "mail.send", 1, code=1)
        site.internal("SELECT workhorse.count_attempts()")
    site.query("UPDATE workhorse.attempt_total SET minute = minute - interval '1 day'")
    assert uses(console)[0]["safe_to_retire"]
    console("contracts", "forget", "mail.send", 1)


def test_a_signature_is_found_behind_any_number_of_other_canvases(site, app, old, console):
    chain(app.tasks["echo"].s(), app.tasks["echo"].s()).delay()
    copy_messages(site, 5200)
    chain(old.tasks["echo"].s(), old.tasks["mail.send"].si("ann")).delay()
    assert (uses(console)[0]["embedded"], uses(console, "mail.log")[0]["safe_to_retire"]) == (1, True)


def test_a_large_backlog_is_estimated_and_nothing_is_called_safe_until_all_of_it_is_read(
    site, app, old, console, monkeypatch
):
    monkeypatch.setattr(version_references, "_SMALL_ROWS", 1000)
    monkeypatch.setattr(version_references, "_SAMPLED_PAGES", 300)
    app.tasks["mail.send"].delay("ann")
    copy_messages(site, 4000)
    chain(app.tasks["echo"].s(), app.tasks["mail.send"].si("ann")).delay()
    copy_messages(site, 2000)
    log, send = version_usage.listing(Admin.of(app))
    assert (send.exact, log.versions[0].safe_to_retire) == (False, False)
    assert "only a sample" in log.versions[0].needed_because
    assert [send.versions[1].queued, send.versions[1].embedded] == pytest.approx([4001, 2001], rel=0.25)
    for words in (("contracts", "list"), ("contracts", "show", "mail.send", 2)):
        answers = (console.at_terminal(*words), console.at_terminal(*words, "--exact"), console(*words))
        assert ["estimates" in answer for answer in answers] == [True, False, False]

    log, send = console.json("contracts", "list")["contracts"]
    assert (send["exact"], log["versions"][0]["safe_to_retire"]) == (True, True)
    assert [send["versions"][1][kind] for kind in ("queued", "embedded")] == [4001, 2001]
    # One message that a sample would miss.
    monkeypatch.setattr(version_references, "_SAMPLED_PAGES", 1)
    chain(old.tasks["echo"].s(), old.tasks["mail.log"].s("tag")).delay()
    assert "chain step" in console("contracts", "forget", "mail.log", 1, code=1)


def test_a_version_is_shown_with_its_changes_its_steps_and_all_that_needs_it(site, app, old, console):
    old.tasks["mail.send"].delay("ann")
    first = console.json("contracts", "show", "mail.send", 1)
    assert (first["previous"], first["changes"], first["migration"]) == (None, [], None)
    assert [reason[:14] for reason in first["needed_because"]] == ["tasks carry it", "it was enqueue"]
    second = Console(app).json("contracts", "show", "mail.send", 2)
    assert (second["migration"], second["downgrade"]) == ("function", "function")
    assert "The payload's size limit goes from 2,000 bytes to the default." in second["changes"]
    assert "The argument 'to' is gone." in console("contracts", "show", "mail.send", 2)


def test_a_worker_can_run_a_version_only_if_it_consumes_a_queue_of_the_task(site, app, console):
    site.worker(MODULE, "--pool=solo", "--queues=reports", release="two")
    assert [use["workers"] for use in uses(Console(app))] == [[], []]
    app.tasks["mail.send"].delay("ann")
    assert [use["workers"] for use in uses(console)] == [[], []]
    assert console.json("contracts", "show", "mail.send", 2)["usage"]["workers"] == []

    site.query("TRUNCATE workhorse.message")
    app.tasks["mail.send"].apply_async(["ann"], queue="reports").get(timeout=30)
    pretend_worker(site, "elsewhere", ["celery"], {"mail.send": [1, 2]})
    assert uses(console)[1]["workers"] == ["worker1@test"]


def order_schema(zip_type="integer", name="address", more=None, **rules):
    return {
        "type": "object",
        "properties": {"to": {"$ref": f"#/$defs/{name}"}, **(more or {})},
        "$defs": {name: {"properties": {"zip": {"type": zip_type}, "next": {"$ref": f"#/$defs/{name}"}}}},
        **rules,
    }


NOTE = {"note": {"type": "string"}}
IS_NEW, HAS_CHANGED = "The argument 'note' is new, and optional.", "The argument 'to' has another schema."


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        (order_schema(), order_schema("string", more=NOTE), [HAS_CHANGED, IS_NEW]),
        (order_schema(), order_schema(name="renamed", more=NOTE), [IS_NEW]),
        (
            order_schema(),
            order_schema(more=NOTE, additionalProperties=False),
            [IS_NEW, "The rules for the payload as a whole differ."],
        ),
        (
            {"allOf": [{"properties": {"to": {"type": "integer"}}}]},
            {"allOf": [{"properties": {"to": {"type": "string"}, **NOTE}}]},
            [HAS_CHANGED, IS_NEW],
        ),
        (
            {"properties": {"to": {"description": "Who"}}, "required": ["to"]},
            {"properties": {"to": {"description": "Whom"}}, "required": ["to", "note"]},
            ["The argument 'note' is new, and required."],
        ),
    ],
)
def test_every_change_of_a_version_is_named_and_nothing_else(site, before, after, changes):
    app = site.app()
    contract = Contract(
        Version(1, payload=before), Version(2, payload=after, migrate=lambda payload: payload)
    )

    @app.task(name="ship", base=ContractTask, contract=contract)
    def ship(to=None, note=None): ...

    console = Console(app)
    console("contracts", "sync")
    assert console.json("contracts", "show", "ship", 2)["changes"] == changes
