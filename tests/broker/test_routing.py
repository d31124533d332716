import pytest
from kombu import Exchange, Queue
from kombu.exceptions import ChannelError

from celery_workhorse.db import housekeeping
from celery_workhorse.db.errors import ConfigurationError


def bodies(queue):
    return [message.payload for message in iter(lambda: queue.get(no_ack=True), None)]


def declared(connection, *args, **options):
    queue = Queue(*args, **options)(connection.default_channel)
    queue.declare()
    return queue


@pytest.mark.parametrize(
    ("binding", "matched"),
    [
        ("a.#", ["a", "a.b", "a.b.c"]),
        ("a.*", ["a.b"]),
        ("#.c", ["a.b.c"]),
        ("a.#.c", ["a.b.c"]),
        ("*", ["a", "axb", "(a+"]),
        ("a.b", ["a.b"]),
        ("(a+", ["(a+"]),
        ("#", ["a", "a.b", "a.b.c", "axb", "(a+"]),
    ],
)
def test_a_topic_binding_follows_amqp(connection, binding, matched):
    queue = declared(connection, "q", Exchange("topics", "topic"), binding)
    for key in ["a", "a.b", "a.b.c", "axb", "(a+"]:
        connection.Producer().publish([key], exchange="topics", routing_key=key)
    assert [key for (key,) in bodies(queue)] == matched


def test_bindings_are_stored_so_another_connection_routes_by_them(connect):
    queues = [declared(connect(), name, Exchange("all", "fanout")) for name in "ab"]
    direct = declared(connect(), "c", Exchange("some"), "key")
    producer = connect().Producer()
    producer.publish([1], exchange="all", routing_key="whatever")
    producer.publish([2], exchange="some", routing_key="key")
    producer.publish([3], exchange="some", routing_key="other")
    assert [bodies(queue) for queue in (*queues, direct)] == [[[1]], [[1]], [[2]]]


@pytest.mark.parametrize(
    "name", ["'; DROP TABLE x; --", 'a"b\\c,{d}', "é" * 300, "workhorse.message", "NULL"]
)
def test_a_queue_name_is_only_data(connection, name):
    with connection.SimpleQueue(name) as queue:
        queue.put([name])
        assert queue.get(timeout=20).payload == [name]


def test_without_an_app_a_task_that_no_queue_wants_waits_for_a_worker_to_end_it(connection, sql, caplog):
    headers = {"task": "mail.send", "id": "1"}
    connection.Producer().publish([], exchange="nowhere", routing_key="key", headers=headers)
    assert sql.execute("SELECT task, state, blocked_on FROM workhorse.tasks_view").fetchall() == [
        ("mail.send", "blocked", "unroutable")
    ]
    assert "no worker will get mail.send[1]" in caplog.text


def test_a_passive_declare_counts_and_purge_empties(connection):
    with pytest.raises(ChannelError, match="NOT_FOUND"):
        connection.default_channel.queue_declare("q", passive=True)
    queue = declared(connection, "q")
    for number in range(3):
        connection.Producer().publish([number], routing_key="q")
    assert queue.queue_declare(passive=True).message_count == 3
    assert queue.purge() == 3
    assert bodies(queue) == []


def test_a_message_past_its_time_to_live_is_dropped(connection, sql):
    short, plain = declared(connection, "short", message_ttl=60), declared(connection, "plain")
    producer = connection.Producer()
    producer.publish([1], routing_key="short")
    producer.publish([2], routing_key="plain", expiration=60)
    producer.publish([3], routing_key="plain")
    sql.execute("UPDATE workhorse.message SET enqueued_at = now() - interval '61 s'")
    producer.publish([4], routing_key="short")
    assert (bodies(short), bodies(plain)) == ([[4]], [[3]])


def test_an_abandoned_queue_is_removed_but_not_its_tasks(connection, sql):
    declared(connection, "temporary", Exchange("e"), "key", expires=60)
    declared(connection, "lasting")
    connection.Producer().publish([], routing_key="temporary")
    connection.Producer().publish([], routing_key="temporary", headers={"task": "t", "id": "1"})
    sql.execute("UPDATE workhorse.queue SET used_at = now() - interval '61 s'")

    housekeeping.prune_queues(connection.transport.database)
    assert sql.execute("SELECT name FROM workhorse.queue").fetchall() == [("lasting",)]
    assert sql.execute("SELECT task FROM workhorse.message").fetchall() == [("t",)]
    assert connection.default_channel.get_bindings() == []


def test_an_exchange_type_that_it_lacks_is_named(connection):
    with pytest.raises(ConfigurationError, match="'headers'"):
        Exchange("e", "headers")(connection.default_channel).declare()
