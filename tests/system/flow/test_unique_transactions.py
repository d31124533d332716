"""Unique keys that are taken or repeated in a caller's open transaction."""

import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from kombu.exceptions import OperationalError

from celery_workhorse import publish_on
from celery_workhorse.db import claims, housekeeping
from celery_workhorse.db.database import Database
from tests.support import libpq_url, wait_until
from tests.system.flow.tasks import MODULE, held_keys, most_at_once, open_gate, runs

_keys = (f"key{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def app(shared_site):
    shared_site.worker(MODULE, test_countdown=3600)
    return shared_site.app(MODULE)


@pytest.fixture
def key():
    return next(_keys)


def connect(site):
    return psycopg.connect(libpq_url(site.url))


def waiting_for_locks(site):
    return len(
        site.query(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        )
    )


def put_back(site, task_id):
    return site.count("tasks_view WHERE task_id = %s AND deferrals > 0", task_id)


@pytest.mark.parametrize("name", ["until_started", "unique", "kept"])
def test_a_task_starts_after_the_commit_of_its_repeat_and_takes_no_process_meanwhile(
    shared_site, app, key, name
):
    task = app.tasks[name]
    first = task.apply_async((key, "first"), queue="held back", soft_time_limit=0.5)
    with connect(shared_site) as connection:
        with publish_on(connection):
            assert task.delay(key).duplicate
        shared_site.query("UPDATE workhorse.message SET queue = 'celery' WHERE task_id = %s", first.id)
        wait_until(lambda: put_back(shared_site, first.id))
        # Both processes are free, and more than the time limit passes.
        others = [app.tasks["plain"].delay(f"{key} other", None, 0.6) for _ in range(2)]
        assert [one.get(timeout=60) for one in others] == [None, None]
        assert most_at_once(runs(shared_site, key=f"{key} other")) == 2
        assert (runs(shared_site, key=key), task.delay(key).id) == ([], first.id)
        with publish_on(connection):
            assert task.delay(key).id == first.id
    assert first.get(timeout=60) == "first"
    assert len(runs(shared_site, key=key)) == 1
    assert shared_site.query("SELECT outcome FROM workhorse.attempts_view WHERE task_id = %s", first.id) == [
        ("succeeded",)
    ]


def test_a_task_is_not_held_up_by_the_repeat_of_an_earlier_one(shared_site, app, key):
    task = app.tasks["until_started"]
    first = task.apply_async((key, "first"), queue="held back")
    with connect(shared_site) as slow, connect(shared_site) as later:
        with publish_on(slow):
            task.delay(key)
        shared_site.query("UPDATE workhorse.message SET queue = 'celery' WHERE task_id = %s", first.id)
        wait_until(lambda: put_back(shared_site, first.id))
        with publish_on(later):
            second = task.delay(key, "second")
        later.commit()
        assert second.get(timeout=60) == "second"
    assert first.get(timeout=60) == "first"


def test_a_task_that_is_revoked_while_its_repeat_is_open_ends_and_leaves_no_row(shared_site, app, key):
    first = app.tasks["unique"].apply_async([key], countdown=3600)
    with connect(shared_site) as connection:
        with publish_on(connection):
            app.tasks["unique"].delay(key)
        first.revoke()
        wait_until(lambda: first.state == "REVOKED")
        assert app.tasks["unique"].delay(key, "new").get(timeout=60) == "new"
    housekeeping.prune_keys(Database.at(shared_site.url))
    assert shared_site.count("unique_task WHERE task_id = %s", first.id) == 0


def test_until_started_is_not_kept_waiting_by_transactions_that_overlap(shared_site, app, key):
    task = app.tasks["until_started"]
    first = task.apply_async((key, "first"), queue="held back")
    with connect(shared_site) as one, connect(shared_site) as other:
        with publish_on(one):
            task.delay(key)
        shared_site.query("UPDATE workhorse.message SET queue = 'celery' WHERE task_id = %s", first.id)
        turns = itertools.cycle([(other, one), (one, other)])

        def has_run():
            newer, older = next(turns)
            # Each is a repeat, until the key is freed. A call that then takes it would hold up the next.
            with publish_on(newer):
                is_repeat = task.delay(key).duplicate
            older.commit()
            if not is_repeat:
                newer.commit()
                with publish_on(newer):
                    task.apply_async([key], countdown=3600)
            return runs(shared_site, key=key)

        wait_until(has_run, 10)
    assert first.get(timeout=60) == "first"


def test_an_open_transaction_that_has_taken_over_a_key_does_not_hold_up_the_ending(shared_site, app, key):
    first = app.tasks["kept"].delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    shared_site.query(
        "UPDATE workhorse.unique_key SET started = true, keep_until = now() WHERE task_id = %s", first.id
    )
    with connect(shared_site) as connection:
        with publish_on(connection):
            assert not app.tasks["kept"].delay(key).duplicate
        open_gate(shared_site, key)
        assert first.get(timeout=60) == "first"


def test_an_open_transaction_with_a_repeat_does_not_hold_up_the_ending(shared_site, app, key):
    first = app.tasks["unique"].delay(key, "first", f"gate:{key}")
    wait_until(lambda: runs(shared_site, key=key))
    with connect(shared_site) as connection:
        with publish_on(connection):
            assert app.tasks["unique"].delay(key).duplicate
        open_gate(shared_site, key)
        assert first.get(timeout=60) == "first"
        assert app.tasks["unique"].delay(key, "second").get(timeout=60) == "second"


def test_a_debounced_call_that_loses_a_race_with_the_claim_does_not_hold_up_the_worker(site):
    debounced, database, holder = (
        site.app(MODULE).tasks["debounced"],
        Database.at(site.url),
        str(uuid.uuid4()),
    )
    first = debounced.delay("key")
    site.query("UPDATE workhorse.message SET due_at = NULL")

    def call(connection):
        with publish_on(connection):
            return debounced.delay("key")

    with ThreadPoolExecutor() as threads, connect(site) as connection:
        with database.transaction() as claiming:
            (row,) = claims.claim(claiming, claims.ready(holder, "celery", 1))
            second = threads.submit(call, connection)
            wait_until(lambda: waiting_for_locks(site))
        assert second.result().id != first.id
        assert site.query("SELECT id FROM workhorse.message FOR UPDATE SKIP LOCKED") == [(row.id,)]


def test_a_rollback_frees_the_key_and_a_commit_keeps_it(site):
    unique = site.app(MODULE).tasks["unique"]
    unique.delay("installs the schema")
    for end in ("rollback", "commit"):
        with connect(site) as connection, ThreadPoolExecutor() as threads:
            with publish_on(connection):
                first = unique.delay(end)
                assert unique.delay(end).id == first.id
            second = threads.submit(unique.delay, end)
            wait_until(lambda: waiting_for_locks(site))
            getattr(connection, end)()
            assert (second.result().id == first.id) == (end == "commit")
    assert site.count("message") == held_keys(site) == 3


def test_calls_that_wait_for_an_open_transaction_hold_up_neither_it_nor_other_calls(site):
    app = site.app(MODULE)
    secret = app.tasks["secret"]
    secret.delay("installs the schema")
    with ThreadPoolExecutor(12) as threads, connect(site) as connection:
        with publish_on(connection):
            first = secret.delay("wanted")
        repeats = [threads.submit(secret.delay, "wanted") for _ in range(8)]
        wait_until(lambda: waiting_for_locks(site) == len(repeats))
        assert not secret.delay("outside").duplicate
        with publish_on(connection):
            assert not secret.delay("inside").duplicate
        connection.commit()
        assert {repeat.result().id for repeat in repeats} == {first.id}


@pytest.mark.faults
def test_a_call_that_waits_for_its_own_threads_transaction_says_so(site):
    unique = site.app(MODULE, broker_transport_options={"deadline_seconds": 1}).tasks["unique"]
    unique.delay("installs the schema")
    with connect(site) as connection:
        with publish_on(connection):
            unique.delay("key")
        with pytest.raises(OperationalError, match="an open transaction that has the same unique key"):
            unique.apply_async(["key"], retry=False)
    assert site.count("message") == 2


def test_transactions_that_take_keys_in_opposite_order_lose_nothing(site):
    unique = site.app(MODULE).tasks["unique"]
    unique.delay("installs the schema")

    def take(connection, key):
        try:
            with publish_on(connection):
                result = unique.delay(key)
        except psycopg.errors.DeadlockDetected:
            connection.rollback()
            return None
        connection.commit()
        return result.duplicate

    with connect(site) as one, connect(site) as other, ThreadPoolExecutor() as threads:
        for connection, key in [(one, "a"), (other, "b")]:
            with publish_on(connection):
                unique.delay(key)
        outcomes = [threads.submit(take, one, "b"), threads.submit(take, other, "a")]
        # One gets the driver's error and rolls back, and so the other enqueues both.
        assert {outcome.result() for outcome in outcomes} == {None, False}
    assert site.count("message") == held_keys(site) == 3
