import kombu
import pytest
from kombu.exceptions import EncodeError, OperationalError

from celery_workhorse.broker import publishing
from celery_workhorse.contracts.errors import MAX_BYTES, SizeLimitError
from celery_workhorse.db.errors import ConfigurationError


def send(producer, task_id):
    producer.publish([], routing_key="q", headers={"task": "t", "id": task_id})


@pytest.fixture
def stored(connection, sql):
    connection.connect()
    return lambda: [row[0] for row in sql.execute("SELECT task_id FROM workhorse.message ORDER BY id")]


def test_a_batch_is_written_in_order_at_its_end(connection, stored):
    ids = [str(number) for number in range(2500)]
    producer = connection.Producer()
    with publishing.batch():
        for task_id in ids:
            send(producer, task_id)
        assert stored() == []
    assert stored() == ids


def test_a_batch_that_raises_writes_none_of_its_own(connection, stored):
    producer = connection.Producer()

    def fail():
        with publishing.batch():
            send(producer, "inner")
            raise KeyError

    with publishing.batch():
        send(producer, "outer")
        with pytest.raises(KeyError):
            fail()
    assert stored() == ["outer"]


@pytest.mark.skipif(not hasattr(kombu.Producer, "batch"), reason="Kombu has no batches before 5.7")
def test_kombus_batch_is_written_at_its_size_and_at_its_end(connection, stored):
    producer = connection.Producer()
    assert producer.supports_batch_publish
    with producer.batch(max_size=2):
        for task_id in "abc":
            send(producer, task_id)
        assert stored() == ["a", "b"]
    assert stored() == ["a", "b", "c"]


def test_a_message_past_the_limit_is_refused(connection, stored):
    with pytest.raises(SizeLimitError, match="no limit can be higher") as raised:
        connection.Producer().publish(bytes(MAX_BYTES), routing_key="q", content_type="x")
    assert raised.value.max_bytes == 64 * 1024 * 1024
    assert stored() == []


def test_a_header_that_is_not_json_is_refused(connection):
    with pytest.raises(EncodeError, match="header"):
        connection.Producer().publish([], routing_key="q", headers={"thing": object()})


def test_an_unreachable_server_is_an_operational_error(tmp_path):
    connection = kombu.Connection(f"workhorse:///shop?host={tmp_path}")
    with pytest.raises(OperationalError, match="Cannot connect to PostgreSQL"):
        connection.ensure_connection(max_retries=0)


@pytest.mark.parametrize(
    ("suffix", "options", "cure"),
    [(";workhorse:///other", {}, "list the hosts in one URL"), ("", {"ssl": True}, "sslmode=verify-full")],
)
def test_settings_of_other_brokers_that_would_mislead_are_refused(database_url, suffix, options, cure):
    with pytest.raises(ConfigurationError, match=cure):
        kombu.Connection(database_url + suffix, **options).connect()
