import contextlib

import kombu
import pytest


@pytest.fixture
def connect(database_url):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(kombu.Connection(database_url, transport_options=options))


@pytest.fixture
def connection(connect):
    return connect()
