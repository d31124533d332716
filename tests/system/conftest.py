import contextlib

import pytest

from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from tests.support.site import Site


@pytest.fixture
def server():
    """A server that the test may stop."""
    with Server() as server:
        yield server
        Database.close_all()


@pytest.fixture
def own_site(server, tmp_path):
    with contextlib.closing(Site(server.create_database("site"), tmp_path)) as site:
        yield site
