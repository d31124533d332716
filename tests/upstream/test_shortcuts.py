import re
import sys

import celery
import kombu
import pytest
from celery.app.amqp import AMQP
from celery.utils.saferepr import saferepr
from kombu import Producer, Queue

from celery_workhorse.upstream import patches, reprs, versions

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
    before = (Producer.maybe_declare, AMQP._create_task_sender)
    monkeypatch.setattr(library, "__version__", "5.70.0")
    versions.are_known.cache_clear()
    request.addfinalizer(versions.are_known.cache_clear)
    assert len(FOR_SPEED) == 2
    for patch in FOR_SPEED.values():
        patch.apply()
    assert before == (Producer.maybe_declare, AMQP._create_task_sender)
    assert reprs.simple_repr((1,), 100) is None
