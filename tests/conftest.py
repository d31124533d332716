import contextlib
import gc
import itertools
import shutil
import subprocess
import warnings

import psycopg
import pytest
from celery.backends.redis import ResultConsumer

from celery_workhorse.db.database import Database
from celery_workhorse.embedded import Server
from tests.support import accepts, free_port, last_release, libpq_url, wait_until
from tests.support.site import Site

_numbers = itertools.count(1)

_LEFT_OUT = "Left out. "


def pytest_addoption(parser):
    parser.addoption(
        "--require-all", action="store_true", help="Fail a test that this machine lacks something for."
    )


def _missing(request, reason):
    """What to raise when a test needs what pip cannot install. ``reason`` says how to get it."""
    if request.config.getoption("--require-all"):
        return pytest.fail.Exception(reason, pytrace=False)
    return pytest.skip.Exception(_LEFT_OUT + reason)


def pytest_terminal_summary(terminalreporter):
    by_reason = {}
    for report in terminalreporter.stats.get("skipped", []):
        if reason := report.longrepr[2].partition(_LEFT_OUT)[2]:
            by_reason.setdefault(reason, []).append(report.nodeid)
    for reason, tests in by_reason.items():
        terminalreporter.section(f"{len(tests)} left out", yellow=True)
        terminalreporter.line("\n".join([*sorted(tests), "", reason]))


@pytest.fixture(autouse=True)
def _still_a_producer(monkeypatch):
    """A test that builds a solo pool makes this process a worker, whose waits for the database never end."""
    monkeypatch.setattr(Database, "waits_out_outages", False)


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


@pytest.fixture
def results_site(postgres, site):
    """A second database, in which ``site`` now keeps its results."""
    with _new_database(postgres) as url:
        site.settings["result_backend"] = url
        yield Site(url, site.folder)


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    """For the tests of one file that can share their workers."""
    with (
        _new_database(postgres) as url,
        contextlib.closing(Site(url, tmp_path_factory.mktemp("site"))) as site,
    ):
        yield site


@pytest.fixture(scope="session")
def release(request, tmp_path_factory):
    """The last release, built from git."""
    try:
        return last_release.build(tmp_path_factory.mktemp("release"))
    except last_release.NotInCheckout as error:
        raise _missing(request, str(error)) from None


@pytest.fixture
def redis_url(request, tmp_path):
    if not shutil.which("redis-server"):
        raise _missing(
            request,
            "redis-server is not on the PATH. Install it with `apt-get install redis-server` "
            "or `brew install redis`, and run the tests again.",
        )
    # Celery 5.5 calls it.
    warnings.filterwarnings("ignore", "Call to deprecated setex", DeprecationWarning)
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: accepts(port), what="Redis")
            yield f"redis://127.0.0.1:{port}/0"
        finally:
            # A result unsubscribes when it is collected, which may be long after its server has gone.
            for consumer in [one for one in gc.get_objects() if type(one) is ResultConsumer]:
                consumer.stop()
                consumer._pubsub = None
            server.terminate()
