"""A relay that makes a server on the loopback interface as slow to reach as one in another zone."""

import collections
import contextlib
import os
import re
import select
import socket
import sys
import time

from tests.support import accepts, free_port, wait_until
from tests.support.site import Process

ROUND_TRIP_SECONDS = 0.001


@contextlib.contextmanager
def delayed(url, folder):
    """Yields the URL by way of a relay, which is a process of its own."""
    target, port = re.search(r"127\.0\.0\.1:(\d+)", url)[1], free_port()
    process = Process([sys.executable, "-m", __name__, str(port), target], os.environ, folder / f"{port}.log")
    try:
        wait_until(lambda: accepts(port), what="the relay")
        yield url.replace(f"127.0.0.1:{target}", f"127.0.0.1:{port}")
    finally:
        process.kill()


def _relay(port, target):
    listener = socket.create_server(("127.0.0.1", port), backlog=128)
    peers, ended, held = {}, set(), collections.deque()

    def deliver(end, data):
        with contextlib.suppress(OSError, KeyError):
            if data:
                peers[end].sendall(data)
                return
        for side in (end, peers.get(end)):
            if peers.pop(side, None):
                side.close()

    while True:
        timeout = max(0, held[0][0] - time.monotonic()) if held else None
        for end in select.select([listener, *(peers.keys() - ended)], [], [], timeout)[0]:
            if end is listener:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", target))
                for side in (client, server):
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peers.update({client: server, server: client})
                continue
            data = b""
            with contextlib.suppress(OSError):
                data = end.recv(1 << 18)
            if not data:
                ended.add(end)
            held.append((time.monotonic() + ROUND_TRIP_SECONDS / 2, end, data))
        while held and held[0][0] <= time.monotonic():
            deliver(*held.popleft()[1:])


if __name__ == "__main__":
    _relay(*map(int, sys.argv[1:]))
