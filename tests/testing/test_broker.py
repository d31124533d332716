import datetime
import os
import threading

import psycopg
import pytest
from celery import Celery, chord, current_app
from celery.exceptions import Reject
from kombu import Exchange, Queue

from celery_workhorse import (
    Concurrency,
    ConfigurationError,
    Contract,
    ContractTask,
    ContractValidationError,
    Unique,
    Version,
    publish_on,
)
from celery_workhorse.testing import Broker
from tests.support import libpq_url

V1 = {"type": "object", "properties": {"to": {"type": "string"}, "token": {}}, "required": ["to"]}
V2 = {**V1, "required": ["to", "reply_to"]}


@pytest.fixture
def ran():
    return []


@pytest.fixture
def app(site, ran):
    app = site.app(broker_url="memory://", result_backend="cache+memory://", task_always_eager=True)
    app.conf.task_routes = {"total": {"queue": "sums"}}
    contract = Contract(
        Version(1, payload=V1, sensitive_payload_keys=["token"]),
        Version(2, payload=V2, migrate=lambda payload: {**payload, "reply_to": "nobody"}),
    )

    @app.task(name="mail", base=ContractTask, contract=contract)
    def mail(to, reply_to, token=None):
        ran.append((to, reply_to, token, threading.current_thread()))

    @app.task(name="add", rate_limit="1/h", acks_late=True)
    def add(a, b):
        return a + b

    @app.task(name="total")
    def total(values):
        return sum(values)

    @app.task(name="flaky", bind=True, max_retries=2, default_retry_delay=3600)
    def flaky(self, failures):
        if self.request.retries < failures:
            raise self.retry(exc=ValueError("not yet"))
        return self.request.retries

    @app.task(name="endless")
    def endless():
        endless.apply_async(countdown=60)

    return app


@pytest.fixture
def broker(app, site):
    with Broker(app, site.url) as broker:
        yield broker


def test_it_reads_back_real_arguments_by_name(app, broker):
    tomorrow = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=1)
    sent = app.tasks["mail"].apply_async(("ada", "bob"), {"token": "secret"}, eta=tomorrow, queue="mail")
    app.tasks["add"].apply_async((1, tomorrow), serializer="pickle", compression="zlib")
    app.send_task("elsewhere", [1], {"b": 2})

    call = broker.assert_enqueued(app.tasks["mail"], to="ada")
    assert (call.id, call.version, call.queue, call.eta) == (sent.id, 2, "mail", tomorrow)
    assert [call.payload for call in broker.enqueued()] == [
        {"to": "ada", "reply_to": "bob", "token": "secret"},
        {"a": 1, "b": tomorrow},
        {"*": [1], "b": 2},
    ]
    broker.assert_not_enqueued("mail", to="bob")


def test_a_failed_assertion_lists_what_is_enqueued(app, broker):
    app.tasks["add"].delay([1], 2)
    app.tasks["add"].delay([1], 3)
    with pytest.raises(AssertionError, match=r"(?s)1 of add with \{'b': 4\}, found 0.*'b': 2.*'b': 3"):
        broker.assert_enqueued("add", b=4)
    with pytest.raises(AssertionError, match="found 2"):
        broker.assert_enqueued("add", a=[1])
    with pytest.raises(AssertionError, match="0 of add, found 2"):
        broker.assert_not_enqueued("add")


def test_drain_validates_migrates_and_runs_in_this_thread(app, broker, ran):
    with pytest.raises(ContractValidationError):
        app.tasks["mail"].delay(1, "bob")
    app.tasks["mail"].apply_async(("ada", "secret"), contract_version=1)
    assert not ran

    assert [(call.task, call.version) for call in broker.drain()] == [("mail", 1)]
    assert ran == [("ada", "nobody", "secret", threading.current_thread())]
    assert broker.enqueued() == broker.drain() == []


def test_drain_follows_canvases_and_retries_across_queues(app, broker, site):
    add, total, flaky = map(app.tasks.get, ("add", "total", "flaky"))
    result = (chord([add.s(1, 2), flaky.s(2)], total.s()) | add.s(10)).delay()
    assert [call.task for call in broker.drain()] == ["add", "flaky", "flaky", "flaky", "total", "add"]
    assert result.get(timeout=30) == 15
    assert site.query("SELECT id FROM workhorse_test.message") == []


def test_scheduled_tasks_run_in_their_turn_or_stay(app, broker):
    later, sooner, now = (app.tasks["add"].apply_async((1, 1), countdown=wait) for wait in (900, 600, None))
    assert [call.id for call in broker.drain(scheduled=False)] == [now.id]
    assert [call.id for call in broker.drain()] == [sooner.id, later.id]


def test_a_task_that_fails_for_good_fails_the_test_unless_that_is_allowed(app, broker):
    app.tasks["flaky"].delay(5)
    with pytest.raises(AssertionError, match=r"(?s)flaky\[.*not yet.*Traceback"):
        broker.drain()
    result = app.tasks["flaky"].delay(5)
    broker.drain(allow_failures=True)
    assert result.state == "FAILURE"
    assert broker.drain() == []


