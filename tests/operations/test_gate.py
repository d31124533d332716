import pytest
from celery import chain, chord

from tests.support.operating import Console, dead_letter
from tests.system.operators.releases import MODULE


def problems(site, release, *options, code=1):
    verdict = Console(site.app(MODULE, release=release)).json("contracts", "check", *options, code=code)
    return [(problem["kind"], problem["task"], problem["version"]) for problem in verdict["problems"]]


def test_a_sound_release_passes_and_nothing_is_written(site):
    old = site.app(MODULE, release="one")
    old.tasks["mail.send"].delay("ann")
    chain(old.tasks["echo"].s(), old.tasks["mail.send"].si("bob"), old.tasks["mail.log"].s("tag")).delay()
    tables = ("message", "contract_version", "contract_policy", "audit")
    before = [site.query(f"SELECT t::text FROM workhorse.{table} t") for table in tables]
    verdict = Console(site.app(MODULE)).json("contracts", "check")
    assert (verdict["problems"], verdict["tried"]) == ([], 4)
    assert verdict["not_tried"] == [
        "1 step of mail.log, in the argument that an earlier task has yet to return."
    ]
    assert [site.query(f"SELECT t::text FROM workhorse.{table} t") for table in tables] == before


def test_an_edited_version_is_refused(site, app):
    said = Console(site.app(MODULE, release="edited"))("contracts", "check", code=1)
    assert "edited: Version 1 of mail.send differs from the stored one in: payload" in said


WRAPPER_TASKS = {
    "queued": lambda site, send, echo: send.delay("ann"),
    "scheduled": lambda site, send, echo: send.apply_async(["ann"], countdown=3600),
    "dead": lambda site, send, echo: dead_letter(site, send.delay("ann")),
    "chain step": lambda site, send, echo: chain(echo.s(), send.s()).apply_async(compression="gzip"),
    "chord body": lambda site, send, echo: chord([echo.s(), echo.s()], send.si("ann")).delay(),
    "dead letter's callback": lambda site, send, echo: dead_letter(
        site, echo.apply_async(link=send.si("ann"))
    ),
    "map": lambda site, send, echo: send.map(["ann"]).delay(),
    "pin": lambda site, send, echo: Console(site.app())("contracts", "pin", "mail.send", 1),
}


@pytest.mark.parametrize("carrier", WRAPPER_TASKS)
def test_a_version_may_be_dropped_only_when_nothing_carries_it(site, old, carrier):
    assert problems(site, "dropped", code=0) == []
    WRAPPER_TASKS[carrier](site, old.tasks["mail.send"], old.tasks["echo"])
    assert problems(site, "dropped") == [("dropped", "mail.send", 1)]


def test_a_cancelled_task_needs_no_code(site, old, console):
    console("tasks", "cancel", old.tasks["mail.send"].delay("ann").id)
    assert problems(site, "dropped", code=0) == []


def test_a_task_that_the_code_lacks_is_a_drop_unless_it_is_another_apps(site, app):
    app.send_task("billing.charge")
    assert problems(site, "two") == [("dropped", "billing.charge", None)]
    assert problems(site, "two", "--ignore", "billing.*", code=0) == []


def test_the_dry_run_finds_the_real_payload_that_a_migration_fails_on(site, old):
    send = old.tasks["mail.send"]
    send.delay("ann", "hunter2", "a note")
    assert problems(site, "bad_migration", code=0) == []
    direct = send.delay("bob", "hunter2")
    inside = chain(old.tasks["echo"].s(), send.si("eve", "hunter2")).delay().parent

    said = Console(site.app(MODULE, release="bad_migration"))("contracts", "check", code=1)
    assert (
        "1 queued call, 1 embedded signature would fail: The step of mail.send from version 1 to version 2"
        in said
    )
    assert f"As in: {direct.id} {inside.id}" in said
    assert "hunter2" not in said


def test_without_the_apps_code_it_does_not_pass(site, app):
    # A process of its own: in this one, other tests' shared tasks reach every app.
    done = site.celery(None, "workhorse", "contracts", "check")
    assert (done.returncode, "-A APP" in done.stderr) == (2, True)
