import contextlib
import uuid
from datetime import datetime, timezone
from decimal import Decimal

import pytest
from kombu import Queue

from tests.support import wait_until


def fill(connection, queue, count, **options):
    for number in range(count):
        connection.Producer().publish([queue, number], routing_key=queue, declare=[Queue(queue)], **options)


def receive(connection, names, count, *, ack=False, **options):
    received = []

    def on_message(message):
        received.append(message)
        if ack:
            message.ack()

    connection.Consumer([Queue(name) for name in names], on_message=on_message, **options).consume()
    while len(received) < count:
        connection.drain_events(timeout=20)
    return received


def test_a_consumer_holds_no_more_than_its_prefetch(connection, sql):
    fill(connection, "q", 10)
    received = receive(connection, ["q"], 3, prefetch_count=3)
    with pytest.raises(TimeoutError):
        connection.drain_events(timeout=0.05)
    assert sql.execute("SELECT count(consumer) FROM workhorse.message").fetchone() == (3,)

    received[1].ack(multiple=True)
    connection.drain_events(timeout=20)
    connection.drain_events(timeout=20)
    assert [message.payload[1] for message in received] == [0, 1, 2, 3, 4]
    assert sql.execute("SELECT count(consumer), count(*) FROM workhorse.message").fetchone() == (3, 8)


def test_a_long_queue_does_not_starve_a_short_one(connection):
    fill(connection, "long", 50)
    fill(connection, "short", 2)
    received = receive(connection, ["long", "short"], 8, ack=True, prefetch_count=4)
    assert sum(message.payload[0] == "short" for message in received) == 2


def test_closing_hands_back_what_is_unacked_in_its_order(connect):
    first = connect()
    fill(first, "q", 3)
    receive(first, ["q"], 2)[0].ack()
    first.close()
    again = receive(connect(), ["q"], 2)
    assert [(m.payload[1], m.delivery_info["redelivered"]) for m in again] == [(1, True), (2, True)]


def test_an_ack_is_written_though_nobody_drains_again(connection, sql):
    fill(connection, "q", 1)
    receive(connection, ["q"], 1, ack=True)
    wait_until(lambda: sql.execute("SELECT count(*) FROM workhorse.message").fetchone() == (0,))


def test_a_stale_holder_cannot_settle_the_new_claim(connect, sql):
    stale = connect()
    fill(stale, "q", 3)
    acked, rejected, requeued = receive(stale, ["q"], 3)
    sql.execute("UPDATE workhorse.message SET consumer = %s", [successor := uuid.uuid4()])
    acked.ack()
    rejected.reject()
    requeued.requeue()
    stale.close()
    assert sql.execute("SELECT consumer FROM workhorse.message").fetchall() == [(successor,)] * 3


def test_a_no_ack_consumer_of_a_lasting_queue_takes_only_what_it_reads(connection, sql):
    fill(connection, "q", 5)
    receive(connection, ["q"], 2, no_ack=True)
    connection.close()
    assert sql.execute("SELECT count(*) FROM workhorse.message").fetchone() == (3,)


def test_a_paused_queue_gives_nothing(connection, sql):
    fill(connection, "q", 1)
    queue = Queue("q")(connection.default_channel)
    sql.execute("UPDATE workhorse.queue SET paused = true")
    assert queue.get() is None
    sql.execute("UPDATE workhorse.queue SET paused = false")
    assert queue.get().payload == ["q", 0]


def test_a_queue_that_is_removed_under_its_consumer_comes_back(connect, sql):
    connection = connect(poll_seconds=0.01)
    connection.Consumer([Queue("q", "e", "key")], callbacks=[print]).consume()
    sql.execute("DELETE FROM workhorse.queue")

    def is_bound():
        with contextlib.suppress(TimeoutError):
            connection.drain_events(timeout=0.01)
        return sql.execute("SELECT queue, exchange, routing_key FROM workhorse.binding").fetchall()

    assert wait_until(is_bound) == [("q", "e", "key")]


def test_headers_and_bodies_that_jsonb_refuses_arrive_whole(connection):
    moment = datetime(2030, 1, 1, tzinfo=timezone.utc)
    headers = {"nul": "\0", "lone": "\ud800", "when": moment, "price": Decimal("1.10"), "raw": b"\xff"}
    body = bytes(range(256))
    connection.Producer().publish(body, routing_key="q", content_type="application/data", headers=headers)
    (message,) = receive(connection, ["q"], 1)
    assert (message.body, message.headers) == (body, headers)


def test_a_deferral_keeps_the_time_of_the_enqueue(site):
    result = site.app().send_task("unknown")
    (enqueued,) = site.query("SELECT enqueued_at FROM workhorse.tasks_view")
    site.worker(None, "--pool=solo", workhorse_defer_seconds=2)
    result.get(timeout=30, propagate=False)
    assert site.query("SELECT enqueued_at FROM workhorse.attempts_view") == [enqueued]
