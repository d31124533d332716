import pytest
from celery import chain, chord
from celery.exceptions import ChordError, TaskRevokedError
from kombu import Exchange, Queue

from tests.support import wait_until
from tests.support.operating import Console, url_only
from tests.system.operators.releases import MODULE, mend, received


@pytest.fixture(scope="module")
def worker(shared_site):
    return shared_site.worker(MODULE, "--queues=celery,held", task_acks_late=True)


@pytest.fixture
def site(shared_site, worker):
    (shared_site.folder / "mended").unlink(missing_ok=True)
    return shared_site


@pytest.fixture
def app(site):
    return site.app(MODULE)


def dead(site, task_id):
    wait_until(lambda: site.count("dead_letter WHERE task_id = %s", task_id))
    return task_id


def member(app, shape):
    """A chord member that fails by itself, or by the first step of its chain. Gives the id that dies too."""
    fragile = app.tasks["fragile"].s(1)
    dying = fragile.freeze().id
    return chain(fragile, app.tasks["echo"].s()) if shape == "chain" else fragile, dying


@pytest.mark.parametrize("shape", ["task", "chain"])
def test_a_member_rejoins_a_chord_that_is_still_open(site, app, shape):
    failing, dying = member(app, shape)
    slow = app.tasks["echo"].s(10).set(queue="held")
    slow_id = slow.freeze().id
    console = url_only(site)
    console("queues", "pause", "held")
    result = chord([failing, slow], app.tasks["total"].s()).delay()
    dead(site, dying)
    console("queues", "pause", "celery")
    mend(site)

    console("dead", "redrive", dying)
    # The other member returns first, which would end a chord that still counted the failure.
    console("queues", "resume", "held")
    wait_until(lambda: not site.count("message WHERE task_id = %s", slow_id))
    console("queues", "resume", "celery")

    assert site.app().AsyncResult(result.id).get(timeout=30) == 11


@pytest.mark.parametrize(("shape", "expired"), [("task", False), ("chain", False), ("task", True)])
def test_a_member_of_a_failed_chord_is_redriven_only_detached(site, app, shape, expired):
    failing, dying = member(app, shape)
    result = chord([failing, app.tasks["echo"].s(10)], app.tasks["total"].s()).delay()
    with pytest.raises(ChordError):
        site.app().AsyncResult(result.id).get(timeout=30)
    dead(site, dying)
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    if expired:
        site.query("DELETE FROM workhorse.chord")
    console = url_only(site)
    mend(site)

    assert "--detached" in console("dead", "redrive", dying, code=1)
    assert site.count("dead_letter WHERE task_id = %s", dying) == 1
    console("dead", "redrive", dying, "--detached")

    assert site.app().AsyncResult(dying).get(timeout=30) == 1
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    assert site.app().AsyncResult(result.id).state == "FAILURE"
    assert site.count("chord_part") == 0


def test_a_redriven_task_gets_its_retries_again_and_may_die_again(site, app):
    result = app.tasks["stubborn"].delay()
    url_only(site)("dead", "redrive", dead(site, result.id))
    dead(site, result.id)
    assert [call["retries"] for call in received(site) if "retries" in call] == [0, 1, 0, 1]


def test_an_unroutable_task_is_redriven_once_a_queue_is_bound(site, app):
    exchange = Exchange("events", type="topic")
    with app.connection_for_write() as connection:
        exchange(connection).declare()
        result = app.send_task("echo", ["found"], exchange="events", routing_key="mail.sent")
        console = url_only(site)
        assert "Still no queue is bound" in console("dead", "redrive", result.id, code=1)
        Queue("celery", exchange, "mail.*")(connection).declare()
    console("dead", "redrive", result.id)
    assert result.get(timeout=30) == "found"


def test_a_cancelled_member_ends_as_revoked_and_fails_its_chord(site, app):
    later = app.tasks["echo"].s(1).set(countdown=3600)
    later_id = later.freeze().id
    result = chord([later, app.tasks["echo"].s(2)], app.tasks["total"].s()).delay()

    url_only(site)("tasks", "cancel", later_id)

    with pytest.raises(TaskRevokedError):
        app.AsyncResult(later_id).get(timeout=30)
    with pytest.raises(ChordError):
        site.app().AsyncResult(result.id).get(timeout=30)


def test_a_cancel_is_broadcast_for_a_task_that_a_worker_has_claimed(site, app, worker):
    result = app.tasks["echo"].apply_async(countdown=3600)
    site.query(
        "UPDATE workhorse.message SET due_at = NULL, consumer = (SELECT id FROM workhorse.consumer) "
        "WHERE task_id = %s",
        result.id,
    )
    assert f"{worker.hostname} has claimed it" in url_only(site)("tasks", "cancel", result.id)
    worker.wait_for_log(f"flagged as revoked: {result.id}")
    site.query("DELETE FROM workhorse.message WHERE task_id = %s", result.id)


def test_results_in_another_schema_are_reopened_too(site):
    apart = {"result_backend_transport_options": {"schema": "results"}, "task_default_queue": "apart"}
    site.worker(MODULE, "--pool=solo", **apart)
    app = site.app(MODULE, **apart)
    result = app.tasks["fragile"].delay(7)
    console = Console(app)
    assert console.json("tasks", "show", dead(site, result.id))["result"]["state"] == "FAILURE"
    mend(site)
    console("dead", "redrive", result.id)
    assert site.app(**apart).AsyncResult(result.id).get(timeout=30) == 7
