"""Messages of a version or a name that a worker lacks."""

import signal

import psycopg
import pytest
from celery import chord
from celery.exceptions import ChordError, NotRegistered, TaskRevokedError

from celery_workhorse import ContractUnavailableError
from celery_workhorse.dashboard import create_app
from celery_workhorse.db.sql_files import qualify
from tests.support import libpq_url, wait_until
from tests.support.operating import copy_messages, url_only
from tests.system.operators.releases import MODULE, received

BLOCKED = "tasks_view WHERE state = 'blocked'"


def old_worker(site, **settings):
    return site.worker(MODULE, "--pool=solo", release="one", **settings)


def test_a_backlog_is_set_aside_holds_up_nothing_and_is_shown_as_stuck(site):
    new, console = site.app(MODULE, release="two"), url_only(site)
    new.tasks["mail.send"].delay("ann")
    copy_messages(site, 14_999)
    new.send_task("renamed")
    copy_messages(site, 14_999)
    site.query("UPDATE workhorse.message SET enqueued_at = now() - interval '3 hours'")
    ordinary = new.tasks["echo"].delay("through")

    old_worker(site)
    assert ordinary.get(timeout=30) == "through"
    assert site.count(BLOCKED) == 30_000
    # Nearly all were blocked without being delivered, and none was delivered twice.
    assert site.query("SELECT max(deferrals), sum(deferrals) < 100 FROM workhorse.message") == [(1, True)]

    status = console.json("status")
    assert sorted((one["blocked_on"], one["messages"], one["stuck"]) for one in status["blocked"]) == [
        ("needs task renamed", 15_000, True),
        ("needs version 2 of mail.send", 15_000, True),
    ]
    assert {round(one["wait_seconds"] / 3600) for one in (*status["blocked"], *status["queues"])} == {3}
    assert "15,000  3h    stuck" in console("status")
    findings = console.json("doctor", code=1)["findings"]
    assert [(one["check"], "stuck, and the first has waited 3h" in one["trouble"]) for one in findings] == [
        ("unknown_version", True),
        ("unknown_task", True),
    ]
    browser = create_app(site.url, password=None).test_client()
    metrics = browser.get("/metrics").text
    assert 'workhorse_stuck_messages{blocked_on="needs task renamed",queue="celery"} 15000' in metrics
    assert 'workhorse_stuck_wait_seconds{blocked_on="needs task renamed",queue="celery"} 108' in metrics
    assert browser.get("/").text.count(">stuck<") == 2


def test_a_new_worker_takes_them_in_order_of_priority_beside_the_old_one(site):
    site.settings["broker_transport_options"] = {"priority_order": "high_first"}
    send = site.app(MODULE, release="two").tasks["mail.send"]
    results = [send.apply_async([f"user{n}"], priority=n % 2) for n in range(40)]
    results.append(send.map(["mapped"]).delay())
    old = old_worker(site)
    wait_until(lambda: site.count(BLOCKED) == 41)
    assert "version 2 of mail.send, which is in 41 messages" in url_only(site)("doctor", code=1)
    deferrals = old.log.count("deferred for one that has")

    site.worker(MODULE, "--pool=solo", release="two")
    for result in results:
        result.get(timeout=30)
    names = [call["recipient"] for call in received(site)]
    assert names == [f"user{n}" for first in (1, 0) for n in range(first, 40, 2)] + ["mapped"]
    assert old.log.count("deferred for one that has") == deferrals


def test_the_wait_ends_at_the_limit_but_not_while_a_live_worker_could_run_it(site):
    site.settings["workhorse_defer_seconds"] = 1
    new = site.app(MODULE, release="two")
    busy = site.worker(MODULE, "--pool=solo", release="two")
    busy.signal_all(signal.SIGSTOP)
    old_worker(site)
    waiting = new.tasks["mail.send"].delay("ann")
    wait_until(lambda: site.count(BLOCKED) == 1)

    # These were blocked later, so the first has been past the limit too.
    for unknown in (
        new.send_task("renamed"),
        new.signature("celery.map", kwargs={"task": {"task": "gone"}, "it": [1]}).delay(),
    ):
        with pytest.raises(NotRegistered):
            unknown.get(timeout=30)
    assert [one["stuck"] for one in url_only(site).json("status")["blocked"]] == [False]
    busy.signal_all(signal.SIGCONT)
    assert waiting.get(timeout=30)["sent"] == "ann"

    busy.stop()
    with pytest.raises(ContractUnavailableError):
        new.tasks["mail.send"].delay("bob").get(timeout=30)


def test_a_blocked_task_can_be_cancelled_and_its_chord_then_fails(site):
    new = site.app(MODULE, release="two")
    newer = new.tasks["mail.send"].delay("ann")
    body = chord([new.signature("renamed"), new.tasks["echo"].s(1)], new.tasks["total"].s()).delay()
    unknown = body.parent.results[0]
    old_worker(site)
    wait_until(lambda: site.count(BLOCKED) == 2)

    url_only(site)("tasks", "cancel", newer.id, unknown.id)
    for result, error in ((newer, TaskRevokedError), (unknown, TaskRevokedError), (body, ChordError)):
        assert isinstance(result.get(timeout=30, propagate=False), error)
    assert (site.count("attempts_view WHERE outcome = 'revoked'"), site.count("dead_letter")) == (2, 0)


def test_a_paused_queue_keeps_its_blocked_messages(site):
    new, console = site.app(MODULE, release="two"), url_only(site)
    result = new.tasks["mail.send"].delay("ann")
    old_worker(site)
    wait_until(lambda: site.count(BLOCKED) == 1)
    console("queues", "pause", "celery")
    site.worker(MODULE, "--pool=solo", "--queues=celery,other", release="two")
    new.tasks["echo"].apply_async(queue="other").get(timeout=30)
    assert site.count(BLOCKED) == 1
    console("queues", "resume", "celery")
    assert result.get(timeout=30)["sent"] == "ann"


@pytest.mark.parametrize("statistics", ["stale", "fresh"])
def test_a_poll_reads_few_pages_however_many_are_blocked(site, statistics):
    site.app().send_task("renamed")
    site.query("ALTER TABLE workhorse.message SET (autovacuum_enabled = false); ANALYZE")
    copy_messages(site, 10_000)
    site.query(
        "UPDATE workhorse.message SET due_at = 'infinity', "
        "blocked_on = 'needs task', blocked_value = '{renamed}'"
    )
    if statistics == "fresh":
        site.query("ANALYZE")
    poll = "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT * FROM workhorse.peek('{celery}', 3600)"
    with psycopg.connect(libpq_url(site.url), autocommit=True) as connection:
        # The first poll also reads the catalog, and marks the index entries that are dead.
        plans = [connection.execute(qualify(poll, "workhorse")).fetchone()[0][0]["Plan"] for _ in range(2)]
    assert plans[1]["Shared Hit Blocks"] + plans[1]["Shared Read Blocks"] < 200
