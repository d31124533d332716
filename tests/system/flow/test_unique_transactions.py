"""Unique keys that are taken or repeated in a caller's open transaction."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from kombu.exceptions import OperationalError

from celery_workhorse import publish_on
from tests.support import libpq_url, wait_until
from tests.system.flow.tasks import MODULE, held_keys, open_gate, runs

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


def waits_for_repeats(site):
    return site.query(
        "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query ~ 'open_repeats_[0-9a-f]'"
    )


def test_until_started_waits_for_the_transaction_of_a_repeat(shared_site, app, key):
    task = app.tasks["until_started"]
    first = task.apply_async((key, "first"), queue="held back")
    with connect(shared_site) as connection, publish_on(connection):
        assert task.delay(key).duplicate
        shared_site.query("UPDATE workhorse.message SET queue = 'celery' WHERE task_id = %s", first.id)
        wait_until(lambda: waits_for_repeats(shared_site))
        assert (runs(shared_site, key=key), task.delay(key).id) == ([], first.id)
    assert first.get(timeout=60) == "first"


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
    with connect(shared_site) as connection:
        with publish_on(connection):
            assert app.tasks["unique"].delay(key).duplicate
        open_gate(shared_site, key)
        assert first.get(timeout=60) == "first"
        assert app.tasks["unique"].delay(key, "second").get(timeout=60) == "second"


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