def test_revoked_and_unknown_tasks_fare_as_on_a_worker(app, broker, ran):
    result = app.tasks["mail"].delay("ada", "bob")
    result.revoke()
    app.send_task("elsewhere")
    broker.drain()
    assert (result.state, ran) == ("REVOKED", [])
    assert [call.task for call in broker.enqueued()] == ["elsewhere"]


def test_a_task_that_never_stops_enqueueing_ends_the_drain(app, broker):
    app.tasks["endless"].delay()
    with pytest.raises(AssertionError, match="5 tasks have run"):
        broker.drain(limit=5)


def test_inside_a_transaction_tasks_can_be_seen_but_not_run(app, broker, site):
    with psycopg.connect(libpq_url(site.url)) as connection, publish_on(connection):
        app.tasks["add"].delay(1, 2)
        broker.assert_enqueued("add")
        with pytest.raises(ConfigurationError, match="before its transaction commits"):
            broker.drain()
        connection.rollback()
    broker.assert_not_enqueued("add")


def test_each_block_starts_empty_spares_the_real_schema_and_gives_the_app_back(app, site):
    site.app().send_task("real")
    queue = Queue("orders", Exchange("shop", type="topic"), "order.#")
    other = Celery(set_as_current=True)
    assert app.backend.as_uri().startswith("memory")
    for _ in range(2):
        with Broker(app, site.url) as broker:
            assert broker.enqueued() == []
            result = app.tasks["mail"].apply_async(("ada", "bob"), queue=queue)
            broker.drain()
            assert result.successful()
            app.tasks["add"].delay(1, 2)
    assert site.query("SELECT task FROM workhorse.message") == [("real",)]
    assert "CELERY_BROKER_URL" not in os.environ
    assert current_app.conf is other.conf
    assert app.conf.task_always_eager
    assert app.backend.as_uri().startswith("memory")
    assert app.pool.connection.transport.driver_type == "memory"


def test_an_assertion_about_what_is_no_task_does_not_pass_in_silence(database_url):
    with (
        Celery(set_as_current=False) as app,
        Broker(app, database_url) as broker,
        pytest.raises(ConfigurationError, match="Pass a task or its name"),
    ):
        broker.assert_not_enqueued(print)


@pytest.mark.parametrize("history", ["no_arguments", "off"])
def test_a_failure_that_leaves_no_dead_letter_fails_the_test_too(app, site, history):
    app.conf.workhorse_history = history

    def fail(error):
        raise {"value": ValueError("out of stock"), "reject": Reject("never", requeue=False)}[error]

    unkept = app.task(name="unkept", dead_letter=False)(fail)
    expected = app.task(name="expected", throws=(ValueError,), ignore_result=True)(fail)
    with Broker(app, site.url) as broker:
        for send, cause in [
            (unkept.s("value").delay, "out of stock.*Traceback"),
            (expected.s("value").delay, "out of stock"),
            (unkept.s("reject").delay, "(never|rejected)"),
        ]:
            with pytest.raises(AssertionError, match=rf"(?s)^\w+\[{send().id}\] failed: .*{cause}"):
                broker.drain()
            send()
            assert len(broker.drain(allow_failures=True)) == 1
        app.tasks["flaky"].delay(1)
        assert len(broker.drain()) == 2


def test_startable_applies_limits_to_a_task_whose_producer_lacked_its_code(site):
    app = site.app()

    @app.task(name="export", base=ContractTask, limits=[Concurrency(1, by=["tenant"])])
    def export(tenant): ...

    with Broker(app, site.url) as broker:
        for tenant in "aab":
            site.query("SELECT workhorse_test.enqueue('export', %s)", f'{{"tenant": "{tenant}"}}')
        assert [call.payload["tenant"] for call in broker.startable()] == ["a", "b"]
        assert len(broker.drain()) == 3


def test_drain_runs_a_tasks_next_run_after_its_retry(site, ran):
    app = site.app()

    @app.task(name="poll", base=ContractTask, bind=True, unique=Unique(by=[]))
    def poll(self, number):
        ran.append(number)
        if ran == [0]:
            self.delay(1)
            raise self.retry(countdown=3600)

    with Broker(app, site.url) as broker:
        poll.delay(0)
        assert [call.payload["number"] for call in broker.drain()] == ran == [0, 0, 1]


def test_a_drain_can_interrupt_tasks_at_their_checkpoints(site, app, ran):
    @app.task(name="export", bind=True)
    def export(self, after=0):
        self.checkpoint(after=after)
        while after < 5:
            ran.append(after := after + 1)
            self.checkpoint(after=after)
        return after

    with Broker(app, site.url) as broker:
        result = (export.s(0) | app.tasks["add"].s(1)).delay()
        delivered = broker.drain(interrupt=True)
        assert [call.payload.get("after") for call in delivered] == [0, 2, 4, None]
        assert (result.get(), ran) == (6, [1, 2, 3, 4, 5])
        export.delay()
        assert len(broker.drain()) == 1
