"""``make surface``: adds what is new to the listing."""

import sys

from celery_workhorse.embedded import Server
from tools import surface

with Server(settings={"fsync": "off"}) as server:
    found = surface.collect(server.url())
print("\n".join(f"added: {line}" for line in surface.add(found)) or "Nothing is new.")
sys.exit("\n".join(surface.breaks(surface.read(), found)) or None)
