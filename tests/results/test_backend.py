import datetime
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import states
from celery.app.task import Context

from celery_workhorse.db import housekeeping


def test_a_success_is_final(site):
    backend = site.app().backend
    backend.mark_as_done("t", 1)
    backend.mark_as_failure("t", ValueError())
    backend.mark_as_started("t")
    assert backend.get_task_meta("t", cache=False)["result"] == 1


def test_a_late_retry_does_not_hide_the_next_attempts_failure(site):
    backend = site.app().backend
    backend.mark_as_failure("t", ValueError(), request=Context(retries=1))
    backend.mark_as_retry("t", ValueError(), request=Context(retries=0))
    assert backend.get_state("t") == states.FAILURE


@pytest.mark.parametrize("serializer", ["json", "pickle", "msgpack", "yaml"])
def test_every_serializer_stores_results_and_failures(site, serializer):
    app = site.app(result_serializer=serializer, result_accept_content=[serializer])
    app.backend.mark_as_done("good", {"text": "nul \0 😀", "inf": float("inf")})
    app.backend.mark_as_failure("bad", KeyError("k"))
    assert app.AsyncResult("good").get(timeout=20) == {"text": "nul \0 😀", "inf": float("inf")}
    with pytest.raises(KeyError):
        app.AsyncResult("bad").get(timeout=20)


@pytest.mark.parametrize("keep", [0, None])
def test_zero_and_none_keep_results(site, keep):
    site.app(result_expires=keep).backend.mark_as_done("t", 1)
    assert site.query("SELECT expires_at FROM workhorse.result") == [(None,)]


def test_expired_results_are_unseen_and_then_removed_in_batches(site):
    backend = site.app(result_expires=60).backend
    backend.mark_as_done("old", 1)
    site.query("UPDATE workhorse.result SET expires_at = expires_at - interval '61 s'")
    backend.mark_as_done("new", 2)
    site.query(
        "INSERT INTO workhorse.result (task_id, expires_at) SELECT n, now() FROM generate_series(1, %s) n",
        housekeeping.BATCH,
    )
    assert backend.get_state("old") == states.PENDING

    assert housekeeping.prune_results(backend.database)
    assert site.count("result") == 2
    assert not housekeeping.prune_results(backend.database)
    assert site.query("SELECT task_id FROM workhorse.result") == [("new",)]


def test_many_threads_wait_on_one_listener_and_miss_no_store(site):
    app = site.app(broker_transport_options={"poll_seconds": 3600})
    with ThreadPoolExecutor(40) as pool:
        waits = [pool.submit(app.AsyncResult(f"t{n % 20}").get, timeout=20) for n in range(40)]
        for number in range(20):
            app.backend.mark_as_done(f"t{number}", number)
    assert [wait.result() for wait in waits] == [*range(20)] * 2
    listening = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query ^@ 'LISTEN'"
    )
    assert site.query(listening) == [(1,)]


def test_a_slow_on_interval_is_called_less_often(site):
    app, calls = site.app(), []

    def slow():
        calls.append(time.monotonic())
        time.sleep(0.05)
        if len(calls) == 2:
            app.backend.mark_as_done("t", 1)

    # Not through AsyncResult.get, which calls a caller's own on_interval only once.
    assert app.backend.wait_for("t", timeout=20, interval=0.01, on_interval=slow)["result"] == 1
    # It may take a tenth of the wait. A slow machine only widens the gap.
    assert calls[1] - calls[0] > 9 * 0.05


def test_it_takes_the_brokers_schema_unless_it_has_its_own(site):
    jobs = {"broker_transport_options": {"schema": "jobs"}}
    assert site.app(**jobs).backend.database.options.schema == "jobs"
    own = site.app(**jobs, result_backend_transport_options={"schema": "results"})
    assert own.backend.database.options.schema == "results"


def test_a_result_survives_pickling(site):
    app = site.app()
    app.backend.mark_as_done("t", 1)
    assert pickle.loads(pickle.dumps(app.AsyncResult("t"))).get(timeout=20) == 1


@pytest.mark.parametrize("seconds", [600, 600.0, "600", datetime.timedelta(minutes=10)])
def test_an_expiry_is_honoured_in_each_type_that_the_redis_backend_takes(site, seconds):
    backend = site.app(result_expires=seconds, result_chord_expires=seconds).backend
    backend.store_result("task", 1, "SUCCESS")
    backend.apply_chord(("group", []), {})
    for table in ("result", "chord"):
        assert site.count(f"{table} WHERE expires_at - now() BETWEEN '500 s' AND '600 s'") == 1
