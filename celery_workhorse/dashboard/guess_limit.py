"""Limits how many wrong passwords a client may try. Each process keeps its own count."""

import collections
import ipaddress
import math
import threading
import time

GUESSES = 10
WINDOW_SECONDS = 300

# Past so many clients that are guessing at once, all others share one count. This bounds the memory.
_MAX_CLIENTS = 10_000
_MAX_BROWSERS = 1000


class GuessLimit:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each client, when its window ends and the hashes of its wrong passwords. The oldest is first.
        self._guesses: collections.OrderedDict[str, tuple[float, set[int]]] = collections.OrderedDict()
        self._browsers: collections.OrderedDict[str, None] = collections.OrderedDict()

    def record(self, address: str, browser: str, password: str, *, is_right: bool) -> int:
        """Returns the seconds that the client must wait. Unless that is 0, it must not learn ``is_right``.

        ``browser`` is the secret in its cookie. One that has signed in before has a count of its own, so
        that guesses from the same address, as behind a proxy, do not shut it out.
        """
        with self._lock:
            now = time.monotonic()
            while self._guesses and next(iter(self._guesses.values()))[0] <= now:
                self._guesses.popitem(last=False)
            client = browser if browser in self._browsers else _network(address)
            if client not in self._guesses and len(self._guesses) >= _MAX_CLIENTS:
                client = "others"
            until, wrong = self._guesses.get(client, (now + WINDOW_SECONDS, set()))
            if len(wrong) >= GUESSES:
                return math.ceil(until - now)
            if not is_right:
                # A scraper that repeats an old password has made one guess.
                self._guesses[client] = until, wrong | {hash(password)}
            elif browser:
                self._browsers[browser] = None
                self._browsers.move_to_end(browser)
                if len(self._browsers) > _MAX_BROWSERS:
                    self._browsers.popitem(last=False)
            return 0


def _network(address: str) -> str:
    """One machine can have all the addresses of an IPv6 network."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))
