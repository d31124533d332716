"""The limit ``Ordered``, with real workers."""

import itertools
import random
import re
import time

import psycopg
import pytest
from celery import group

from celery_workhorse import ContractDefinitionError, ContractTask, Operator, Ordered, publish_on
from celery_workhorse.dashboard import create_app
from celery_workhorse.db import housekeeping
from celery_workhorse.db.database import Database
from celery_workhorse.testing import Broker
from tests.support import libpq_url, wait_until
from tests.support.operating import url_only
from tests.system.faults.helpers import late_ack
from tests.system.flow.tasks import (
    MODULE,
    labels,
    most_at_once,
    open_gate,
    runs,
    wait_until_no_slot_is_held,
)

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    # Polling never comes to the rescue.
    shared_site.settings.update(broker_transport_options={"poll_seconds": 600}, test_countdown=0.3)
    shared_site.worker(MODULE, "--concurrency=3", "--queues=celery,other", wait=False)
    shared_site.worker(MODULE, "--concurrency=3", "--pool=threads", "--queues=celery,third")
    wait_until(lambda: shared_site.count("workers_view") == 2)
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


def finish(results):
    return [result.get(timeout=60) for result in results]


def runnable(site):
    return site.query("SELECT sum(runnable) FROM workhorse.queues_view")[0][0]


def test_neither_a_retry_nor_a_priority_a_queue_or_a_countdown_changes_the_order(shared_site, app, key):
    ordered, other = app.tasks["ordered"], app.tasks["ordered_too"]
    finish(
        [
            ordered.delay(key, 1, "retry"),
            ordered.apply_async((key, 2), priority=9),
            other.apply_async((key, 3, "retry"), queue="third"),
            ordered.apply_async((key, 4), countdown=1),
            other.apply_async((key, 5), queue="other", priority=3),
            other.delay(key, 6),
            ordered.delay(key, 7),
        ]
    )
    assert labels(shared_site, key) == [1, 1, 2, 3, 3, 4, 5, 6, 7]
    assert most_at_once(runs(shared_site, key=key)) == 1
    wait_until_no_slot_is_held(shared_site)


def test_calls_from_sql_and_from_a_program_without_the_code_keep_their_places(shared_site, app, key):
    stranger = shared_site.app()

    def by_sql(*values):
        call = "SELECT workhorse.enqueue('ordered', jsonb_build_object('key', %s::text, 'label', %s::int))"
        connection.execute(call, values)

    ways = [by_sql, app.tasks["ordered"].delay, lambda *values: stranger.send_task("ordered", values)]
    dice = random.Random(1)
    with psycopg.connect(libpq_url(shared_site.url)) as connection, publish_on(connection):
        for number in range(60):
            dice.choice(ways)(key, number)
    wait_until_no_slot_is_held(shared_site)
    assert labels(shared_site, key) == list(range(60))


def test_a_dead_letter_holds_its_key_and_no_other_until_it_is_redriven(shared_site, app, key):
    ordered, console = app.tasks["ordered"], url_only(shared_site)
    first = ordered.delay(key, 1, f"fail until:{key}")
    later = [ordered.delay(key, number) for number in (2, 3)]
    wait_until(first.failed)
    assert ordered.delay("another", "ran").get(timeout=60) == "ran"
    wait_until(lambda: runnable(shared_site) == 0)

    (finding,) = [one for one in console.json("doctor", code=1)["findings"] if one["check"] == "held_key"]
    assert first.id in finding["trouble"]
    assert "2 later calls" in finding["trouble"]
    assert f"the dead letter {first.id}" in console("tasks", "show", later[1].id)

    shared_site.query("UPDATE workhorse.dead_letter SET died_at = now() - interval '1 year'")
    housekeeping.prune_history(Database.at(shared_site.url))
    assert (shared_site.count("dead_letter"), labels(shared_site, key)) == (1, [1])

    console("dead", "redrive", first.id)
    wait_until(lambda: len(labels(shared_site, key)) == 2 and shared_site.count("dead_letter") == 1)
    open_gate(shared_site, key)
    console("dead", "redrive", first.id)
    finish(later)
    assert labels(shared_site, key) == [1, 1, 1, 2, 3]
    wait_until_no_slot_is_held(shared_site)


