"""Each fails if Celery moves a private part that contracts rely on."""

import json
import logging
import types

import pytest
from celery import Celery, group
from celery.app import trace
from celery.app.task import Context
from celery.concurrency.solo import TaskPool
from celery.result import EagerResult
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Message

from celery_workhorse import Contract, ContractTask, Version
from celery_workhorse.patches import patching
from celery_workhorse.upstream import canvas, observers, sending


@pytest.fixture
def app():
    with Celery(broker="memory://", backend="cache+memory://", task_cls=ContractTask) as app:
        app.task(name="job", shared=False, lazy=False)(return_token)
        yield app


def return_token(token):
    return {"token": token}


def do_nothing(*_, **__):
    """No broker is behind these messages."""


def message_of(app, name="job"):
    headers, _, body, _ = app.amqp.as_task_v2("the-id", name, ["secret"])
    channel = types.SimpleNamespace(basic_ack=do_nothing, basic_reject=do_nothing, no_ack_consumers=None)
    return Message(
        json.dumps(body), content_type="application/json", headers=headers, channel=channel, delivery_info={}
    )


def test_the_task_sender_is_ours_and_an_older_one_is_replaced(app):
    ours = app.amqp.send_task_message
    sending.renew_sender(app)
    assert app.amqp.send_task_message is ours
    app.amqp.send_task_message = ours.__wrapped__
    sending.renew_sender(app)
    assert app.amqp.send_task_message.__code__ is ours.__code__


def test_reprs_are_written_as_celery_writes_them(app):
    args, kwargs = ("x" * 2000,), {"a": [1]}
    headers = app.amqp.as_task_v2("id", "job", args, kwargs).headers
    assert sending.represent(app, args, kwargs) == (headers["argsrepr"], headers["kwargsrepr"])


def test_a_lazy_group_can_be_watched_without_being_consumed(app):
    made = []

    def members():
        for number in range(9):
            made.append(number)
            yield app.signature("job", [number])

    tasks = group(members()).tasks
    assert (canvas.is_streaming(tasks), canvas.produced(tasks), made) == (True, [], [])
    canvas.reroute(tasks, lambda rest: (member for member in rest if member.args[0] % 2))
    assert [member.args[0] for member in tasks] == [1, 3, 5, 7]
    assert len(canvas.produced(tasks)) == 4
    assert not canvas.is_streaming(tasks)
    assert not canvas.is_streaming(group(app.signature("job") for _ in range(3)).tasks)


def test_an_eager_result_takes_a_new_value():
    result = EagerResult("id", "old", "SUCCESS")
    canvas.set_eager_value(result, "new")
    assert (result.get(), result.result) == ("new", "new")


def test_reserved_fields_are_no_headers(app):
    assert Context({"contract_original": 1, "mine": 2}).headers == {"mine": 2}


def test_a_request_shows_the_reprs_that_it_is_given(app):
    request = Request(message_of(app), app=app)
    observers.set_reprs(request, {"argsrepr": "(a)", "kwargsrepr": "{k}"})
    assert (request.argsrepr, request.kwargsrepr) == ("(a)", "{k}")
    shown = f"{request!r} {request.info(safe=True)}"
    assert ("(a)" in shown, "secret" in shown) == (True, False)


def test_the_tracer_shows_a_result_through_its_modules_saferepr(app):
    contract = Contract(Version(1, sensitive_result_keys=["token"]))
    task = app.task(name="login", contract=contract, shared=False, lazy=False)(return_token)
    tracer = trace.build_tracer("login", task, app=app, eager=True)
    assert tracer("id", ["secret"], {}, {"task": "login"}).retstr == "{}"


def test_no_log_line_dumps_a_message(app, caplog):
    consumer = Consumer(
        None,
        app=app,
        pool=TaskPool(1, app=app),
        timer=object(),
        hostname="test",
        controller=types.SimpleNamespace(use_eventloop=False),
    )
    consumer.event_dispatcher = None
    with caplog.at_level(logging.DEBUG):
        consumer.on_unknown_task(None, message_of(app, "unknown"), KeyError("unknown"))
        consumer.on_invalid_task(None, message_of(app), ValueError("secret"))
        consumer.on_decode_error(message_of(app), ValueError("secret"))
        consumer.on_unknown_message("secret", message_of(app))
        consumer.pool.start()
        consumer.pool.apply_async(
            lambda *_: None, ("job", "the-id", {"args": "secret"}), callback=lambda _: None
        )
    assert len(caplog.records) == 5
    assert "'unknown', with id the-id" in caplog.text
    assert "secret" not in str([vars(record) for record in caplog.records])


def test_a_method_is_wrapped_in_subclasses_old_and_new():
    class Base:
        def name(self):
            return "base"

    class Old(Base):
        def name(self):
            return "old"

    patching.wrap_with_overrides(Base, "name", lambda original, self: original(self).upper(), lambda _: True)

    class New(Old):
        def name(self):
            return "new"

    assert [cls().name() for cls in (Base, Old, New)] == ["BASE", "OLD", "NEW"]
