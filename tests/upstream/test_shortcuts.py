import re
import sys
from datetime import datetime, timedelta

import celery
import kombu
import pytest
from celery.app.amqp import AMQP
from celery.app.task import Context
from celery.concurrency.asynpool import AsynPool
from celery.utils.saferepr import saferepr
from kombu import Producer, Queue

from celery_workhorse.upstream import patches, reprs, shortcuts, versions

FOR_SPEED = {patch.use.rpartition(":")[2]: patch for patch in patches.ALL if patch.saves}


def calls_in(action):
    events = []
    sys.setprofile(lambda _frame, event, _arg: events.append(event))
    try:
        action()
    finally:
        sys.setprofile(None)
    return events.count("call")


def stated_saving(name):
    return int(re.match(r"at least (\d+) Python function calls", FOR_SPEED[name].saves)[1])


def test_a_queue_is_declared_once_for_each_connection(site):
    connection, queue = site.app().connection(), Queue("q")
    assert connection.Producer().maybe_declare(queue) is True
    assert hash(queue) in connection.declared_entities
    assert connection.Producer().maybe_declare(queue) is False
    connection.collect()
    assert connection.Producer().maybe_declare(queue) is True


def test_declaring_once_saves_the_calls_that_the_table_states(site):
    app = site.app()
    producer, queue = app.connection().Producer(), app.amqp.queues["celery"]
    producer.maybe_declare(queue)
    stock = calls_in(lambda: Producer.maybe_declare.__wrapped__(producer, queue))
    assert stock - calls_in(lambda: producer.maybe_declare(queue)) >= stated_saving("declare_once")


def test_quick_reprs_save_the_calls_that_the_table_states(site):
    app = site.app()
    app.send_task("first")
    call = ("id", "name", (1, "two"), {"key": 3})
    stock = calls_in(lambda: app.amqp.as_task_v2(*call))
    assert stock - calls_in(lambda: app.amqp.create_task_message(*call)) >= stated_saving("use_quick_reprs")


def test_a_message_shows_its_arguments_as_celery_would(site):
    app = site.app()
    app.send_task("first")
    for value in [1, "it's", 'a "b"', "x" * 2000, None, 1.5, b"\xff", [1], {"a": {"b": ()}}]:
        for args, kwargs in [((value,), {"key": value}), ([value], None), (None, {})]:
            quick = app.amqp.create_task_message("id", "name", args, kwargs, create_sent_event=True)
            assert quick == app.amqp.as_task_v2("id", "name", args, kwargs, create_sent_event=True)
    assert app.amqp.create_task_message("id", "name", (1,), argsrepr="own").headers["argsrepr"] == "own"


def test_an_app_that_builds_its_own_messages_keeps_its_own_reprs(site):
    class Hiding(AMQP):
        def as_task_v2(self, *args, argsrepr=None, **options):
            return super().as_task_v2(*args, argsrepr=argsrepr or "(hidden)", **options)

    app = site.app()
    app.amqp = Hiding(app)
    app.send_task("first")
    assert app.amqp.create_task_message("id", "name", (1,)).headers["argsrepr"] == "(hidden)"


@pytest.mark.parametrize("library", [celery, kombu], ids=["celery", "kombu"])
def test_the_patches_for_speed_step_aside_on_an_unknown_release(library, monkeypatch, request):
    assert reprs.simple_repr((1,), 100) == saferepr((1,), 100)
    before = (Producer.maybe_declare, AMQP._create_task_sender, AsynPool.register_with_event_loop)
    monkeypatch.setattr(library, "__version__", "5.70.0")
    versions.are_known.cache_clear()
    request.addfinalizer(versions.are_known.cache_clear)
    assert len(FOR_SPEED) == 3
    for patch in FOR_SPEED.values():
        patch.apply()
    assert before == (Producer.maybe_declare, AMQP._create_task_sender, AsynPool.register_with_event_loop)
    assert reprs.simple_repr((1,), 100) is None


@pytest.mark.parametrize("settings", [{}, {"timezone": "Asia/Kathmandu"}, {"result_extended": True}])
@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "PROGRESS"])
@pytest.mark.parametrize("fields", [None, {}, {"group": "g", "parent_id": "p", "task": "t", "args": [1]}])
def test_a_result_has_the_fields_that_celery_would_give_it(settings, state, fields):
    backend = celery.Celery(backend="cache+memory://", changes=settings).backend
    request = None if fields is None else Context(fields)
    stock = backend._get_result_meta(7, state, "trace", request)
    quick = shortcuts.result_meta(backend, 7, state, "trace", request)
    if stock["date_done"]:
        first, second = (datetime.fromisoformat(meta.pop("date_done")) for meta in (stock, quick))
        assert first.utcoffset() == second.utcoffset()
        assert timedelta() <= second - first < timedelta(minutes=1)
    assert list(quick.items()) == list(stock.items())


COUNT_CALLS = """
import os, sys
import celery_workhorse.plugin
from celery import signals
from celery.concurrency.asynpool import AsynPool
from tests.support.app import app

if os.environ["STOCK"]:
    AsynPool.register_with_event_loop = AsynPool.register_with_event_loop.__wrapped__
calls, received = [0], []

def count(frame, event, _):
    path = frame.f_code.co_filename
    calls[0] += event == "call" and path.endswith(("asynpool.py", "hub.py", "eventio.py", "compat.py"))

@signals.task_received.connect
def on_received(**_):
    received.append(1)
    if len(received) == 50:
        sys.setprofile(count)
    if len(received) == 250:
        sys.setprofile(None)
        print(calls[0] / 200, file=sys.__stdout__, flush=True)
        os.kill(os.getpid(), 15)

with app.producer_or_acquire() as producer:
    for _ in range(250):
        app.tasks["add"].apply_async((1, 2), producer=producer, ignore_result=True)
app.worker_main(["worker", "--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat"])
"""


@pytest.mark.faults
def test_quick_pipes_save_the_calls_that_the_table_states(site):
    def calls_for_a_task(stock):
        site.environment["STOCK"] = stock
        printed = site.python("tests.system.broker.tasks", COUNT_CALLS).stdout
        return float(re.search(r"(?m)^[\d.]+$", printed)[0])

    assert calls_for_a_task("yes") - calls_for_a_task("") >= stated_saving("use_quick_pipes")
