import itertools
import json
import pickle

import pytest
from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import chord
from celery.exceptions import ChordError, InvalidTaskError, NotRegistered, Reject
from kombu.exceptions import ContentDisallowed, DecodeError

from tests.support import wait_until
from tests.system.broker.tasks import MODULE, runs


def dead_letter(site, result):
    statement = "SELECT reason, error FROM workhorse.dead_letter WHERE task_id = %s"
    (row,) = wait_until(lambda: site.query(statement, result.id))
    wait_until(lambda: not site.count("message WHERE task_id = %s", result.id))
    return row


@pytest.fixture(scope="module", params=["early", "late"])
def acking(request, shared_site):
    worker = shared_site.worker(
        MODULE, task_acks_late=request.param == "late", workhorse_defer_seconds=0.5, task_time_limit=60
    )
    yield worker
    worker.stop()


@pytest.fixture
def app(shared_site, acking):
    return shared_site.app(MODULE)


def test_a_task_that_fails_for_good_is_kept(shared_site, app):
    result = app.tasks["flaky"].delay(5)
    with pytest.raises(ValueError, match="not yet"):
        result.get(timeout=20)
    assert dead_letter(shared_site, result) == ("failed", "ValueError('not yet')")


def test_a_task_that_succeeds_on_a_retry_or_is_ignored_is_not_kept(shared_site, app, acking):
    ignored, retried = app.tasks["ignore"].delay("ignored"), app.tasks["flaky"].delay(2)
    assert retried.get(timeout=20) == 2
    ids = [ignored.id, retried.id]
    wait_until(lambda: not shared_site.count("message WHERE task_id = ANY (%s)", ids))
    acking.wait_for_log(f"[{ignored.id}] ignored")
    assert shared_site.count("dead_letter WHERE task_id = ANY (%s)", ids) == 0


def test_a_rejected_task_is_kept(shared_site, app):
    result = app.tasks["reject"].delay(requeue=False)
    assert dead_letter(shared_site, result)[0] == "rejected"
    with pytest.raises(Reject):
        result.get(timeout=20)


def test_a_requeue_that_comes_after_an_early_ack_fails_the_task_and_keeps_it(site):
    site.worker(MODULE, "--pool=solo")
    result = site.app(MODULE).tasks["reject"].delay(requeue=True)
    with pytest.raises(Reject):
        result.get(timeout=20)
    assert dead_letter(site, result)[0] == "rejected"


def test_a_task_that_kills_its_process_fails_and_is_kept(shared_site, app):
    result = app.tasks["die"].delay("died")
    with pytest.raises(WorkerLostError):
        result.get(timeout=30)
    assert dead_letter(shared_site, result)[0] == "killed_worker"


def test_a_task_past_its_time_limit_is_kept(shared_site, app):
    result = app.tasks["gated"].apply_async(["never"], time_limit=0.5)
    with pytest.raises(TimeLimitExceeded):
        result.get(timeout=30)
    assert dead_letter(shared_site, result) == ("failed", "TimeLimitExceeded(0.5)")


def test_an_unknown_task_is_deferred_then_kept_and_never_logged_in_full(shared_site, app, acking):
    result = app.send_task("renamed", ["canary"])
    with pytest.raises(NotRegistered):
        result.get(timeout=20)
    assert dead_letter(shared_site, result)[0] == "unknown_task"
    assert f"no task renamed[{result.id}]; deferred" in acking.log
    assert "canary" not in acking.log


def test_a_serializer_that_is_not_accepted_fails_the_task(shared_site, app):
    result = app.tasks["echo"].apply_async([1], serializer="pickle")
    with pytest.raises(ContentDisallowed):
        result.get(timeout=20)
    assert dead_letter(shared_site, result)[0] == "undecodable"


@pytest.mark.parametrize("body", [b"\xff{canary", b'"canary"', b'["canary"]', b"null", b"17"])
def test_a_damaged_member_fails_its_chord(shared_site, app, acking, body):
    add = app.tasks["add"]
    members = [add.s(1, 1), add.s(2, 2).set(countdown=3600)]
    result = chord(members, app.tasks["total"].s()).delay()
    damaged = result.parent.results[1]
    shared_site.query(
        "UPDATE workhorse.message SET body = %s, due_at = NULL WHERE task_id = %s", body, damaged.id
    )

    with pytest.raises(ChordError, match=damaged.id):
        result.get(timeout=20, follow_parents=False)
    assert dead_letter(shared_site, damaged)[0] == "undecodable"
    assert "canary" not in acking.wait_for_log(damaged.id)
    if body.startswith(b"\xff"):
        assert isinstance(damaged.result, DecodeError)


def too_deep_to_pickle():
    """Pickle reaches half as deep as json. How deep that is differs even between Python's patch releases."""
    for levels in itertools.count(100, 100):
        try:
            pickle.dumps(json.loads("[" * levels + "]" * levels))
        except RecursionError:
            break
    levels += levels // 4
    return json.loads("[" * levels + "]" * levels)


def test_arguments_too_deep_to_pickle_still_reach_a_child(app):
    # The error is the function's own, so the function got the list.
    with pytest.raises(TypeError, match="list"):
        app.tasks["add"].delay(too_deep_to_pickle(), 1).get(timeout=20)


@pytest.mark.parametrize("countdown", [None, 0.1])
def test_headers_too_deep_for_a_child_are_kept_and_the_worker_goes_on(shared_site, app, countdown):
    call = {"headers": {"deep": too_deep_to_pickle()}}
    # More than the pool has places, in case each were to keep one.
    for result in [app.tasks["echo"].apply_async(countdown=countdown, **call) for _ in range(3)]:
        with pytest.raises(InvalidTaskError, match="RecursionError"):
            result.get(timeout=20)
        assert dead_letter(shared_site, result)[0] == "undecodable"
    assert app.tasks["add"].delay(1, 1).get(timeout=20) == 2


def test_a_damaged_envelope_is_kept_and_the_worker_goes_on(shared_site, app):
    result = app.tasks["echo"].apply_async(countdown=3600)
    shared_site.query(
        "UPDATE workhorse.message SET envelope = '[', due_at = NULL WHERE task_id = %s", result.id
    )
    assert dead_letter(shared_site, result)[0] == "undecodable"
    with pytest.raises(DecodeError):
        result.get(timeout=20)
    assert app.tasks["add"].delay(1, 1).get(timeout=20) == 2


def test_a_requeued_task_comes_again_marked_as_redelivered(site):
    site.worker(MODULE, task_acks_late=True)
    assert site.app(MODULE).tasks["reject"].delay(requeue=True).get(timeout=20) == "came again"


def test_requeueing_on_a_lost_process_stops_at_max_deliveries(site):
    options = {"max_deliveries": 3}
    site.worker(
        MODULE, task_acks_late=True, task_reject_on_worker_lost=True, broker_transport_options=options
    )
    app = site.app(MODULE)
    result = app.tasks["die"].apply_async(["poison"], link_error=app.tasks["errback"].s())

    with pytest.raises(WorkerLostError, match="3 deliveries"):
        result.get(timeout=60)
    assert dead_letter(site, result)[0] == "killed_worker"
    assert len(runs(site, "poison")) == 3
    assert runs(site, "errback") == ["WorkerLostError"]
