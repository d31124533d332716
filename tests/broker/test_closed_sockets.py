"""Under gevent, a wait on a socket that is then closed aborts the whole process."""

import pytest

from tests.system.broker.tasks import MODULE

START = """
from gevent import monkey; monkey.patch_all()
import os, select, socket, gevent, psycopg
from kombu import Queue
from celery_workhorse.db.errors import ConnectionLost
from tests.support.app import app

connection = app.connection_for_read()
consumer = connection.Consumer([Queue("q")], no_ack=True, on_message=print)
consumer.consume()
claim_loop = connection.connection.claim_loop
number, (idle, _peer) = claim_loop.fd, socket.socketpair()

def outcome(action, *args, **kwargs):
    try:
        return action(*args, **kwargs)
    except (ConnectionLost, TimeoutError) as error:
        return type(error).__name__

def take_the_number():
    # The system gives out the lowest free number.
    while (fd := os.dup(idle.fileno())) < number:
        pass
    return fd

def fail_as_a_connect_does(fd):
    poller = select.poll()
    poller.register(fd, select.POLLOUT)
    poller.poll()
    # As libpq does it, unknown to gevent.
    monkey.get_original("os", "close")(fd)
    gevent.sleep(0.01)

outcome(connection.drain_events, timeout=0.2)
"""


def test_a_consumer_that_was_cut_off_during_a_statement_leaves_its_sockets_number_alone(site):
    script = f"""
with psycopg.connect({site.url.replace("workhorse:", "postgresql:", 1)!r}) as admin:
    admin.execute("LOCK TABLE workhorse.message")
    while not claim_loop.is_busy:
        outcome(connection.drain_events, timeout=0.1)
    admin.execute("SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity "
                  "WHERE datname = current_database() AND pid <> pg_backend_pid()")
    assert "ConnectionLost" in [outcome(claim_loop.read), outcome(claim_loop.read)]
fd = take_the_number()
assert fd == number
cancelling = gevent.spawn(outcome, consumer.cancel)
fail_as_a_connect_does(fd)
print(cancelling.get(timeout=20))
"""
    assert site.python(MODULE, START + script).stdout == "ConnectionLost\n"


@pytest.mark.parametrize(
    ("action", "outcome"),
    [
        ("consumer.cancel", "TimeoutError"),
        ("connection.close", "ConnectionLost"),
        ("connection.collect", "ConnectionLost"),
    ],
)
def test_one_greenlet_stops_a_consumer_while_another_waits_for_its_messages(site, action, outcome):
    script = f"""
draining = gevent.spawn(outcome, connection.drain_events, timeout=3600)
gevent.idle()
{action}()
fail_as_a_connect_does(take_the_number())
print(draining.get(timeout=20), claim_loop._connection.closed)
"""
    assert site.python(MODULE, START + script).stdout == f"{outcome} True\n"
