import contextlib
import itertools
import subprocess

import psycopg
import pytest

from celery_workhorse.embedded import Server
from celery_workhorse.store.database import Database
from tests.support import accepts, free_port, libpq_url, wait_until
from tests.support.site import Site

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
def postgres():
    """Shared, so never stop it: a test that does starts a ``Server`` of its own."""
    with Server(settings={"fsync": "off", "max_connections": 300}) as server:
        yield server


@contextlib.contextmanager
def _new_database(postgres):
    name = f"test{next(_numbers)}"
    yield postgres.create_database(name)
    Database.close_all()
    with psycopg.connect(libpq_url(postgres.url()), autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def database_url(postgres):
    with _new_database(postgres) as url:
        yield url


@pytest.fixture
def sql(database_url):
    with psycopg.connect(libpq_url(database_url), autocommit=True) as connection:
        yield connection


@pytest.fixture
def site(database_url, tmp_path):
    with contextlib.closing(Site(database_url, tmp_path)) as site:
        yield site


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    """For the tests of one file that can share their workers."""
    with (
        _new_database(postgres) as url,
        contextlib.closing(Site(url, tmp_path_factory.mktemp("site"))) as site,
    ):
        yield site


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: accepts(port), what="Redis")
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            server.terminate()
