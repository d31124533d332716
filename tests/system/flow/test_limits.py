"""Concurrency and rate limits, with real workers."""

import itertools
import time

import pytest
from celery import chord, group

from celery_workhorse import Concurrency, Rate
from celery_workhorse.db.database import Database
from celery_workhorse.operations.queues import flow_status
from celery_workhorse.testing import Broker
from tests.support import wait_until
from tests.system.flow.tasks import (
    MODULE,
    most_at_once,
    most_in_window,
    open_gate,
    runs,
    wait_until_no_slot_is_held,
)

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    # Polling never comes to the rescue.
    shared_site.settings["broker_transport_options"] = {"poll_seconds": 600}
    shared_site.worker(MODULE, "--concurrency=3", "--queues=celery,other", wait=False)
    shared_site.worker(MODULE, "--concurrency=3", "--pool=threads", "--queues=celery,third")
    wait_until(lambda: shared_site.count("workers_view") == 2)
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


def finish(results):
    return [result.get(timeout=60) for result in results]


def blocked(site):
    return site.count("tasks_view WHERE state = 'blocked' AND blocked_on = 'limit'")


def test_a_limit_is_reached_and_not_passed_for_each_key(shared_site, app, key):
    results = [app.tasks["three"].delay(key, number, f"gate:{key}") for number in range(8)]
    wait_until(lambda: len(runs(shared_site, key=key)) == 3)
    assert app.tasks["three"].delay("another", "ran").get(timeout=60) == "ran"
    assert (len(runs(shared_site, key=key)), blocked(shared_site)) == (3, 5)

    open_gate(shared_site, key)
    assert finish(results) == list(range(8))
    assert most_at_once(runs(shared_site, key=key)) == 3
    wait_until_no_slot_is_held(shared_site)


def test_tasks_keep_their_order_within_a_key_and_urgent_ones_go_first(shared_site, app, key):
    one = app.tasks["one"]
    one.delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    results = [one.delay(key=key, label=number) for number in range(30)]
    one.apply_async((key, "urgent"), priority=9)
    open_gate(shared_site, key)
    finish(results)
    assert [run.label for run in runs(shared_site, key=key)] == ["first", "urgent", *range(30)]
    assert most_at_once(runs(shared_site, key=key)) == 1


def test_every_route_and_every_ending_keeps_to_the_limit_and_frees_the_slot(shared_site, app, key):
    one, stranger = app.tasks["one"], shared_site.app()
    first = one.delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    (by_sql,) = shared_site.query(
        "SELECT workhorse.enqueue('one', jsonb_build_object('key', %s::text, 'label', 'sql'))", key
    )[0]
    results = {
        "retry": one.delay(key, "retry", "retry"),
        "countdown": one.apply_async((key, "countdown", 0.02), countdown=0.05),
        "stranger": stranger.send_task("one", [key], {"label": "stranger", "how": 0.02}),
        "sql": app.AsyncResult(by_sql),
        "step": (app.tasks["plain"].si(None, key) | one.s("step", 0.02)).delay(),
        "body": chord([one.s(key, n, 0.02) for n in range(3)], one.si(key, "body")).delay(),
    }
    failed, revoked = one.delay(key, "fail", "fail"), one.delay(key, "revoked")
    expired = one.apply_async((key, "expired"), expires=0.01)
    revoked.revoke()
    wait_until(lambda: revoked.state == "REVOKED" and blocked(shared_site) == 10)
    assert len(runs(shared_site, key=key)) == 1

    open_gate(shared_site, key)
    assert dict(zip(results, finish(results.values()), strict=True)) == {name: name for name in results}
    wait_until_no_slot_is_held(shared_site)
    assert (first.state, failed.state, expired.state) == ("SUCCESS", "FAILURE", "REVOKED")
    assert (len(runs(shared_site, key=key)), most_at_once(runs(shared_site, key=key))) == (12, 1)


def test_a_named_limit_is_shared_between_tasks_and_queues_and_each_gets_its_turn(shared_site, app, key):
    first = app.tasks["shared_a"].apply_async((key, "a", f"gate:{key}"), queue="other")
    wait_until(lambda: runs(shared_site, key=key))
    results = [
        app.tasks[f"shared_{label}"].apply_async((key, label, 0.01), queue=queue)
        for label, queue in [("a", "other")] * 15 + [("b", "third")] * 2
    ]
    # No worker has this queue, so its tasks must not take the slot or the turn.
    app.tasks["shared_a"].apply_async((key, "nobody's"), queue="nobody")
    open_gate(shared_site, key)
    finish([first, *results])
    labels = [run.label for run in runs(shared_site, key=key)]
    assert (most_at_once(runs(shared_site, key=key)), len(labels), labels[-1]) == (1, 18, "a")

    app.connection_for_write().default_channel.queue_purge("nobody")
    shared_site.internal("SELECT workhorse.prune_backlogs()")
    wait_until_no_slot_is_held(shared_site)


