"""A queue with hundreds of consumers."""

import random
import time

import pytest
from kombu import Queue

from celery_workhorse.broker import crowding
from celery_workhorse.db.options import Options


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
        (1000, ["big"], {}, 5),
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


def rests(consumers, *claims):
    """How long it rests after each claim, which is its seconds or (seconds, size, durable)."""
    one, found = crowd(consumers), []
    for claim in claims:
        seconds, size, durable = claim if isinstance(claim, tuple) else (claim, 8, False)
        one.rests_until = 0
        one.note_claim(seconds, 0, size=size, durable=durable, waited=seconds)
        assert not one.is_resting("small", 0)
        found.append(one.rests_until)
    return found


def test_one_of_many_rests_briefly_after_three_slow_claims_and_for_long_if_that_soon_happens_again():
    quick, slow = 0.001, 0.05
    *before, first, second = rests(256, quick, slow, slow, slow, slow)
    assert before == [0, 0, 0]
    assert 0.06 < first <= 0.125
    assert 2 <= second <= 4
    assert 0.06 < rests(256, quick, *[slow] * 3, *[quick] * 20, *[slow] * 3)[-1] <= 0.125
    assert 0.5 < rests(64, quick, *[slow] * 4)[-1] < 1.03
    assert [crowd(count).stretch("big") for count in (2, 64, 1000)] == [1, 2, 8]


@pytest.mark.parametrize(
    ("consumers", "claims"),
    [
        (32, [0.001, *[60] * 10]),
        (256, [0.001, 60, 60] * 10),
        (256, [0.05, *[0.08] * 10]),
        (256, [0.001, *[(0.05, 8, True)] * 10]),
        (256, [0.001, *[(0.05, 200, False)] * 10]),
    ],
    ids=["few consumers", "hiccups", "a far server", "a slow disk", "large claims"],
)
def test_it_does_not_rest_when_the_others_are_not_the_cause(consumers, claims):
    assert not any(rests(consumers, *claims))


def test_it_stops_resting_once_it_is_used_to_a_server_that_has_become_slower():
    found = rests(256, 0.001, *[0.02] * 30)
    assert any(found)
    assert not any(found[10:])


def test_neither_its_own_work_nor_a_claim_from_another_queue_during_a_rest_makes_it_rest():
    one = crowd(256)
    for seconds in (0.001, *[0.05] * 10):
        one.note_claim(seconds, 0, size=8, durable=False, waited=0.001)
    assert one.rests_until == 0

    one.rests_until = 0.001
    for _ in range(10):
        one.note_claim(0.05, 0, size=8, durable=False, waited=0.05)
    assert one.rests_until == 0.001


def test_a_resting_consumer_still_writes_its_endings_and_reads_remote_control_and_then_claims_again(
    connect, sql, monkeypatch
):
    monkeypatch.setattr(crowding, "_FIRST_COUNT_SECONDS", 0)
    connection, received, commands = connect(poll_seconds=600), [], []
    for number in range(2):
        connection.Producer().publish(number, routing_key="q")
    add_consumers(sql)
    connection.Consumer([Queue("q")], on_message=received.append, prefetch_count=1).consume()
    connection.Consumer([Queue("w.pidbox")], on_message=commands.append, no_ack=True).consume()
    connection.drain_events(timeout=20)
    resting = connection.connection.claim_loop._crowding
    resting.rests_until = time.monotonic() + 3600

    received[0].ack()
    connection.Producer().publish("ping", routing_key="w.pidbox")
    connection.drain_events(timeout=20)
    assert (len(received), len(commands)) == (1, 1)
    assert sql.execute("SELECT consumer FROM workhorse.message").fetchall() == [(None,)]

    resting.rests_until = time.monotonic() + 0.05
    connection.drain_events(timeout=20)
    assert [message.decode() for message in received] == [0, 1]


def test_a_consumer_claims_again_after_each_rest(connect, sql, monkeypatch):
    monkeypatch.setattr(crowding, "_FIRST_COUNT_SECONDS", 0)
    monkeypatch.setattr(crowding, "_SLOW_SECONDS", -3600)
    monkeypatch.setattr(crowding, "_LONGEST_REST_SECONDS", 0.05)
    connection, received = connect(poll_seconds=600), []
    for number in range(6):
        connection.Producer().publish(number, routing_key="q")
    add_consumers(sql)
    connection.Consumer([Queue("q")], on_message=received.append, prefetch_count=1).consume()
    for number in range(6):
        while len(received) <= number:
            connection.drain_events(timeout=20)
        received[number].ack()
    assert [message.decode() for message in received] == list(range(6))
    assert connection.connection.claim_loop._crowding.rests_until > 0
