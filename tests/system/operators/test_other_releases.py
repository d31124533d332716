"""Calls of tasks without a contract, when producer and worker are of different releases."""

import pytest
from celery import chord
from celery.exceptions import TaskRevokedError

from celery_workhorse import ContractUnavailableError
from celery_workhorse.dashboard import create_app
from tests.support import wait_until
from tests.support.operating import Console, copy_messages, url_only
from tests.system.operators.changed_functions import MODULE

BLOCKED = "tasks_view WHERE state = 'blocked'"


def tasks_of(site, release):
    return site.app(MODULE, release=release).tasks


def worker(site, release):
    return site.worker(MODULE, "--pool=solo", release=release)


def reasons(site):
    return {one["blocked_on"]: one["messages"] for one in url_only(site).json("status")["blocked"]}


@pytest.mark.parametrize("taker", [2, 3])
def test_a_new_optional_argument_waits_on_every_route_for_a_worker_that_takes_it(site, taker):
    tasks = tasks_of(site, 2)
    mail, echo, callback = tasks["mail"], tasks["echo"], tasks["mail"].s(cc="bob")
    old = worker(site, 1)
    assert mail.delay("ann").get(timeout=30) == ["old", "ann"]
    linked = callback.freeze()
    echo.apply_async(["ann"], link=callback)
    waiting = [
        mail.delay("ann", cc="bob"),
        mail.delay("ann", "bob"),
        mail.app.send_task("mail", ["ann", "bob"], compression="gzip"),
        (echo.s("ann") | mail.s(cc="bob")).delay(),
        (echo.s() | echo.si("ann") | mail.s("bob")).delay(),
        linked,
    ]
    joined, mapped = chord([echo.s("ann")], mail.s("bob")).delay(), mail.starmap([("ann", "bob")]).delay()
    later_version, wider_model = tasks["charge"].delay(500), tasks["print"].delay({"format": "html"})
    assert tasks["print"].delay({"format": "text"}).get(timeout=30) == "text"
    wait_until(lambda: site.count(BLOCKED) == 10)
    found = reasons(site)
    assert [found.pop(reason) for reason in list(found) if "model for parameter letter #" in reason] == [1]
    assert found == {
        "needs parameter cc of mail": 3,
        "needs positional parameter 2 (cc) of mail": 5,
        "needs contract for task charge": 1,
    }

    worker(site, taker)
    label = "new" if taker == 2 else "newest"
    assert [result.get(timeout=30) for result in waiting] == [[label, "ann", "bob"]] * len(waiting)
    assert (joined.get(timeout=30), mapped.get(timeout=30)) == (
        [label, ["ann"], "bob"],
        [[label, "ann", "bob"]],
    )
    assert (later_version.get(timeout=30), wider_model.get(timeout=30)) == ("500 cents", "html")
    assert (site.count("dead_letter"), "Traceback" in old.log) == (0, False)


@pytest.mark.parametrize("cure", [1, 3], ids=["rollback", "contract"])
def test_a_call_that_a_release_has_broken_is_not_run_wrongly_and_outlasts_it(site, cure):
    sent = tasks_of(site, 1)["transfer"].delay("ann", "bob")
    said = Console(site.app(MODULE, release=2))("contracts", "check", code=1)
    assert "1 queued call would fail: A worker would set it aside, since it needs the positional" in said
    broken = worker(site, 2)
    wait_until(lambda: site.count(BLOCKED) == 1)
    broken.stop()
    worker(site, cure)
    assert sent.get(timeout=30) == "ann to bob"


def test_a_backlog_is_set_aside_and_shown_as_stuck_with_no_value(site):
    tasks, console = tasks_of(site, 2), url_only(site)
    first = tasks["mail"].delay("ann", cc="canary")
    copy_messages(site, 4999)
    ordinary = tasks["mail"].delay("through")
    old = worker(site, 1)
    assert ordinary.get(timeout=30) == ["old", "through"]
    wait_until(lambda: site.count(BLOCKED) == 5000)
    # Nearly all were blocked without being delivered.
    assert site.query("SELECT max(deferrals), sum(deferrals) < 100 FROM workhorse.message") == [(1, True)]

    browser = create_app(site.url, password=None).test_client()
    metrics, page = browser.get("/metrics").text, browser.get("/").text
    assert 'workhorse_stuck_messages{blocked_on="needs parameter cc of mail",queue="celery"} 5000' in metrics
    status, doctor = console("status"), console("doctor", code=1)
    assert (">stuck<" in page, "stuck" in status, "5,000 messages" in doctor) == (True, True, True)
    for text in (metrics, page, status, doctor, old.wait_for_log("deferred for a worker that takes it")):
        assert ("parameter cc of mail" in text, "canary" in text) == (True, False)
    console("tasks", "cancel", first.id)
    with pytest.raises(TaskRevokedError):
        first.get(timeout=30)


def test_the_wait_ends_at_the_limit_and_a_producer_without_the_code_gets_no_wait(site):
    site.settings["workhorse_defer_seconds"] = 2
    tasks = tasks_of(site, 2)
    worker(site, 1)
    with pytest.raises(TypeError, match="'cc'"):
        site.app().send_task("mail", ["ann"], {"cc": "bob"}).get(timeout=30)
    with pytest.raises(TypeError, match="'nobody_takes'"):
        tasks["mail"].app.send_task("mail", ["ann"], {"nobody_takes": 1}).get(timeout=30)
    for damaged in (7, "", "(to to);1", "(to, cc=...);x", ";" * 9):
        sent = site.app().send_task("mail", ["ann"], headers={"workhorse_call": damaged})
        assert sent.get(timeout=30) == ["old", "ann"]
    assert "deferred" not in site.processes[0].wait_for_log("succeeded")

    expected = [
        (tasks["mail"].delay("ann", cc="bob"), TypeError, "unexpected keyword argument 'cc'"),
        (tasks["transfer"].delay("bob", "ann"), TypeError, r"positional parameter 1 \(target\)"),
        (tasks["charge"].delay(500), ContractUnavailableError, "no contract"),
    ]
    wait_until(lambda: site.count(BLOCKED) == 3)
    for result, error, text in expected:
        with pytest.raises(error, match=text):
            result.get(timeout=30)
    wait_until(lambda: site.count("dead_letter") == 5)


def test_a_call_that_the_gate_cannot_try_is_judged_by_what_workers_recorded(site):
    def gate(release, *options, code):
        return Console(site.app(MODULE, release=release))("contracts", "check", *options, code=code)

    lock = site.folder / "lock"
    gate(1, "--lock", lock, "--update", code=0)
    tasks = tasks_of(site, 1)
    tasks["export"].apply_async(["orders"], {"tenant": 1}, countdown=3600)
    tasks["echo"].apply_async(countdown=3600)
    said = gate(1, code=1)
    assert ("No worker has recorded its parameters" in said, "Not proved. Tried 1 call." in said) == (
        True,
        True,
    )
    assert "Safe to deploy. Tried 1 call." in gate(1, "--baseline", lock, code=0)
    assert "'layout' is new and required" in gate(2, "--baseline", lock, code=1)

    worker(site, 1).stop()
    assert "Safe to deploy. Tried 1 call." in gate(1, code=0)
    said = gate(2, code=1)
    assert "unproved: Could not try 1 call of export, because WithTenant.__call__ decides" in said
    assert ("'layout' is new and required" in said, "Not proved. Tried 1 call." in said) == (True, True)
