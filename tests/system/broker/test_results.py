import pytest
from celery import chord, group, states
from celery.exceptions import ChordError, TimeoutError
from celery.result import GroupResult
from kombu.exceptions import EncodeError

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs

# With the poll an hour away, only a notification can end a wait.
NO_POLL = {"poll_seconds": 3600}


@pytest.fixture(scope="module")
def worker(shared_site):
    return shared_site.worker(MODULE, result_extended=True, broker_transport_options=NO_POLL)


@pytest.fixture
def app(shared_site, worker):
    return shared_site.app(MODULE, result_extended=True, broker_transport_options=NO_POLL)


@pytest.mark.parametrize("size", [0, 4000, 5300, 8000, 2_000_000])
def test_a_notification_wakes_the_worker_and_then_the_waiter(app, size):
    assert app.tasks["echo"].apply_async(["x" * size], countdown=0.1).get(timeout=20) == "x" * size


def test_without_notifications_the_poll_does_it_all(site):
    options = {"notify": False, "poll_seconds": 0.1}
    site.worker(MODULE, "--pool=solo", broker_transport_options=options)
    app = site.app(MODULE, broker_transport_options=options)
    assert app.tasks["add"].delay(1, 2).get(timeout=20) == 3
    assert site.count("result WHERE waiters <> '{}'") == 0


def test_get_times_out_and_can_be_called_again(shared_site, app):
    result = app.tasks["gated"].delay("slow")
    with pytest.raises(TimeoutError):
        result.get(timeout=0.05)
    assert result.state == states.PENDING
    open_gate(shared_site, "slow")
    assert result.get(timeout=20) == "slow"


def test_on_message_sees_each_state(shared_site, app):
    seen = []

    def on_message(meta):
        seen.append((meta["status"], meta["result"]))
        if meta["status"] == "PROGRESS":
            open_gate(shared_site, f"step{meta['result']['step']}")

    app.tasks["progress"].delay("step").get(timeout=20, on_message=on_message)
    assert seen == [*(("PROGRESS", {"step": step}) for step in range(3)), ("SUCCESS", "done")]


def test_extended_results_and_forget(app, worker):
    result = app.tasks["add"].delay(1, b=2)
    result.get(timeout=20)
    again = app.AsyncResult(result.id)
    assert (again.name, again.args, again.kwargs, again.worker) == ("add", [1], {"b": 2}, worker.hostname)
    result.forget()
    assert app.AsyncResult(result.id).state == states.PENDING


def test_a_result_that_cannot_be_encoded_is_a_failure(app):
    with pytest.raises(EncodeError):
        app.tasks["unserializable"].delay().get(timeout=20)


def test_a_group_is_saved_restored_and_deleted(app):
    result = group(app.tasks["add"].s(n, 1) for n in range(3)).delay()
    result.save()
    assert GroupResult.restore(result.id, app=app).get(timeout=20) == [1, 2, 3]
    result.delete()
    assert GroupResult.restore(result.id, app=app) is None


def test_a_chord_keeps_the_order_and_the_shape_of_its_header(shared_site, app):
    add, echo = app.tasks["add"], app.tasks["echo"]
    flat = chord([echo.s(1).set(countdown=0.3), echo.s(None), echo.s(3)], echo.s())
    assert flat.delay().get(timeout=20) == [1, None, 3]
    nested = chord([echo.s(0), chord([add.s(1, 1)], group(echo.s(), app.tasks["total"].s()))], echo.s())
    assert nested.delay().get(timeout=20) == [0, [[2], 2]]
    assert shared_site.count("chord_part WHERE group_id NOT LIKE 'failed:%'") == 0


def test_a_failed_first_step_in_a_header_fails_the_chord_once(shared_site, app, worker):
    add = app.tasks["add"]
    body = app.tasks["total"].s().on_error(app.tasks["errback"].s(name="chord_errback"))
    result = chord([add.s(1, 1), app.tasks["fail"].s() | add.s(1)], body).delay()

    with pytest.raises(ChordError, match="as asked"):
        result.get(timeout=20, follow_parents=False)
    wait_until(lambda: shared_site.count("chord WHERE state = 'failed'"))
    assert runs(shared_site, "chord_errback") == ["ChordError"]
    assert "chord_unlock[" not in worker.wait_for_log("as asked")


