"""An old snapshot keeps the index entries of finished messages, and a look from the head reads them all."""

import psycopg
from kombu import Queue

from celery_workhorse.broker import index_cursor
from tests.support import libpq_url, wait_until

GONE, SENT = 10_000, 100


def test_few_claims_read_what_is_gone_and_a_message_that_comes_back_is_still_found(
    connect, sql, database_url, monkeypatch
):
    # So that the outcome does not depend on this machine's speed.
    monkeypatch.setattr(index_cursor, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(index_cursor, "_PAUSE_FACTOR", 1e6)
    connection, received = connect(poll_seconds=600), []
    producer = connection.Producer()

    def receive(number):
        while len(received) <= number:
            connection.drain_events(timeout=20)
        return received[number]

    connection.Consumer([Queue("q")], on_message=received.append, prefetch_count=10).consume()
    producer.publish("comes back", routing_key="q")
    first = receive(0)
    with psycopg.connect(libpq_url(database_url)) as blocker:
        blocker.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        blocker.execute("SELECT 1")
        sql.execute(
            "INSERT INTO workhorse.message (queue, envelope, body) "
            f"SELECT 'q', '', '' FROM generate_series(1, {GONE})"
        )
        sql.execute("DELETE FROM workhorse.message WHERE envelope = ''")
        for number in range(1, SENT + 1):
            producer.publish(number, routing_key="q")
            receive(number).ack()
        first.requeue()
        assert receive(SENT + 1).decode() == "comes back"
    connection.close()

    reads = "SELECT idx_scan, idx_tup_read FROM pg_stat_user_indexes WHERE indexrelname = 'message_ready'"
    # A session reports its counts by the time it has ended.
    wait_until(lambda: sql.execute(reads).fetchone()[0] > 2 * SENT)
    assert GONE < sql.execute(reads).fetchone()[1] < GONE * SENT / 4