def test_the_next_call_goes_on_after_a_discard_or_a_cancel(shared_site, app, key):
    ordered, console = app.tasks["ordered"], url_only(shared_site)
    failed, scheduled = ordered.delay(key, 1, "fail"), ordered.apply_async((key, 2), countdown=3600)
    third, last = ordered.delay(key, 3), ordered.delay(key, 4)
    wait_until(failed.failed)
    console("tasks", "cancel", third.id)
    assert re.search(r"OPERATOR +ACTION\n.* cancel\n", console("tasks", "show", third.id))
    question = (
        create_app(shared_site.url, password=None).test_client().get(f"/dead?confirm=discard&id={failed.id}")
    )
    assert "later calls go on without it" in question.text
    assert "later calls go on without it" in console("dead", "discard", failed.id, "--yes")
    wait_until(lambda: third.ready() and runnable(shared_site) == 0)
    assert f"the earlier call {scheduled.id}" in console("tasks", "show", last.id)
    # The workers have stopped looking by then, so only a notification brings them back.
    time.sleep(1)
    scheduled.revoke()
    finish([last])
    assert labels(shared_site, key) == [1, 4]
    wait_until_no_slot_is_held(shared_site)


def test_with_skip_the_next_call_goes_on_and_a_redrive_comes_last(shared_site, app, key):
    skipping = app.tasks["skipping"]
    failed = skipping.delay(key, 1, f"fail until:{key}")
    skipping.delay(key, 2, f"gate:{key}")
    skipping.delay(key, 3)
    wait_until(lambda: labels(shared_site, key) == [1, 2])
    url_only(shared_site)("dead", "redrive", failed.id)
    open_gate(shared_site, key)
    wait_until_no_slot_is_held(shared_site)
    assert labels(shared_site, key) == [1, 2, 3, 1]


def test_a_call_that_commits_late_does_not_come_between_the_attempts_of_another(shared_site, app, key):
    ordered = app.tasks["ordered"]
    with psycopg.connect(libpq_url(shared_site.url)) as connection:
        with publish_on(connection):
            ordered.delay(key, "late")
        first = ordered.delay(key, "first", f"fail until:{key}")
        wait_until(first.failed)
    open_gate(shared_site, key)
    url_only(shared_site)("dead", "redrive", first.id)
    wait_until_no_slot_is_held(shared_site)
    assert labels(shared_site, key) == ["first", "first", "late"]


def test_a_paused_call_whose_key_is_not_worked_out_yet_keeps_its_place(shared_site, app, key):
    operator = Operator(shared_site.url)
    operator.pause(task="ordered")
    first = shared_site.app().send_task("ordered", (key, 1))
    wait_until(lambda: shared_site.count("tasks_view WHERE blocked_on = 'paused'"))
    later = app.tasks["ordered_too"].delay(key, 2)
    assert app.tasks["ordered_too"].delay("another", "ran").get(timeout=20) == "ran"
    operator.resume(task="ordered")
    finish([first, later])
    assert labels(shared_site, key) == [1, 2]
    wait_until_no_slot_is_held(shared_site)


def test_so_does_one_that_waits_for_a_worker_with_its_task(site):
    site.worker(None, "--pool=solo", "--queues=other")
    worker = site.worker(MODULE, "--pool=solo")
    first = site.app().send_task("ordered", ("key", 1), queue="other")
    wait_until(lambda: site.count("tasks_view WHERE state = 'blocked'"))
    app = site.app(MODULE)
    later = app.tasks["ordered"].delay("key", 2)
    wait_until(lambda: labels(site, "key") or site.count("message WHERE blocked_on = 'order'"))
    app.control.add_consumer("other", destination=[worker.hostname])
    finish([first, later])
    assert labels(site, "key") == [1, 2]