def test_a_task_with_two_limits_takes_both_or_neither(shared_site, app, key):
    both, tenants = app.tasks["both"], [f"{key}{letter}" for letter in "abc"]
    results = [both.delay(tenants[0], number, f"gate:{key}a") for number in range(5)]
    wait_until(lambda: runs(shared_site, "both"))
    # The four that wait for their tenant hold nothing of the shared limit.
    results.append(both.delay(tenants[1], 0, f"gate:{key}b"))
    wait_until(lambda: len(runs(shared_site, "both")) == 2)
    results.append(last := both.delay(tenants[2], "last"))
    wait_until(lambda: shared_site.count("limit_backlog WHERE waits_on IS NOT NULL") == 2)

    ((message_id,),) = shared_site.query("SELECT id FROM workhorse.message WHERE task_id = %s", last.id)
    limits = flow_status.limits_of(Database.at(shared_site.url), [message_id])[message_id]
    assert flow_status.reason(limits) == "the concurrency limit all tenants (2 of 2 slots in use)"
    holders = {limit.name: [holder.task_id for holder in limit.holders] for limit in limits}
    assert holders == {"all tenants": [results[0].id, results[5].id], "both": []}

    open_gate(shared_site, f"{key}b")
    assert last.get(timeout=60) == "last"
    open_gate(shared_site, f"{key}a")
    finish(results)
    assert most_at_once(runs(shared_site, "both")) == 2
    assert most_at_once(runs(shared_site, "both", tenants[0])) == 1


def test_a_rate_is_not_passed_in_any_window(shared_site, app, key):
    results = group(app.tasks["rated"].s(key, number) for number in range(25)).delay()
    assert results.get(timeout=60) == list(range(25))
    assert most_in_window(runs(shared_site, key=key), 1) == 10
    wait_until_no_slot_is_held(shared_site)


def test_a_rate_counts_the_start_of_a_task_that_still_runs(shared_site, app, key):
    rated = app.tasks["rated"]
    long = [rated.delay(key, number, f"gate:{key}") for number in range(2)]
    finish([rated.delay(key, number) for number in range(8)])
    wait_until(lambda: not shared_site.count("limit_use"), what="the rate's slots to be free")
    assert [result.state for result in long] == ["PENDING"] * 2
    open_gate(shared_site, key)
    finish(long)


def test_a_rate_counts_starts_and_not_claims(site):
    app = site.app(MODULE)
    hourly = app.tasks["hourly"]
    for number in range(3):
        hourly.apply_async(("key", f"expired{number}"), expires=0.001)
    results = [hourly.delay("key", number) for number in range(3)]
    site.worker(MODULE)
    assert finish(results[:2]) == [0, 1]
    wait_until(lambda: site.count("limit_backlog WHERE waits_on IS NOT NULL"))

    ((message_id,),) = site.query("SELECT message_id FROM workhorse.tasks_view WHERE state = 'blocked'")
    (limit,) = flow_status.limits_of(Database.at(site.url), [message_id])[message_id]
    assert str(limit) == "the rate limit hourly (2 of 2 starts in 3600 s used)"
    assert 3500 < limit.free_at.timestamp() - time.time() < 3602


def test_a_busy_worker_does_not_hold_a_slot_for_a_task_that_it_cannot_start(site):
    site.worker(MODULE, "--concurrency=1")
    app = site.app(MODULE)
    # After a run of short tasks it claims ahead, and must give that back.
    short = [app.tasks["one"].s(number) for number in range(80)]
    group(*short, app.tasks["one"].s("long", None, "gate:end"), app.tasks["one"].s("next", "ran")).delay()
    wait_until(lambda: runs(site, key="long"))
    wait_until(lambda: blocked(site) == 1 and site.count("limit_slot WHERE free_at IS NULL") == 1)
    site.worker(MODULE, "--pool=solo")
    wait_until(lambda: runs(site, key="next"))
    open_gate(site, "end")
    wait_until_no_slot_is_held(site)
    assert len(runs(site)) == 82


def test_one_keys_backlog_does_not_hold_up_another_key_or_a_plain_task(site):
    app = site.app(MODULE)
    # The limit of three is never reached by one process, so only taking turns lets the others in.
    group(app.tasks["three"].s("large", number, 0.03) for number in range(300)).delay()
    others = [app.tasks["three"].delay("small"), app.tasks["plain"].delay("plain")]
    site.worker(MODULE, "--concurrency=1")
    finish(others)
    assert {"small", "plain"} <= {run.key for run in runs(site)[:4]}


