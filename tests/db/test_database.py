import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_workhorse.db.database import POOL_SIZE, Database
from celery_workhorse.db.errors import ConnectionLost, StatementError
from tests.system.faults.servers import Proxy


def test_any_number_of_threads_share_a_few_connections(database_url):
    database = Database.at(database_url)
    with ThreadPoolExecutor(32) as pool:
        pids = set(
            pool.map(lambda _: database.run("SELECT pg_backend_pid(), pg_sleep(0.01)::text")[0][0], range(64))
        )
    assert 1 < len(pids) <= POOL_SIZE


def test_a_connection_that_the_server_ended_is_replaced_unnoticed(database_url, sql):
    database = Database.at(database_url)
    ((pid,),) = database.run("SELECT pg_backend_pid()")
    sql.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])
    assert database.run("SELECT pg_backend_pid()") != [(pid,)]


def test_a_silent_server_meets_the_deadline(database_url):
    with contextlib.closing(Database.at(database_url).connect()) as connection:
        with connection.allowing(0.05), pytest.raises(ConnectionLost, match="deadline"):
            connection.run("SELECT pg_sleep(60)")
        assert connection.closed


def test_a_read_only_server_counts_as_lost(database_url):
    with contextlib.closing(Database.at(database_url).connect()) as connection:
        connection.run("SET default_transaction_read_only = on")
        with pytest.raises(ConnectionLost, match="read-only"):
            connection.run("DELETE FROM workhorse.message")


def test_a_transaction_that_raises_writes_nothing(database_url):
    database = Database.at(database_url)

    def write_twice():
        with database.transaction() as connection:
            for _ in range(2):
                connection.run("INSERT INTO workhorse.queue (name) VALUES ('twice')")

    with pytest.raises(StatementError, match="duplicate key"):
        write_twice()
    assert database.run("SELECT name FROM workhorse.queue") == []


@pytest.mark.parametrize("name", ["nul\0", "surrogate\ud800"])
def test_a_name_that_is_no_text_is_refused_clearly(database_url, name):
    with pytest.raises(StatementError, match="cannot be stored as text"):
        Database.at(database_url).run("SELECT $1::text", name)


def test_a_host_that_has_failed_is_tried_last_until_the_others_fail(postgres, database_url):
    name = database_url.partition("@/")[2].partition("?")[0]
    with contextlib.closing(Proxy(postgres)) as first, contextlib.closing(Proxy(postgres)) as second:
        hosts = f"127.0.0.1:{first.port},127.0.0.1:{second.port}"
        database = Database.at(f"workhorse://postgres@{hosts}/{name}?sslmode=disable&connect_timeout=2")

        def port_of_new_connection():
            connection = database.connect(check_schema=False)
            with contextlib.closing(connection), socket.socket(fileno=os.dup(connection.fd)) as own:
                return own.getpeername()[1]

        assert port_of_new_connection() == first.port
        first.fall_silent()
        assert port_of_new_connection() == second.port
        first.resume()
        assert port_of_new_connection() == second.port
        second.fall_silent()
        assert port_of_new_connection() == first.port
