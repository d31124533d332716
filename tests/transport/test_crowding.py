"""A queue with hundreds of consumers."""

import random

import pytest
from kombu import Queue

from celery_workhorse.store.options import Options
from celery_workhorse.transport import crowding


def crowd(consumers, **options):
    counted = crowding.Crowding(Options.parse(options), 0)
    counted.note_counts([("big", consumers), ("small", 2)], 0)
    return counted


def add_consumers(sql):
    sql.execute(
        "INSERT INTO workhorse.consumer (id, hostname, pid, queues, expires_at) "
        "SELECT gen_random_uuid(), '', 1, '{q}', now() + interval '1 hour' FROM generate_series(1, 99)"
    )


def test_a_few_answer_a_notification_at_once_and_the_others_within_moments(monkeypatch):
    monkeypatch.setattr(crowding, "random", random.Random(1))
    looks = [crowd(256).later_look("big", 10) for _ in range(2560)]
    assert 60 < looks.count(None) < 100
    assert all(10 <= look <= 10.256 for look in looks if look)
    assert {crowd(256).later_look("small", 10), crowd(8).later_look("big", 10)} == {None}

    one = crowd(256)
    assert len({one.later_look("big", 10) for _ in range(100)} - {None}) == 1


@pytest.mark.parametrize(
    ("consumers", "queues", "options", "seconds"),
    [
        (32, ["big"], {}, 1),
        (64, ["big"], {}, 2),
        (1000, ["big"], {}, 4),
        (1000, ["big", "small"], {}, 1),
        (1000, [], {}, 1),
        (1000, ["big"], {"poll_seconds": 20}, 20),
        (1000, ["big"], {"lease_seconds": 12}, 2),
    ],
)
def test_they_poll_less_often_only_if_each_of_their_queues_has_many(consumers, queues, options, seconds):
    assert crowd(consumers, **options).poll_seconds(queues) == seconds


def test_one_that_does_not_answer_at_once_still_gets_the_message_without_its_poll(connect, sql, monkeypatch):
    monkeypatch.setattr(crowding, "_FIRST_COUNT_SECONDS", 0)
    monkeypatch.setattr(crowding, "_PROMPT", 0)
    connection, received = connect(poll_seconds=600), []
    producer = connection.Producer()
    producer.publish(0, routing_key="q")
    add_consumers(sql)
    connection.Consumer([Queue("q")], on_message=received.append, prefetch_count=10).consume()
    for number in range(1, 4):
        while len(received) < number:
            connection.drain_events(timeout=20)
        producer.publish(number, routing_key="q")
    assert [message.decode() for message in received] == [0, 1, 2]
    assert connection.connection.claim_loop._crowding.later_look("q", 0) > 0


def test_only_one_of_many_rests_and_only_after_a_statement_that_was_slow_for_it():
    def rest(consumers, *statements):
        one = crowd(consumers)
        for seconds in statements:
            one.note_statement(seconds, 100)
        return max(0, one.rests_until - 100)

    assert 0.05 < rest(256, 0.001, 0.01) < 0.2
    assert rest(256, 0.001, 60) == 0.5
    assert [rest(32, 0.001, 60), rest(256, 0.001, 0.003), rest(256, 0.05, 0.052)] == [0, 0, 0]
    assert [crowd(count).stretch("big") for count in (2, 64, 1000)] == [1, 2, 8]


def test_a_consumer_claims_again_after_each_rest(connect, sql, monkeypatch):
    monkeypatch.setattr(crowding, "_FIRST_COUNT_SECONDS", 0)
    monkeypatch.setattr(crowding, "_SLOW_SECONDS", -0.005)
    connection, received = connect(poll_seconds=600), []
    for number in range(4):
        connection.Producer().publish(number, routing_key="q")
    add_consumers(sql)
    connection.Consumer([Queue("q")], on_message=received.append, prefetch_count=1).consume()
    for number in range(4):
        while len(received) <= number:
            connection.drain_events(timeout=20)
        received[number].ack()
    assert [message.decode() for message in received] == [0, 1, 2, 3]
    assert connection.connection.claim_loop._crowding.rests_until > 0