def test_the_pytest_plugin_drains_all_that_waits_for_a_slot_and_lists_each_once(site):
    app = site.app(MODULE)
    with Broker(app, site.url) as broker:
        for number in range(3):
            app.tasks["one"].delay(label=number)
        site.query("""SELECT workhorse_test.enqueue('one', '{"label": 3}')""")
        assert [call.payload["label"] for call in broker.drain(scheduled=False)] == [0, 1, 2, 3]
        assert broker.enqueued() == []


@pytest.mark.faults
def test_an_idle_worker_that_lacks_the_task_does_not_keep_taking_it_from_one_that_has_it(site):
    site.settings["broker_transport_options"] = {"poll_seconds": 600}
    site.worker(None)
    one = site.app(MODULE).tasks["one"]
    results = [one.delay(number) for number in range(30)]
    wait_until(lambda: site.count("tasks_view WHERE blocked_on = 'needs task one'") == 30)
    # Every eighth time that it is handed back, a message rests for 15 seconds.
    site.query(
        "CREATE TABLE rested (id bigint); "
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN INSERT INTO rested VALUES (NEW.id); RETURN NULL; END'; "
        "CREATE TRIGGER note AFTER UPDATE ON workhorse.message FOR EACH ROW "
        "WHEN (NEW.deferrals >= 8) EXECUTE FUNCTION note()"
    )
    site.worker(MODULE, "--concurrency=1")
    finish(results)
    assert site.query("SELECT id FROM rested") == []


@pytest.mark.faults
def test_a_changed_limit_takes_effect_on_tasks_that_already_wait(site):
    def deploy(*limits):
        return site.worker(MODULE, "--concurrency=6", "--pool=threads", test_limits=limits)

    def running():
        return sum(run.ended is None for run in runs(site))

    # They are sent before the task has any limit.
    task = site.app(MODULE).tasks["changing"]
    for number in range(8):
        task.delay("key", number, "gate:end")
    workers = [deploy(Concurrency(1))]
    wait_until(lambda: (running(), blocked(site)) == (1, 7))
    workers.append(deploy(Concurrency(3)))
    wait_until(lambda: (running(), blocked(site)) == (3, 5))
    for worker in workers:
        worker.popen.terminate()
    wait_until(lambda: not site.count("consumer WHERE 'celery' = ANY (queues)") or running() == 3)
    open_gate(site, "end")
    for worker in workers:
        worker.popen.wait(60)

    task = site.app(MODULE, test_limits=[Rate(1, per=3600)]).tasks["changing"]
    results = [task.delay("rated", number) for number in range(6)]
    worker = deploy(Rate(1, per=3600))
    wait_until(lambda: site.count("limit_slot WHERE free_at > now() + '59 minutes'") and blocked(site) >= 5)
    faster = deploy(Rate(1, per=0.3))
    finish(results[:3])
    for one in (worker, faster):
        one.stop()

    # And with no limit in any worker's code, all that still waits runs.
    results += [task.delay("rated", number) for number in range(20)]
    deploy()
    finish(results)


@pytest.mark.faults
def test_a_changed_by_regroups_the_tasks_that_already_wait(site):
    task = site.app(MODULE, test_limits=[Concurrency(1, by=["label"])]).tasks["changing"]
    results = [task.delay("one key", number, 0.05) for number in range(8)]
    site.worker(MODULE, "--concurrency=4", test_limits=[Concurrency(1, by=["key"])])
    finish(results)
    assert most_at_once(runs(site)) == 1
    wait_until_no_slot_is_held(site)


@pytest.mark.faults
@pytest.mark.parametrize("arguments", [["--pool=gevent"], ["--pool=solo"], ["--autoscale=3,0"]], ids=str)
@pytest.mark.parametrize("notify", [True, False])
def test_limits_hold_on_every_pool_and_without_notifications(site, arguments, notify):
    site.settings["broker_transport_options"] = {"notify": notify}
    for _ in range(2):
        site.worker(MODULE, *arguments)
    app = site.app(MODULE)
    limited = [app.tasks["one"].delay("one", number, 0.02) for number in range(10)]
    finish([*limited, *(app.tasks["rated"].delay("rated", number) for number in range(15))])
    assert [run.label for run in runs(site, "one")] == list(range(10))
    assert most_at_once(runs(site, "one")) == 1
    assert most_in_window(runs(site, "rated"), 1) <= 10
    wait_until_no_slot_is_held(site)
