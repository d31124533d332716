"""Real servers and real worker processes for the tests."""

import socket
import time


def wait_until(condition, seconds=30, *, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {seconds} s for {what or condition}")
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def socket_of(server):
    return str(server.folder / f".s.PGSQL.{server.settings['port']}")


def libpq_url(url):
    return url.replace("workhorse://", "postgresql://", 1)
