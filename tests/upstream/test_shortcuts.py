import pytest
from celery.utils.saferepr import saferepr
from kombu import Queue


def test_a_queue_is_declared_once_for_each_connection(site):
    connection, queue = site.app().connection(), Queue("q")
    assert connection.Producer().maybe_declare(queue) is True
    assert hash(queue) in connection.declared_entities
    assert connection.Producer().maybe_declare(queue) is False
    connection.collect()
    assert connection.Producer().maybe_declare(queue) is True


@pytest.mark.parametrize("value", [1, "it's", 'a "b"', "x" * 2000, None, 1.5, b"\xff", [1], {"a": {"b": ()}}])
def test_a_message_shows_its_arguments_as_celery_would(site, value):
    app = site.app()
    app.connection_for_write().connect()
    args, kwargs = (value,), {"key": value}
    headers = app.amqp.as_task_v2("id", "name", args, kwargs).headers
    assert (headers["argsrepr"], headers["kwargsrepr"]) == (saferepr(args, 1024), saferepr(kwargs, 1024))
    event = app.amqp.as_task_v1("id", "name", args, kwargs, create_sent_event=True).sent_event
    assert (event["args"], event["kwargs"]) == (saferepr(args), saferepr(kwargs))
