"""Work and rows that must not grow with the length of a chain, the number of ids, or the time gone by."""

import pytest
from celery import chain, chord, group, states
from celery.exceptions import TaskRevokedError

from celery_workhorse.db import housekeeping
from tests.support import wait_until
from tests.system.broker.tasks import MODULE, open_gate, runs
from tests.system.faults.helpers import wait_for_pong, wait_until_empty

RESULT_SECONDS = 600


@pytest.fixture(scope="module")
def workers(shared_site):
    shared_site.settings.update(result_expires=RESULT_SECONDS)
    return [shared_site.worker(MODULE, "--pool=threads") for _ in range(2)]


@pytest.fixture(scope="module")
def app(shared_site, workers):
    return shared_site.app(MODULE)


def test_the_rest_of_a_long_chain_is_stored_compressed_and_a_small_message_as_it_is(shared_site, app):
    echo = app.tasks["echo"]
    chain(echo.si().set(queue="unconsumed"), *(echo.si() for _ in range(300))).delay()
    echo.apply_async(["a" * 2000], queue="unconsumed")
    long, small = shared_site.query(
        "WITH sent AS (DELETE FROM workhorse.message WHERE queue = 'unconsumed' "
        "RETURNING id, pg_column_size(body)::float8 / octet_length(body) AS ratio) "
        "SELECT ratio FROM sent ORDER BY id"
    )
    assert long[0] < 0.25 < 1 <= small[0]
    assert (
        chain(app.tasks["add"].s(0, 1), *(app.tasks["add"].s(1) for _ in range(39)))().get(timeout=30) == 40
    )


def test_a_revoke_of_many_ids_takes_a_few_transactions(shared_site, app, workers):
    site, backend = shared_site, app.backend
    running = app.tasks["gated"].delay("running")
    wait_until(lambda: runs(site, "running"))
    backend.mark_as_done("has succeeded", 1)
    backend.mark_as_failure("has failed", ValueError())
    backend.store_result("is under way", None, "PROGRESS")
    backend.store_result("is to be retried", ValueError(), states.RETRY)
    known = [running.id, "has succeeded", "has failed", "is under way", "is to be retried"]
    unsent = [f"unsent {number}" for number in range(1000)]

    replies = app.control.revoke([*known, *unsent], reply=True, limit=2, timeout=30)

    assert ["unsent 999" in reply.popitem()[1]["ok"] for reply in replies] == [True, True]
    assert [app.AsyncResult(task_id).state for task_id in known] == [
        *(states.PENDING, states.SUCCESS, states.FAILURE, "PROGRESS", states.REVOKED)
    ]
    with pytest.raises(TaskRevokedError):
        app.AsyncResult("unsent 0").get(timeout=10)
    for table in ("revocation", "result"):
        [(rows, transactions)] = site.query(
            f"SELECT count(*), count(DISTINCT xmin::text) FROM workhorse.{table} WHERE task_id = ANY (%s)",
            unsent,
        )
        assert rows == len(unsent)
        assert transactions <= len(workers)
    for worker in workers:
        wait_for_pong(app, worker)
        assert "unsent 999" in app.control.inspect([worker.hostname]).revoked()[worker.hostname]
    open_gate(site, "running")
    assert running.get(timeout=30) == "running"


def test_ended_chords_go_with_their_results_and_their_history_with_its_attempts(shared_site, app):
    site, one, fail = shared_site, app.tasks["echo"].si(1), app.tasks["fail"].si()
    for canvas in (
        chord([one.clone(), one.clone()], one.clone()),
        chord([group(one.clone(), one.clone()), one | one], one.clone()),
        chord(
            [chord([one.clone(), one.clone()], one.clone()), one | group(one.clone(), one.clone())],
            one.clone(),
        ),
        chord([one.clone(), fail], one.clone()),
    ):
        canvas.delay().get(timeout=30, propagate=False)
    wait_until_empty(site)

    def prune_after(seconds):
        for table in ("result", "chord"):
            site.query(f"UPDATE workhorse.{table} SET expires_at = expires_at - %s * interval '1 s'", seconds)
        app.backend.cleanup()
        return sorted(state for (state,) in site.query("SELECT state FROM workhorse.chord"))

    assert prune_after(RESULT_SECONDS / 2) == ["failed", "kept", *["succeeded"] * 4]
    assert prune_after(RESULT_SECONDS / 2) == ["kept"]
    assert site.count("result WHERE state IS NOT NULL") == 0
    site.query("DELETE FROM workhorse.dead_letter")
    assert prune_after(RESULT_SECONDS) == []
    assert site.count("chord_part") == site.count("chord_failure") == 0

    assert site.count("chord_history") == 5
    chord([one.clone(), one.clone()], one.clone()).delay().get(timeout=30)
    site.query("UPDATE workhorse.retention SET history_rows = 3")
    housekeeping.prune_history(app.backend.database)
    wait_until(lambda: app.backend.cleanup() or site.count("chord_history") == 1)
