"""The pytest plugin. It has no hook and no automatic fixture, and imports nothing until a fixture is used."""

import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from celery_workhorse.embedded import Server
    from celery_workhorse.testing.broker import Broker


@pytest.fixture(scope="session")
def _workhorse_server() -> Iterator["Server"]:
    from celery_workhorse.embedded import Server

    with Server(settings={"fsync": "off"}) as server:
        yield server


@pytest.fixture
def workhorse_url(_workhorse_server: "Server") -> Iterator[str]:
    """The workhorse:// URL of a new, empty database on an embedded server."""
    name = f"test_{uuid.uuid4().hex}"
    yield _workhorse_server.create_database(name)
    _workhorse_server.drop_database(name)


@pytest.fixture
def workhorse_app() -> Any:
    """The app under test: Celery's current one, unless you override this fixture."""
    from celery import current_app

    return current_app


@pytest.fixture
def workhorse(workhorse_app: Any, workhorse_url: str) -> Iterator["Broker"]:
    """Points the app at that database, tells what has been enqueued, and runs it."""
    from celery_workhorse.testing.broker import Broker

    with Broker(workhorse_app, workhorse_url) as broker:
        yield broker