def test_get_raises_the_failed_members_own_error_as_on_redis(app):
    result = chord([app.tasks["fail"].s().set(countdown=0.1)], app.tasks["total"].s()).delay()
    with pytest.raises(ValueError, match="as asked"):
        result.get(timeout=20, interval=3600)


def test_a_failure_reaches_the_group_that_ends_its_chain(app):
    add = app.tasks["add"]
    result = (app.tasks["fail"].s() | group(add.s(1), add.s(2) | add.s(3))).delay()
    assert [type(error) for error in result.get(timeout=20, propagate=False)] == [ValueError] * 2


def test_a_next_step_that_cannot_be_sent_fails_with_those_after_it(app):
    echo = app.tasks["echo"]
    last = (echo.s(1) | echo.s().set(countdown="soon") | echo.s()).delay()
    steps = [last, last.parent, last.parent.parent]
    wait_until(lambda: all(step.ready() for step in steps))
    assert [step.state for step in steps] == [states.FAILURE] * 3


def test_a_failure_reaches_every_part_of_a_later_chord(app):
    add, total = app.tasks["add"], app.tasks["total"]
    result = (app.tasks["fail"].s() | group(add.s(1), add.s(2)) | total.s() | add.s(3)).delay()
    assert isinstance(result.get(timeout=20, propagate=False), ValueError)
    header = result.parent.parent
    assert [type(error) for error in header.get(timeout=20, propagate=False)] == [ValueError] * 2


def test_a_waiter_hears_of_a_result_whose_earlier_state_has_vanished(shared_site, app):
    """As in a failover to a replica that had not yet received it."""
    app.backend.store_result("vanishing", None, states.STARTED)
    polling = shared_site.app(MODULE, broker_transport_options={"poll_seconds": 0.05})

    def on_message(meta):
        if meta["status"] == states.STARTED:
            app.backend.forget("vanishing")
            app.backend.store_result("vanishing", "done", states.SUCCESS)

    assert polling.AsyncResult("vanishing").get(timeout=20, on_message=on_message) == "done"


def test_a_member_that_is_delivered_twice_counts_once(site):
    app = site.app(MODULE)
    note = app.tasks["note"]
    result = chord([note.s("twice", 1), note.s("last", 2).set(queue="held")], note.si("body")).delay()
    duplicate = """
        INSERT INTO workhorse.message (queue, task, task_id, envelope, body)
        SELECT queue, task, task_id, envelope, body FROM workhorse.message, generate_series(1, 3)"""
    site.query(duplicate)
    site.worker(MODULE, task_acks_late=True)
    wait_until(lambda: not site.count("message WHERE queue = 'celery'"))
    assert (len(runs(site, "twice")), runs(site, "body")) == (4, [])

    app.control.add_consumer("held")
    result.get(timeout=20)
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    assert (len(runs(site, "last")), len(runs(site, "body"))) == (4, 1)


@pytest.mark.parametrize("ours", ["broker_url", "result_backend"])
def test_each_half_works_with_redis_as_the_other(site, redis_url, ours):
    site.settings.update({"broker_url": redis_url, "result_backend": redis_url, ours: site.url})
    site.worker(MODULE)
    script = """
from celery import chord
from tests.support.app import app
print(chord([app.tasks["add"].s(n, n) for n in range(5)], app.tasks["total"].s()).delay().get(timeout=20))
"""
    assert site.python(MODULE, script).stdout == "20\n"


def test_then_fires_unprompted_under_gevent(shared_site, worker):
    script = """
from gevent import monkey; monkey.patch_all()
from gevent.event import AsyncResult
from tests.support.app import app
outcome = AsyncResult()
app.tasks["add"].apply_async([2, 3], countdown=0.2).then(lambda result: outcome.set(result.result))
print(outcome.get(timeout=20))
"""
    assert shared_site.python(MODULE, script).stdout == "5\n"


def test_a_forked_child_publishes_and_waits_without_harming_its_parent(shared_site, worker):
    script = """
import os
from tests.support.app import app
add = app.tasks["add"]
print(add.delay(1, 1).get(timeout=20), flush=True)
if os.fork() == 0:
    print(add.delay(2, 2).get(timeout=20), flush=True)
    raise SystemExit
os.wait()
print(add.delay(3, 3).get(timeout=20))
"""
    done = shared_site.python(MODULE, script)
    assert done.stdout.split() == ["2", "4", "6"]
    assert "lost" not in done.stderr
