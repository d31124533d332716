import pytest
from celery import chain, chord, group
from celery.exceptions import ChordError, TaskRevokedError
from kombu import Exchange, Queue

from celery_workhorse.db import housekeeping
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


def failed(site, canvas, dead_letters):
    """Runs a canvas that fails, in a database with no other dead letter."""
    url_only(site)("dead", "discard", "--all", "--yes")
    result = canvas.delay()
    with pytest.raises(ChordError):
        site.app().AsyncResult(result.id).get(timeout=30)
    wait_until(lambda: not site.count("message WHERE task IS NOT NULL"))
    ids = [task_id for (task_id,) in site.query("SELECT task_id FROM workhorse.dead_letter ORDER BY id")]
    assert len(ids) == dead_letters
    return result, ids


def successes(site):
    return site.query(
        "SELECT count(*), count(DISTINCT task_id) FROM workhorse.attempt WHERE outcome = 'succeeded'"
    )[0]


CANVASES = {
    "good member last": (lambda f, e, t: chord([f.s(1), e.s(2).set(countdown=0.3)], e.s()), 1, [1, 2]),
    "bad member last": (
        lambda f, e, t: chord([e.s(1), f.s(2).set(countdown=0.3), f.s(3)], e.s()),
        2,
        [1, 2, 3],
    ),
    "chains": (lambda f, e, t: chord([f.s(1) | e.s(), e.s(2)], t.s()) | e.s(), 1, 3),
    "nested": (
        lambda f, e, t: chord([chord([f.s(1), e.s(2).set(countdown=0.3)], t.s()), f.s(4), e.s(5)], e.s()),
        2,
        [3, 4, 5],
    ),
    "group as body": (lambda f, e, t: chord([f.s(1), e.s(2)], group(t.s(), t.s())) | t.s(), 1, 6),
}


@pytest.mark.parametrize("shape", CANVASES)
def test_a_resumed_chord_runs_its_failed_members_and_its_body_and_no_good_member_again(site, app, shape):
    build, dead_letters, expected = CANVASES[shape]
    result, ids = failed(
        site, build(*(app.tasks[name] for name in ("fragile", "echo", "total"))), dead_letters
    )
    console = url_only(site)
    assert "--resume-chord" in console("dead", "redrive", ids[0], code=1)
    assert console.json("dead", "redrive", "--all", "--resume-chord", "--dry-run")["redriven"] == dead_letters
    mend(site)

    assert console.json("dead", "redrive", ids[0], "--resume-chord")["redriven"] == dead_letters

    assert site.app().AsyncResult(result.id).get(timeout=30) == expected
    runs, tasks = successes(site)
    assert runs == tasks
    assert site.count("dead_letter") == site.count("chord_part") == site.count("chord_failure") == 0


def test_a_resumed_chord_that_fails_again_can_be_resumed_again(site, app):
    result, ids = failed(
        site, chord([app.tasks["fragile"].s(1), app.tasks["echo"].s(2)], app.tasks["total"].s()), 1
    )
    url_only(site)("dead", "redrive", *ids, "--resume-chord")
    dead(site, ids[0])
    assert site.app().AsyncResult(result.id).state == "FAILURE"
    mend(site)
    url_only(site)("dead", "redrive", *ids, "--resume-chord")
    assert site.app().AsyncResult(result.id).get(timeout=30) == 3


def test_a_failed_chords_parts_are_kept_just_as_long_as_a_members_dead_letter(site, app):
    members = [app.tasks["fragile"].s(1), app.tasks["fragile"].s(2), app.tasks["echo"].s(3)]
    _, (first, second) = failed(site, chord(members, app.tasks["total"].s()), 2)
    console = url_only(site)

    def parts_after_expiry():
        site.query("UPDATE workhorse.chord SET expires_at = now()")
        wait_until(
            lambda: (
                housekeeping.prune_results(app.backend.database)
                or not site.count("chord WHERE expires_at <= now()")
            )
        )
        return site.count("chord_part")

    console("dead", "discard", first)
    assert parts_after_expiry() == 3
    assert f"the member {first} has failed too" in console(
        "dead", "redrive", second, "--resume-chord", code=1
    )
    # As when its retention is over.
    site.query("DELETE FROM workhorse.dead_letter")
    assert parts_after_expiry() == site.count("chord_failure") == 0


def test_a_failed_chord_whose_signature_is_applied_again_starts_afresh(site, app):
    signature = chord([app.tasks["fragile"].s(1), app.tasks["echo"].s(2)], app.tasks["total"].s())
    signature.freeze()
    result, ids = failed(site, signature, 1)
    mend(site)
    signature.delay()
    wait_until(lambda: site.app().AsyncResult(result.id).state == "SUCCESS")
    assert site.count("chord_part") == 0
    assert "cannot be resumed" in url_only(site)("dead", "redrive", *ids, "--resume-chord", code=1)


def test_tasks_that_are_cancelled_in_bulk_end_as_revoked_with_their_chains(site, app):
    later = app.tasks["stubborn"].si().set(countdown=3600)
    chains = [chain(later.clone(), app.tasks["echo"].s()).delay() for _ in range(3)]
    url_only(site)("tasks", "cancel", "--task", "stubborn", "--state", "scheduled", "--yes")
    wait_until(lambda: site.count("attempt WHERE task = 'stubborn' AND outcome = 'revoked'") == 3)
    assert {site.app().AsyncResult(last.id).state for last in chains} == {"REVOKED"}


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