def test_a_retry_keeps_the_head_under_an_encryption_key_that_is_new_since_its_enqueue(site):
    old, both = ({"workhorse_encryption_keys": keys} for keys in (["A" * 43], ["A" * 43, "B" * 42 + "A"]))
    site.app(MODULE, **old).tasks["ordered"].delay("key", 1, "retry")
    last = site.app(MODULE, **both).tasks["ordered"].delay("key", 2)
    site.worker(MODULE, "--pool=solo", **both)
    last.get(timeout=20)
    assert labels(site, "key") == [1, 1, 2]


def test_a_backlog_from_before_the_limit_runs_in_order(site):
    before = site.app(MODULE)
    group(before.tasks["changing"].s("key", number) for number in range(40)).delay()
    limits = {"test_limits": [Ordered(by=["key"])]}
    site.app(MODULE, **limits).tasks["changing"].delay("key", 40)
    site.worker(MODULE, "--pool=threads", "--concurrency=4", **limits)
    wait_until_no_slot_is_held(site)
    assert labels(site, "key") == list(range(41))


def test_the_plugin_keeps_the_order(site):
    app = site.app(MODULE)
    with Broker(app, site.url) as broker:
        app.tasks["ordered"].delay("a", 1, "retry")
        app.tasks["ordered"].delay("a", 2)
        app.tasks["ordered"].delay("b", 3)
        assert [call.payload["label"] for call in broker.startable()] == [1, 3]
        broker.drain()
    assert labels(site, "a") == [1, 1, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"limits": [Ordered(by=["kye"])]}, "Did you mean 'key'"),
        ({"limits": [Ordered(on_failure="stop")]}, '"hold" or "skip"'),
        ({"limits": [Ordered(), Ordered(by=["key"])]}, "only one order"),
        ({"limits": [Ordered()], "dead_letter": False}, "the dead letter that holds a key"),
    ],
)
def test_a_faulty_order_is_refused_where_it_is_defined(site, options, cause):
    app = site.app()
    app.finalize()

    def job(key): ...

    with pytest.raises(ContractDefinitionError, match=cause):
        app.task(job, base=ContractTask, **options)


@pytest.mark.faults
@pytest.mark.timeout(900)
@pytest.mark.parametrize("acks_late", [True, False])
def test_a_thousand_keys_keep_their_order_through_every_fault(own_site, server, acks_late):
    site, dice, keys, calls = own_site, random.Random(1), 1000, 5
    # A lease that a busy machine cannot outlast: a worker that loses one does run beside its successor.
    late_ack(site, lease_seconds=10)
    site.settings.update(task_acks_late=acks_late, task_ignore_result=True)
    workers = [site.worker(MODULE, f"--pool={pool}") for pool in ("prefork", "prefork", "threads", "threads")]
    ordered, console = site.app(MODULE).tasks["ordered"], url_only(site)
    ways = {0: 80, 0.1: 5, "retry": 10, "fail until:fixed": 5}
    group(
        ordered.s(key, label, dice.choices(list(ways), list(ways.values()))[0]).set(
            priority=dice.randrange(3)
        )
        for label in range(calls)
        for key in range(keys)
    ).delay()
    trace = site.folder / "flow.runs"

    def make_progress():
        goal = 600 + (trace.read_text().count("\n") if trace.exists() else 0)
        wait_until(lambda: trace.exists() and trace.read_text().count("\n") >= goal, 120)

    for number in range(4):
        make_progress()
        workers[number].kill()
        workers[number] = site.worker(MODULE, wait=False)
        if number == 1:
            make_progress()
            server.stop("immediate")
            server.start()
            wait_until(lambda: site.count("workers_view") >= 3, 60)
    assert site.count("ordered_call WHERE letter_id IS NOT NULL") > 0
    open_gate(site, "fixed")

    def is_done():
        if site.count("dead_letter"):
            console("dead", "redrive", "--task=ordered")
        time.sleep(0.5)
        return not site.count("ordered_call")

    wait_until(is_done, 300)
    began = {key: [] for key in range(keys)}
    for run in runs(site):
        began[run.key].append(run.label)
    in_order = list(range(calls))
    assert {
        key: one for key, one in began.items() if [label for label, _ in itertools.groupby(one)] != in_order
    } == {}
    wait_until_no_slot_is_held(site)
