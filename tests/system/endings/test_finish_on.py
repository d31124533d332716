"""With ``finish_on``, a task's own writes happen exactly once."""

import signal

import psycopg
import pytest
from billiard.exceptions import TimeLimitExceeded
from celery import chord
from celery.exceptions import ChordError

from celery_workhorse import ConfigurationError, ContractValidationError
from tests.support import libpq_url, wait_until
from tests.system.broker.tasks import open_gate, runs
from tests.system.endings.ledger_tasks import FRAMEWORKS, MODULE
from tests.system.endings.tasks import attempts
from tests.system.faults.helpers import late_ack, wait_until_empty


@pytest.fixture
def site(site):
    site.query("CREATE TABLE ledger (name text)")
    return site


@pytest.fixture(params=["psycopg", pytest.param("psycopg2", marks=pytest.mark.faults)])
def drivers(request, site):
    site.settings["test_driver"] = request.param
    return [request.param, *FRAMEWORKS]


def credits(site):
    return sorted(name for (name,) in site.query("SELECT name FROM ledger"))


def assert_nothing_is_left(site):
    wait_until_empty(site)
    assert site.count("finish_record") == site.count("dead_letter") == 0


def test_a_hard_time_limit_inside_the_transaction_fails_the_task_and_stops_no_other(site):
    site.worker(MODULE)
    app = site.app(MODULE)
    hang, echo = app.tasks["credit_and_hang"], app.tasks["echo"]
    with pytest.raises((ChordError, TimeLimitExceeded), match="TimeLimitExceeded"):
        chord([hang.s("member", "SELECT").set(time_limit=1)], echo.s()).delay().get(timeout=30)

    # The server does not notice that a client which waits for a lock has been killed.
    with psycopg.connect(libpq_url(site.url)) as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        waiting = hang.apply_async(["waits", "SELECT pg_advisory_lock(1)"], time_limit=1)
        site.processes[0].wait_for_log("Hard time limit", count=2)
        assert echo.delay(1).get(timeout=30) == 1
    with pytest.raises(TimeLimitExceeded):
        waiting.get(timeout=30)
    assert credits(site) == []


def test_a_task_that_is_interrupted_at_any_point_credits_once(site, drivers):
    site.worker(MODULE, task_acks_late=True, task_reject_on_worker_lost=True)
    app = site.app(MODULE)
    # How often the function runs.
    cases = {
        f"{driver}-{point}-{how}": 1 if point == "after" else 2
        for driver in drivers
        for point in ("before", "inside", "after")
        for how in ("raise", "kill_child")
    }
    results = {}
    for name in cases:
        driver, point, how = name.split("-")
        results[name] = (app.tasks["credit"].s(driver, name, **{point: how}) | app.tasks["echo"].s()).delay()

    assert [results[name].get(timeout=120) for name in cases] == [{"credited": name} for name in cases]
    assert credits(site) == sorted(cases)
    assert {name: len(runs(site, name)) for name in cases} == cases
    assert_nothing_is_left(site)


@pytest.mark.parametrize("acks_late", [True, False])
def test_after_a_crash_another_worker_completes_the_task_from_its_record(site, acks_late):
    late_ack(site, 2)
    site.settings["task_acks_late"] = acks_late
    app = site.app(MODULE)
    credit = app.tasks["credit"].s("psycopg", "crash", after="kill_worker")
    result = (credit | app.tasks["echo"].s()).delay()
    first = site.worker(MODULE, wait=False)
    wait_until(lambda: not first.alive)
    site.worker(MODULE)

    assert result.get(timeout=30) == result.parent.get(timeout=1) == {"credited": "crash"}
    assert (credits(site), len(runs(site, "crash"))) == (["crash"], 1)
    assert attempts(site, result.parent.id) == [(1, "succeeded", None)]
    assert_nothing_is_left(site)


def test_a_worker_that_lost_its_lease_rolls_back_and_one_that_has_called_it_keeps_its_claim(site, drivers):
    late_ack(site, 2)
    stale, app = site.worker(MODULE, "--concurrency=4"), site.app(MODULE)
    lost = [app.tasks["credit"].delay(driver, driver, before="wait") for driver in drivers]
    kept = app.tasks["credit"].delay(drivers[0], "kept", inside="wait")
    wait_until(lambda: all(runs(site, name) for name in drivers))
    wait_until(
        lambda: site.query(
            "SELECT FROM pg_locks WHERE relation = 'workhorse.finish_record'::regclass "
            "AND mode = 'RowExclusiveLock'"
        )
    )
    stale.signal_all(signal.SIGSTOP)
    site.worker(MODULE)
    assert [result.get(timeout=30) for result in lost] == [{"credited": driver} for driver in drivers]

    for name in (*drivers, "kept"):
        open_gate(site, name)
    stale.signal_all(signal.SIGCONT)
    stale.wait_for_log("raised unexpected: LeaseLostError", count=3)
    assert kept.get(timeout=60) == {"credited": "kept"}
    assert (credits(site), len(runs(site, "kept"))) == (sorted([*drivers, "kept"]), 1)
    assert_nothing_is_left(site)


@pytest.mark.usefixtures("drivers")
def test_it_checks_the_result_and_refuses_what_cannot_work(site):
    site.worker(MODULE, "--concurrency=1")
    app = site.app(MODULE)

    with pytest.raises(ContractValidationError):
        app.tasks["credit_checked"].delay("refused", "no object").get(timeout=20)
    assert app.tasks["credit_checked"].delay("checked", {"token": "t", "n": 1}).get(timeout=20) == {"n": 1}
    for how, words in {
        "no_transaction": "outside a transaction",
        "no_commit": "still open",
        "no_connection": "a psycopg 3 connection",
    }.items():
        with pytest.raises(ConfigurationError, match=words):
            app.tasks["misuse"].delay(how).get(timeout=20)
    assert (credits(site), site.count("finish_record")) == (["checked"], 0)


def test_on_psycopg2_a_task_that_raises_after_its_commit_has_succeeded(site):
    site.worker(MODULE, "--pool=solo", test_driver="psycopg2")
    credit, names = site.app(MODULE).tasks["credit"], sorted(["psycopg2", *FRAMEWORKS])
    for name in names:
        assert credit.delay(name, name, after="raise").get(timeout=30) == {"credited": name}
        assert len(runs(site, name)) == 1
    assert credits(site) == names


def test_in_eager_mode_and_in_a_direct_call_it_only_returns_the_result(site):
    credit = site.app(MODULE).tasks["credit"]
    assert credit("psycopg", "direct") == {"credited": "direct"}
    assert credit.apply(["psycopg", "eager"]).get() == {"credited": "eager"}
    assert credits(site) == ["direct", "eager"]


def test_on_another_broker_it_is_refused(site, redis_url):
    site.settings["broker_write_url"] = site.settings["broker_read_url"] = redis_url
    site.worker(MODULE)
    with pytest.raises(ConfigurationError, match="needs the workhorse:// broker"):
        site.app(MODULE).tasks["credit"].delay("psycopg", "redis").get(timeout=20)
    assert credits(site) == []
